"""Calls CuPy's `MemoryHook`s as its own pool does, and costs nothing while none is entered."""

import functools
from collections.abc import Callable
from typing import Any

from .. import _native

_ALIGN = 512


class MemoryHooks:
    def __init__(self, cuda: Any) -> None:
        self._of_this_thread = cuda.memory_hook.get_memory_hooks
        self._current_device = cuda.runtime.getDevice
        # An item for each hook that is entered, on any thread.
        self._entered = [None] * len(self._of_this_thread())
        self._count_entries(cuda.memory_hook.MemoryHook)
        _native.observe_clients(bool(self._entered))

    def allocate(
        self, held: Callable[[int], int], allocate: Callable[[int], Any], size: int
    ) -> Any:
        """`held` gives CuPy's share of a device's pool. Its growth is known only afterwards."""
        if not self._of_this_thread() or size == 0:
            return allocate(size)
        device, pointer = self._current_device(), 0
        before = held(device)
        request = {"device_id": device, "size": size, "mem_size": _rounded(size)}
        self._call("malloc_preprocess", **request)
        try:
            memory = allocate(size)
            pointer = memory.ptr
            if (growth := held(device) - before) > 0:
                self._call("alloc_preprocess", device_id=device, mem_size=growth)
                self._call("alloc_postprocess", device_id=device, mem_size=growth, mem_ptr=pointer)
        finally:
            self._call("malloc_postprocess", **request, mem_ptr=pointer, pmem_id=pointer)
        return memory

    def on_free(self, device: int, pointer: int, size: int, is_over: bool) -> None:
        if size > 0:
            method = "free_postprocess" if is_over else "free_preprocess"
            self._call(
                method, device_id=device, mem_size=_rounded(size), mem_ptr=pointer, pmem_id=pointer
            )

    def _call(self, method: str, **arguments: int) -> None:
        for hook in list(self._of_this_thread().values()):
            getattr(hook, method)(**arguments)

    def _count_entries(self, base: Any) -> None:
        enter, leave = base.__enter__, base.__exit__

        @functools.wraps(enter)
        def counted_enter(hook: object) -> object:
            result = enter(hook)
            self._entered.append(None)
            _native.observe_clients(True)
            return result

        @functools.wraps(leave)
        def counted_exit(hook: object, *exception: object) -> object:
            result = leave(hook, *exception)
            del self._entered[-1:]
            # Another thread may enter one between any two of these steps.
            if not self._entered:
                _native.observe_clients(False)
            if self._entered:
                _native.observe_clients(True)
            return result

        base.__enter__, base.__exit__ = counted_enter, counted_exit


def _rounded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN
