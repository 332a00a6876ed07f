"""Puts the tables into documents: a page of their own, or the marked regions of another."""

import re
from collections.abc import Callable, Mapping

from . import chart
from .commands import SetupError
from .headline import headline
from .limit_tables import LIMIT_TABLES
from .load_tables import LOAD_TABLES
from .losses import losses
from .release_tables import RELEASE_TABLES
from .results import Results
from .tables import TABLES

_OPENING = re.compile(r"<!-- peers:([\w-]+) -->")


def render(results: Results) -> dict[str, str]:
    """Return every table by name. One whose section was not run is empty."""
    tables: dict[str, Callable[[Results], str]]
    tables = {"headline": headline, "chart": chart.link, "peer-wins": losses}
    tables |= {**TABLES, **LIMIT_TABLES, **LOAD_TABLES, **RELEASE_TABLES}
    return {name: draw(results) for name, draw in tables.items()}


def page(tables: Mapping[str, str]) -> str:
    """Return the tables that have data, each under its name."""
    return "\n".join(f"## {name}\n\n{text}\n" for name, text in tables.items() if text)


def fill_regions(document: str, tables: Mapping[str, str]) -> str:
    """Replace what lies between each pair of marks. A region with no new data stays as it is."""
    pieces = []
    position = 0
    for opening in _OPENING.finditer(document):
        name = opening[1]
        if name not in tables:
            raise SetupError(f"{opening[0]} names no table. The tables are: {', '.join(tables)}")
        closing = f"<!-- /peers:{name} -->"
        end = document.find(closing, opening.end())
        if end < 0 or _OPENING.search(document, opening.end(), end):
            raise SetupError(f"{opening[0]} needs a {closing} before the next region")
        if tables[name]:
            pieces += [document[position : opening.end()], f"\n\n{tables[name]}\n\n"]
            position = end
    if not _OPENING.search(document):
        raise SetupError("the document has no region to fill, such as <!-- peers:warm -->")
    return "".join([*pieces, document[position:]])
