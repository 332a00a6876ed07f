"""The names of the logs and pages of one `ebbpool run`."""

import contextlib
import glob
import re
from collections.abc import Sequence
from pathlib import Path

from ._program import SOURCE_SUFFIXES

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|(/dev|/proc/self)/fd/\d+")
_PAGE_START = b"<!doctype html>"


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a terminal or a descriptor, and so no place for files beside it."""
    return bool(_DESCRIPTOR.fullmatch(str(path))) or (path.exists() and not path.is_file())


def tagged(path: Path, tag: object) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def conflict(what: str, name: Path, command: Sequence[str]) -> str | None:
    """The file that a "log" or a "report" of this `name` must not replace, and why, if any."""
    if is_stream(name):
        return None
    named = _possible_files(command)
    for path in _existing(name):
        if use := _use_of(path, named):
            return f"{path}, which is {use}"
    # A command may read files that it does not name. The C library guards a log in the same way.
    if what == "report" and name.exists() and not _may_be_a_report(name):
        return f"{name}, which is not a report"
    return None


def _existing(name: Path) -> list[Path]:
    """The files that `name` can stand for, in any process and on any device."""
    names = [name, tagged(name, "{pid}"), tagged(name, "gpu{device}")]
    patterns = [re.sub(r"\{(pid|device)\}", "[0-9]*", glob.escape(str(each))) for each in names]
    # Not `Path.glob`, which takes no absolute pattern.
    found = {file for pattern in patterns for file in glob.glob(pattern)}  # noqa: PTH207
    return [path for path in map(Path, sorted(found)) if path.is_file()]


def _possible_files(command: Sequence[str]) -> set[str]:
    """Also those in `--input=FILE`, `-iFILE`, `@FILE`, `FILE,FILE` and a shell's command line."""
    parts = {part for word in command for part in re.split(r"""[\s=,:;@<>|&()'"]+""", word)}
    short = {word[2:] for word in command if word.startswith("-")}
    return {*command, *(word.partition("=")[2] for word in command), *parts, *short}


def _use_of(path: Path, named: set[str]) -> str | None:
    if path.suffix in (*SOURCE_SUFFIXES, ".ipynb"):
        return "a Python source"
    if any(_is_same(path, name) for name in named):
        return "the program's script or one of its arguments"
    streams = {"/dev/stdin": "input", "/dev/stdout": "output", "/dev/stderr": "error"}
    same = (what for name, what in streams.items() if _is_same(path, name))
    return next((f"the program's standard {what}" for what in same), None)


def _may_be_a_report(path: Path) -> bool:
    if path.suffix in (".html", ".htm"):
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_PAGE_START)) in (b"", _PAGE_START)
    return False


def _is_same(path: Path, name: str) -> bool:
    try:
        return path.samefile(name)
    except OSError:
        return False
