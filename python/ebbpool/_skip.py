"""EBBPOOL_SKIP, which names what is to be left off the pool."""

import os

VARIABLE = "EBBPOOL_SKIP"
NAMES = ("torch", "cupy", "numba", "rmm", "driver")


def parse(text: str) -> frozenset[str]:
    """The names in a list with commas. One that is not known raises `ValueError`."""
    names = frozenset(filter(None, map(str.strip, text.split(","))))
    if unknown := sorted(names.difference(NAMES)):
        raise ValueError(f"cannot skip {unknown[0]!r}: choose from {', '.join(NAMES)}")
    return names


def skipped() -> frozenset[str]:
    try:
        return parse(os.environ.get(VARIABLE, ""))
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None
