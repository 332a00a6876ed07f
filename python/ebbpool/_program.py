"""What `ebbpool run` starts: a script or a module in this Python, or a command as a shell would."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SOURCE_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz")

_PYTHON = re.compile(r"(python|pypy)[\d.]*[dmt]*")
# Where a path is too long for `#!`, or has a space, installers write two lines for the shell.
_THROUGH_THE_SHELL = re.compile(rb"#!/bin/sh\n'''exec' (.*) \"\$0\" \"\$@\"")
# With these options Python does not load the `sitecustomize` on PYTHONPATH.
_ISOLATING = "EIS"


@dataclass(frozen=True)
class Program:
    file: str
    arguments: list[str]
    # Otherwise it may still start a Python, as `mpirun` or a shell script does.
    is_python: bool = True


def find(words: list[str]) -> Program:
    """Raises `ValueError` if `words` name nothing to run, or a Python that cannot be reached."""
    if words in ([], ["-m"], ["--"]):
        raise ValueError("give a script, -m and a module, or a command")
    name, *rest = words[1:] if words[0] == "--" else words
    if words[0].startswith("-m") or name == "-" or _is_script(name):
        return Program(sys.executable, [sys.executable, *words])

    file, shown = _locate(name)
    interpreter = _interpreter(file)
    line = [*interpreter, file, *rest]
    python = next((index for index, word in enumerate(line) if _is_python(word)), None)
    if python is None:
        return Program(file, [shown, *rest], is_python=False)
    if option := _isolating_option(line[python + 1 :]):
        advice = f"use `ebbpool run {line[python]} {file}`" if python < len(interpreter) else None
        raise ValueError(
            f"{name} would not be on the pool, as Python's option -{option} hides ebbpool from it: "
            + (advice or "leave the option out")
        )
    return Program(file, [shown, *rest], is_python=python <= len(interpreter))


def _is_script(name: str) -> bool:
    path = Path(name)
    if not os.access(name, os.F_OK):
        return False
    if path.is_dir():
        # A mere directory called `pytest` does not hide the command.
        return any(path.glob("__main__.py*"))
    if path.suffix in SOURCE_SUFFIXES or not path.is_file():
        return True
    if _start_of(name).startswith(b"\x7fELF"):
        return False
    if not (interpreter := _interpreter(name)):
        return True
    # Such as `venv/bin/torchrun`, which belongs to a certain Python. With `env`, any will do.
    is_command = os.sep in name and os.access(name, os.X_OK) and _is_python(interpreter[0])
    return any(map(_is_python, interpreter)) and not is_command


def _locate(name: str) -> tuple[str, str]:
    """The command's file, and the name that it gets as its first argument."""
    if file := shutil.which(name):
        return file, name
    # For an environment that is not active. Python finds its own by that first argument.
    if file := shutil.which(name, path=sysconfig.get_path("scripts")):
        return file, file
    if not os.access(name, os.F_OK):
        raise ValueError(f"there is no script or command {name!r}")
    if Path(name).is_dir():
        raise ValueError(f"{name!r} is a directory with no __main__.py")
    if os.access(name, os.X_OK):
        return f"./{name}", f"./{name}"
    raise ValueError(f"{name!r} is not a Python script, and is not executable")


def _interpreter(file: str) -> list[str]:
    """The words of the `#!` line, if there is one."""
    start = _start_of(file)
    if found := _THROUGH_THE_SHELL.match(start):
        return shlex.split(os.fsdecode(found[1]))
    return os.fsdecode(start[2:].partition(b"\n")[0]).split() if start[:2] == b"#!" else []


def _start_of(file: str) -> bytes:
    try:
        with Path(file).open("rb") as contents:
            return contents.read(8192)
    except OSError:
        return b""


def _is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(Path(word).name))


def _isolating_option(arguments: Sequence[str]) -> str | None:
    """It looks only at Python's own `arguments`, which end at the script, `-c` or `-m`."""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
        elif options := re.fullmatch(r"-(?=\w)([^cmWX]*)([cmWX]?)(.*)", word, re.S):
            switches, with_value, value = options.groups()
            if found := next((letter for letter in switches if letter in _ISOLATING), None):
                return found
            if with_value in ("c", "m"):
                break
            if with_value and not value:
                next(words, None)
        else:
            break
    return None
