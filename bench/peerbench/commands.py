"""Runs the commands that prepare a comparison, and says clearly when one cannot be run."""

import shlex
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path


class SetupError(Exception):
    """Something is missing or wrong, and the message says what to do about it."""


def output_of(
    command: Sequence[str | Path], cwd: Path | None = None, timeout_s: float = 3600
) -> str:
    """Return the standard output of a command that has to succeed."""
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            check=False,
        )
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SetupError(f"{command[0]} was not done after {timeout_s:g} s") from error
    if done.returncode != 0:
        line = shlex.join(map(str, command))
        raise SetupError(f"{line}\nended with {ending(done.returncode)}:\n{done.stderr[-2000:]}")
    return done.stdout


def ending(status: int) -> str:
    """Describe how a process ended."""
    if status < 0:
        return f"signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}"


def last_words(stderr: str) -> str:
    """Return the end of a process's error output, on one line."""
    return " ".join(stderr.split())[-300:]
