"""Python's collector, and the user's callbacks, as a pool's hooks."""

from __future__ import annotations

import gc
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ._errors import OutOfMemoryError, out_of_memory

if TYPE_CHECKING:
    from ._pool import Pool

_EARLY, _FULL = 0, 2

# With a high threshold, the youngest generation can be the whole heap. That is no cheap collection,
# so it is left until a request is about to fail.
_MOST_YOUNG = 50_000

# How long to wait for a collection on another thread, whose finalizers may be waiting for us.
_TIMEOUT_SECONDS = 1.0


def run_signal_handlers() -> None:
    """Python does so on entering any function."""


def collect(generation: int) -> None:
    """The C interface numbers its collections as Python does its generations."""
    if generation == _FULL:
        _collect_fully()
    elif generation != _EARLY or _may_collect_early():
        gc.collect(generation)


def _may_collect_early() -> bool:
    """A program that has turned automatic collection off may count on no finalizer running."""
    is_automatic = gc.isenabled() and gc.get_threshold()[0] > 0
    return is_automatic and gc.get_count()[0] <= _MOST_YOUNG


def _collect_fully() -> None:
    """`gc.collect` does nothing while a collection is under way, and this is the last chance."""
    before, deadline = _full_collections(), time.monotonic() + _TIMEOUT_SECONDS
    gc.collect()
    while _full_collections() == before and threading.active_count() > 1:
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)
        gc.collect()


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


class Hook:
    """A callback's place in a pool. Get one from `Pool.on_out_of_memory`."""

    __module__ = "ebbpool"

    def __init__(self, pool: Pool, callback: Callable[[OutOfMemoryError], object]) -> None:
        # The C pool is hidden from the collector, so only the Python one may own the callback.
        this = weakref.ref(self)

        def run(statistics: Sequence[int | None]) -> None:
            if hook := this():
                hook._callback(out_of_memory(f"{statistics[0]} bytes do not fit", statistics))

        self._pool, self._callback = weakref.ref(pool), callback
        self._number = pool._on_out_of_memory(run)
        pool._hooks[self._number] = self

    def remove(self) -> None:
        """Removes the callback. Doing so again is harmless."""
        pool = self._pool()
        if pool and pool._hooks.pop(self._number, None):
            pool._remove_hook(self._number)
