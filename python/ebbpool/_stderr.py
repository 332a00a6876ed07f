"""Messages for the user, which no warning filter can hide."""

import os
import sys


def say(*lines: str) -> None:
    if lines and sys.stderr:
        # One write, as other processes share the stream.
        sys.stderr.write("".join(f"ebbpool: process {os.getpid()}: {line}\n" for line in lines))
