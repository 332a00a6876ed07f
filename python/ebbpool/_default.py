"""The default pool of each device. The C library says which that is, as C callers may set it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from . import _native
from ._native import Array
from ._page import Report
from ._pool import AnyPath, Pool, SupportsDLPack, Tags
from ._reports import Compacted, Resumed, Stats, Suspended, Trimmed
from ._scopes import Scope
from ._streams import StreamLike

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

_CURRENT_DEVICE = -1

# The object for each pool that was its device's default when last asked, by the pool's key.
_pools: dict[int, Pool] = {}


def default_pool(device: int | None = None) -> Pool:
    """The pool that the whole process shares on `device`, or on the current one.

    Until one is set, it is made on first use, from the `EBBPOOL_*` variables.
    """
    if device is None and (known := _native.known_default()):
        return known
    if device is not None and not 0 <= device < 2**31:
        raise ValueError(f"{device} is not the number of a GPU")
    number = _CURRENT_DEVICE if device is None else device
    if known := _pools.get(_native.default_address(number)):
        return known
    opened = Pool._open(number)
    pool = _pools.setdefault(opened._key, opened)
    if pool is opened:
        _native.register_gc(pool, is_default=True)
        _forget_all_but(pool)
    return pool


def set_default_pool(pool: Pool) -> None:
    """Makes `pool` the default one of its device, for C callers too."""
    if not isinstance(pool, Pool):
        raise TypeError(f"a {type(pool).__name__} is not a Pool")
    _pools[pool._key] = pool
    pool._make_default()
    _native.register_gc(pool, is_default=True)
    _forget_all_but(pool)


def _forget_all_but(pool: Pool) -> None:
    for key, other in _pools.copy().items():
        if other is not pool and other.device == pool.device:
            _pools.pop(key, None)


empty = _native.empty


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, *, stream: StreamLike = None
) -> Array:
    """`Pool.zeros`, on the default pool."""
    return default_pool().zeros(shape, dtype, stream=stream)


def from_numpy(source: ArrayLike, *, stream: StreamLike = None) -> Array:
    """`Pool.from_numpy`, on the default pool."""
    return default_pool().from_numpy(source, stream=stream)


def from_dlpack(source: SupportsDLPack, *, stream: StreamLike = None) -> Array:
    """`Pool.from_dlpack`, on the default pool."""
    return default_pool().from_dlpack(source, stream=stream)


def workspace(size: int | str, *, stream: StreamLike = None) -> Array:
    """`Pool.workspace`, on the default pool."""
    return default_pool().workspace(size, stream=stream)


def scope() -> Scope:
    """`Pool.scope`, on the pool that is the default when the scope is entered."""
    return Scope(default_pool)


def stats() -> Stats:
    """`Pool.stats`, on the default pool."""
    return default_pool().stats()


def report(path: AnyPath | None = None) -> Report:
    """`Pool.report`, on the default pool."""
    return default_pool().report(path)


def trim(keep: int | str = 0, *, wait: bool = True) -> Trimmed:
    """`Pool.trim`, on the default pool."""
    return default_pool().trim(keep, wait=wait)


def compact(*, force: bool = False) -> Compacted:
    """`Pool.compact`, on the default pool."""
    return default_pool().compact(force=force)


def suspend(tags: Tags | None = None, *, discard: Tags = ()) -> Suspended:
    """`Pool.suspend`, on the default pool."""
    return default_pool().suspend(tags, discard=discard)


def resume(tags: Tags | None = None) -> Resumed:
    """`Pool.resume`, on the default pool."""
    return default_pool().resume(tags)


def prepare_suspend(tags: Tags | None = None, *, discard: Tags = ()) -> None:
    """`Pool.prepare_suspend`, on the default pool."""
    default_pool().prepare_suspend(tags, discard=discard)


def tag(name: str) -> AbstractContextManager[None]:
    """`Pool.tag`, on the default pool."""
    return default_pool().tag(name)
