"""Messages for the user, which no warning filter can hide."""

import contextlib
import os
import sys
from typing import NoReturn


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
        os.write(2, _signed(f"error: {line}").encode(errors="backslashreplace"))
    finally:
        os._exit(status)


def _signed(line: str) -> str:
    return f"ebbpool: process {os.getpid()}: {line}\n"
