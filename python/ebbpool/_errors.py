"""The exceptions, and which status of the C interface gives which."""

from collections.abc import Sequence

_OUT_OF_MEMORY, _INVALID_ARGUMENT, _USE_AFTER_FREE = 1, 2, 3


class Error(Exception):
    """The base of ebbpool's errors. A bad argument raises `ValueError` or `TypeError` instead."""

    __module__ = "ebbpool"


class UseAfterFreeError(Error):
    """The array has been freed. With tracking on, the message says where."""

    __module__ = "ebbpool"


class OutOfMemoryError(Error, MemoryError):
    """A request does not fit. The pool is as usable as it was."""

    __module__ = "ebbpool"

    requested_bytes: int
    """The size asked for."""
    live_bytes: int
    """What has not been freed."""
    held_bytes: int
    """What the pool holds."""
    limit_bytes: int | None
    """The pool's limit, if it has one."""
    pinned_bytes: int
    """Held bytes that are free, but share physical memory with live ones."""
    device_free_bytes: int | None
    """What the driver has left, if that is known."""


def out_of_memory(message: str, statistics: Sequence[int | None]) -> OutOfMemoryError:
    error = OutOfMemoryError(message)
    names = ("requested", "live", "held", "limit", "pinned", "device_free")
    for name, value in zip(names, statistics, strict=True):
        setattr(error, f"{name}_bytes", value)
    return error


def exception(status: int, message: str, statistics: Sequence[int | None]) -> Exception:
    if status == _OUT_OF_MEMORY:
        return out_of_memory(message, statistics)
    return {_INVALID_ARGUMENT: ValueError, _USE_AFTER_FREE: UseAfterFreeError}.get(status, Error)(
        message
    )
