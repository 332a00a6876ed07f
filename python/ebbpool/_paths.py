"""Where C callers find the library and its header."""

from pathlib import Path

from . import _native


def library_path() -> Path:
    """The shared library that exports the `ebbpool_*` functions. It loads only inside Python."""
    return Path(_native.__file__)


def include_dir() -> Path:
    """The directory of `ebbpool.h`."""
    return Path(__file__).parent / "include"
