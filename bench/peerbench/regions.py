"""Fills the marked regions of the manual, for bench/peers and for bench/frameworks.

A region lies between `<!-- COMMAND:NAME -->` and `<!-- /COMMAND:NAME -->`. Each command fills only
its own, and a region for which it has no new data stays as it is.
"""

import re
from collections.abc import Mapping

from .catalog import ROOT
from .commands import SetupError

PERFORMANCE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"


def write(command: str, tables: Mapping[str, str], sentences: Mapping[str, str]) -> None:
    """Put tables on the performance page and sentences in the README, or change neither."""
    filled = {}
    for path, texts in ((PERFORMANCE, tables), (README, sentences)):
        try:
            filled[path] = fill(path.read_text("utf-8"), command, texts)
        except SetupError as error:
            raise SetupError(f"{path}: {error}") from error
    for path, document in filled.items():
        path.write_text(document, "utf-8")
        print(f"Updated {path}")


def fill(document: str, command: str, texts: Mapping[str, str]) -> str:
    """Return `document` with new text in its regions. One that opens within a line stays inline."""
    openings = re.compile(rf"<!-- {command}:([\w-]+) -->")
    if not openings.search(document):
        raise SetupError(f"there is no region to fill, such as <!-- {command}:NAME -->")
    pieces = []
    position = 0
    for opening in openings.finditer(document):
        name = opening[1]
        if name not in texts:
            raise SetupError(f"{opening[0]} is not one of the regions: {', '.join(texts)}")
        closing = f"<!-- /{command}:{name} -->"
        end = document.find(closing, opening.end())
        if end < 0 or openings.search(document, opening.end(), end):
            raise SetupError(f"{opening[0]} needs a {closing} before the next region")
        if texts[name]:
            starts_line = opening.start() == 0 or document[opening.start() - 1] == "\n"
            gap = "\n\n" if starts_line else ""
            pieces += [document[position : opening.end()], gap, texts[name], gap]
            position = end
    return "".join([*pieces, document[position:]])
