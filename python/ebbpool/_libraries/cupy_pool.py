"""What `cupy.get_default_memory_pool()` gives: a view of the current device's default pool."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .. import _calls
from .._default import default_pool
from .._pool import Pool


def memory_pool(cupy: Any, allocator: Callable[[int], Any]) -> object:
    """It is a `MemoryPool` too, as CuPy's own code may insist on that."""
    pool = type("EbbpoolMemoryPool", (_View, cupy.cuda.MemoryPool), {})()
    pool._runtime, pool._allocate = cupy.cuda.runtime, allocator
    pool._former = cupy.get_default_memory_pool()
    pool._first_limits = WeakKeyDictionary()
    return pool


class _View:
    _runtime: Any
    _allocate: Callable[[int], Any]
    # It may still have memory from before the hook.
    _former: Any
    # The limit that each pool came with, which a program cannot raise.
    _first_limits: WeakKeyDictionary[Pool, int | None]

    def _pool(self) -> Pool:
        return default_pool(self._runtime.getDevice())

    def malloc(self, size: int) -> Any:
        return self._allocate(size)

    def free_all_blocks(self, stream: object = None) -> None:
        self._former.free_all_blocks(stream)
        self._pool().trim()

    def used_bytes(self) -> int:
        return self._pool().stats().live_bytes

    def total_bytes(self) -> int:
        return self._pool().stats().held_bytes

    def free_bytes(self) -> int:
        stats = self._pool().stats()
        return stats.held_bytes - stats.live_bytes

    def get_limit(self) -> int:
        return self._pool().limit_bytes or 0

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        if fraction is not None:
            if size is not None or not 0 <= fraction <= 1:
                raise ValueError("give either a size, or a fraction from 0 to 1")
            size = int(fraction * self._runtime.memGetInfo()[1])
        if size is not None and size < 0:
            raise ValueError(f"{size} is not a number of bytes")
        pool = self._pool()
        limits = [self._first_limits.setdefault(pool, pool.limit_bytes), size]
        _calls.set_limit(pool, min((int(limit) for limit in limits if limit), default=None))
