"""Unpickling an array of another process: which pool gets it."""

from __future__ import annotations

import contextlib
import functools
import os

from . import _native
from ._default import default_pool
from ._errors import Error
from ._pool import Pool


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
