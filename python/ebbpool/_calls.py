"""Functions of the C library that the package needs only off its warm paths."""

import ctypes
import functools

from ._errors import Error
from ._paths import library_path
from ._pool import Pool

_NONE = 2**64 - 1


def announce_capture(pool: Pool) -> None:
    _call("ebbpool_announce_capture", pool)


def end_announcement(pool: Pool) -> None:
    _call("ebbpool_end_announcement", pool)


def set_limit(pool: Pool, size: int | None) -> None:
    _call("ebbpool_set_limit", pool, ctypes.c_uint64(_NONE if size is None else min(size, _NONE)))


def share_with(pool: Pool, peer: int) -> None:
    _call("ebbpool_share_with", pool, ctypes.c_int32(peer))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    library.ebbpool_last_error.restype = ctypes.c_char_p
    return library


def _call(name: str, pool: Pool, *arguments: object) -> None:
    if getattr(_library(), name)(ctypes.c_void_p(pool._key), *arguments) != 0:
        raise Error(_library().ebbpool_last_error().decode(errors="replace"))
