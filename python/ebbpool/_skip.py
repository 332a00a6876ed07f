"""EBBPOOL_SKIP and `--skip`, which name what is to be left off the pool."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ._libraries import LIBRARIES

if TYPE_CHECKING:
    from argparse import ArgumentParser

VARIABLE = "EBBPOOL_SKIP"
NAMES = (*(library.name for library in LIBRARIES), "driver")


def _parse(text: str) -> frozenset[str]:
    """The names in a list with commas. One that is not known raises `ValueError`."""
    names = frozenset(filter(None, map(str.strip, text.split(","))))
    if unknown := sorted(names.difference(NAMES)):
        raise ValueError(f"cannot skip {unknown[0]!r}: choose from {', '.join(NAMES)}")
    return names


def add_option(parser: ArgumentParser) -> None:
    """`skipped` takes its values."""
    parser.add_argument(
        "--skip",
        metavar="LIBRARY",
        action="append",
        default=[],
        help=f"leave one of {', '.join(NAMES[:-1])} on its own allocator, or with `driver` do not "
        "stand in front of the CUDA driver. It may be repeated",
    )


def skipped(*options: str) -> frozenset[str]:
    chosen = _parse(",".join(options))
    try:
        return chosen | _parse(os.environ.get(VARIABLE, ""))
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None
