"""Messages for the user, which no warning filter can hide."""

import contextlib
import fcntl
import os
import sys
from pathlib import Path
from typing import NoReturn


def _identity(descriptor: int) -> tuple[int, int, int] | None:
    """The file, and whether it is open to read, to write or both."""
    try:
        status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:
        return None
    return status.st_dev, status.st_ino, flags & os.O_ACCMODE


_STDERR = _identity(2)


def say(*lines: str) -> None:
    if lines and sys.stderr:
        # One write, as other processes share the stream.
        sys.stderr.write("".join(map(_signed, lines)))


def die(status: int, line: str) -> NoReturn:
    """Ends the process, from any thread. The program could catch a `SystemExit`."""
    try:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(Exception):
                if stream:
                    stream.flush()
        # Not `sys.stderr`, which may be a buffer that nobody will now read.
        for descriptor in {2, _first_stderr()}:
            _write(descriptor, f"error: {line}")
    finally:
        os._exit(status)


def _first_stderr() -> int:
    """A program that captures descriptor 2, as pytest does, keeps a copy of the original."""
    descriptors = [2, *(int(entry.name) for entry in Path("/proc/self/fd").glob("*"))]
    given = (each for each in descriptors if _STDERR and _identity(each) == _STDERR)
    return next(given, 2)


def _write(descriptor: int, *lines: str) -> None:
    with contextlib.suppress(OSError):
        os.write(descriptor, "".join(map(_signed, lines)).encode(errors="backslashreplace"))


def _signed(line: str) -> str:
    return f"ebbpool: process {os.getpid()}: {line}\n"
