"""CuPy: its allocator, its default memory pool, memory hooks, graph captures and IPC handles."""

import functools
import threading
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from .. import _native, _unhooked
from .._errors import OutOfMemoryError
from . import no_ipc_handle, require_version
from .cupy_hooks import MemoryHooks
from .cupy_pool import Clients, memory_pool

_PER_THREAD_STREAM = 2
_INVALID_VALUE = 1


def install(module: ModuleType) -> None:
    require_version("CuPy", module.__version__, (13, 0))
    cuda = module.cuda
    if cuda.runtime.is_hip:
        return
    _native.expect_peer_copies()
    hooks = MemoryHooks(cuda)
    clients = Clients(module.get_default_memory_pool(), hooks.on_free)
    allocator = _native.CupyAllocator(
        SimpleNamespace(
            current_device=cuda.runtime.getDevice,
            current_stream=cuda.get_current_stream,
            unowned_memory=cuda.UnownedMemory,
            memory_pointer=cuda.MemoryPointer,
            client=clients.of,
            translate=functools.partial(_translate, cuda.memory.OutOfMemoryError),
            observed=functools.partial(hooks.allocate, clients.held_bytes),
        )
    ).allocate
    pool = memory_pool(module, allocator, clients)
    cuda.set_allocator(allocator)
    vars(module)["_default_memory_pool"] = pool
    _unhooked.watch_replacement(
        cuda,
        "set_allocator",
        "CuPy",
        lambda new: new is allocator or getattr(new, "__self__", None) is pool,
    )
    _announce_captures(cuda)
    _explain_ipc(cuda.runtime)


def _translate(their_error: Callable[[int, int, int], Exception], error: Exception) -> Exception:
    if not isinstance(error, OutOfMemoryError):
        return error
    theirs = their_error(error.requested_bytes, error.live_bytes, error.limit_bytes or 0)
    theirs.__cause__ = error
    return theirs


def _announce_captures(cuda: Any) -> None:
    """The driver tells the pools too, but only where the package got in front of it."""
    base = next(kind for kind in cuda.Stream.__mro__ if "begin_capture" in vars(kind))
    begin, end = base.begin_capture, base.end_capture
    # What takes back each announcement. It also runs if the stream dies in mid-capture.
    endings: dict[tuple[int, int], Callable[[], object]] = {}

    def key(stream: Any) -> tuple[int, int]:
        return stream.ptr, threading.get_ident() if stream.ptr == _PER_THREAD_STREAM else 0

    @functools.wraps(begin)
    def begin_capture(self: Any, *arguments: object, **options: object) -> object:
        device = self.device_id if self.device_id >= 0 else cuda.runtime.getDevice()
        _native.capture_begins(device, self.ptr)
        ending = weakref.finalize(self, _native.capture_ended, self.ptr)
        ending.atexit = False
        try:
            result = begin(self, *arguments, **options)
        except BaseException:
            ending()
            raise
        endings[key(self)] = ending
        return result

    @functools.wraps(end)
    def end_capture(self: Any, *arguments: object, **options: object) -> object:
        try:
            return end(self, *arguments, **options)
        finally:
            if ending := endings.pop(key(self), None):
                ending()

    base.begin_capture, base.end_capture = begin_capture, end_capture


def _explain_ipc(runtime: Any) -> None:
    original = runtime.ipcGetMemHandle

    @functools.wraps(original)
    def get_handle(*arguments: object, **options: object) -> object:
        try:
            return original(*arguments, **options)
        except runtime.CUDARuntimeError as error:
            if error.status != _INVALID_VALUE:
                raise
            raise no_ipc_handle(error) from error

    runtime.ipcGetMemHandle = get_handle
