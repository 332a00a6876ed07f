"""What `cupy.get_default_memory_pool()` gives: CuPy's share of the device's default pool."""

import functools
from collections.abc import Callable
from typing import Any

from .._default import default_pool
from .._native import Client

_MOST_BYTES = 2**63


class Clients:
    """CuPy's client in each default pool, and its limit on each device."""

    def __init__(self, former: Any, on_free: Callable[[int, int, int, bool], None]) -> None:
        # CuPy's own pool, which may still have memory from before the hook.
        self.former = former
        self._on_free = on_free
        self._limits: dict[int, int] = {}
        # The key of the pool that was last given each device's limit.
        self._limited: dict[int, int] = {}

    def of(self, device: int) -> Client:
        pool = default_pool(device)
        client = Client(pool, "cupy", on_free=functools.partial(self._on_free, device))
        if self._limited.get(device) != pool._key:
            client.set_limit(self.limit(device) or None)
            self._limited[device] = pool._key
        return client

    def held_bytes(self, device: int) -> int:
        return dict(self.of(device).stats())["held_bytes"]

    def limit(self, device: int) -> int:
        """At first that of CuPy's own pool, which has read `CUPY_GPU_MEMORY_LIMIT`. 0 is none."""
        if device not in self._limits:
            self._limits[device] = self.former.get_limit()
        return self._limits[device]

    def set_limit(self, device: int, size: int) -> None:
        self._limits[device] = min(size, _MOST_BYTES)
        self.of(device).set_limit(self._limits[device] or None)


def memory_pool(cupy: Any, allocator: Callable[[int], Any], clients: Clients) -> object:
    """It is a `MemoryPool` too, as CuPy's own code may insist on that."""
    pool = type("EbbpoolMemoryPool", (_View, cupy.cuda.MemoryPool), {})()
    pool._runtime, pool._allocate, pool._clients = cupy.cuda.runtime, allocator, clients
    return pool


class _View:
    _runtime: Any
    _allocate: Callable[[int], Any]
    _clients: Clients

    def _client(self) -> Client:
        return self._clients.of(self._runtime.getDevice())

    def malloc(self, size: int) -> Any:
        return self._allocate(size)

    def free_all_blocks(self, stream: object = None) -> None:
        self._clients.former.free_all_blocks(stream)
        self._client().trim()

    def used_bytes(self) -> int:
        return dict(self._client().stats())["live_bytes"]

    def total_bytes(self) -> int:
        return self._clients.held_bytes(self._runtime.getDevice())

    def free_bytes(self) -> int:
        stats = dict(self._client().stats())
        return stats["held_bytes"] - stats["live_bytes"]

    def get_limit(self) -> int:
        device = self._runtime.getDevice()
        limits = (self._clients.limit(device), default_pool(device).limit_bytes)
        return min(filter(None, limits), default=0)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        if fraction is not None:
            if size is not None or not 0 <= fraction <= 1:
                raise ValueError("give either a size, or a fraction from 0 to 1")
            size = int(fraction * self._runtime.memGetInfo()[1])
        if size is not None and size < 0:
            raise ValueError(f"{size} is not a number of bytes")
        self._clients.set_limit(self._runtime.getDevice(), int(size or 0))
