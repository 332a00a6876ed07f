"""Pickles of arrays: which pool gets one that is loaded, and giving up one that never is."""

from __future__ import annotations

import contextlib
import functools
import os

from . import _native
from ._default import default_pool
from ._errors import Error
from ._pool import Pool

_HANDLE_BYTES = 64


def cancel_pickle(message: bytes) -> int:
    """Stops keeping memory for the arrays in a pickle that will never be loaded.

    Returns how many there were. Those that have been loaded, or that another process pickled, are
    left alone.

    >>> import pickle
    >>> ebbpool.cancel_pickle(pickle.dumps({"weights": ebbpool.zeros(4)}))
    1
    """
    # It is slow to import.
    import pickletools

    cancelled = 0
    for _, value, _ in pickletools.genops(message):
        # Protocols before 3 write bytes as text.
        handle = value.encode("latin-1", "replace") if isinstance(value, str) else value
        if isinstance(handle, bytes) and len(handle) == _HANDLE_BYTES:
            cancelled += _native.ipc_cancel(handle)
    return cancelled


def reduce(gpu: int | None, pickled: object) -> tuple[object, ...]:
    return rebuild, (gpu, pickled)


def rebuild(gpu: int | None, pickled: object) -> _native.Array:
    return _native.import_ipc(_pool_on(gpu), pickled)


def _pool_on(gpu: int | None) -> Pool:
    """The default pool of that GPU, or of the host, unless that is on the other backend."""
    with contextlib.suppress(Error):
        pool = default_pool(gpu)
        if (pool.backend == "host") == (gpu is None):
            return pool
    return _spare_pool(gpu, os.getpid())


@functools.cache
def _spare_pool(gpu: int | None, _process: int) -> Pool:
    """A forked child cannot use its parent's."""
    return Pool(backend="host" if gpu is None else "cuda", device=gpu or 0, initial_size=0)
