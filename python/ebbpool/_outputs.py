"""The names of the logs and pages of one `ebbpool run`."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|(/dev|/proc/self)/fd/\d+")
_SOURCES = (".py", ".pyc", ".pyw", ".ipynb")


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a terminal or a descriptor, and so no place for files beside it."""
    return bool(_DESCRIPTOR.fullmatch(str(path))) or (path.exists() and not path.is_file())


def tagged(path: Path, tag: object) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def expansions(log: Path) -> list[Path]:
    """The existing files that a log's name can stand for, on any device."""
    pattern = glob.escape(str(log)).replace("{device}", "[0-9]*")
    # Not `Path.glob`, which takes no absolute pattern.
    return [Path(name) for name in glob.glob(pattern)]  # noqa: PTH207


def would_destroy(path: Path, program: Sequence[str]) -> str | None:
    """What writing `path` would overwrite of the command `program`, if anything."""
    if is_stream(path) or not path.exists():
        return None
    if path.suffix in _SOURCES:
        return "a Python source"
    named = {part for word in program for part in (word, word.partition("=")[2])}
    if any(_is_same(path, name) for name in named):
        return "the program's script or one of its arguments"
    streams = {"/dev/stdin": "input", "/dev/stdout": "output", "/dev/stderr": "error"}
    same = (what for name, what in streams.items() if _is_same(path, name))
    return next((f"the program's standard {what}" for what in same), None)


def _is_same(path: Path, name: str) -> bool:
    try:
        return path.samefile(name)
    except OSError:
        return False
