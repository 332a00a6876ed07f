"""cuda.core: a `MemoryResource`, which each `Device` has unless the program gives it another."""

import ctypes
import functools
import gc
import importlib
import threading
from types import ModuleType
from typing import Any, NoReturn

from .. import _native
from .._default import default_pool
from .._errors import Error, OutOfMemoryError
from .._stderr import say
from .._streams import value_of
from . import release, require_version

_PER_THREAD_STREAM = 2


def install(module: ModuleType) -> None:
    """It replaces a property, as each thread has `Device` objects of its own."""
    require_version("cuda.core", module.__version__, (0, 6))
    theirs = module.Device.memory_resource
    if not isinstance(theirs, property) or not hasattr(module.Device, "_memory_resource"):
        raise Error(
            f"cuda.core {module.__version__} keeps a device's resource in a way that this ebbpool "
            "does not know: upgrade ebbpool, or use cuda.core 0.6 to 1.3"
        )
    devices = (each for each in gc.get_referrers(module.Device) if type(each) is module.Device)
    if any(device._memory_resource is not None for device in devices):
        raise Error(
            "it is too late, as a device has a memory resource already: call ebbpool.install() at "
            "the top of the program, or start it with `ebbpool run`"
        )
    kind = type("EbbpoolMemoryResource", (_Resource, module.MemoryResource), {})
    resources: dict[int, object] = {}

    def get(device: Any) -> object:
        if device._memory_resource is None:
            # Not at the import, as libraries import cuda.core that never allocate through it.
            _native.expect_peer_copies()
            device._memory_resource = resources.setdefault(device.device_id, kind(module, device))
        return device._memory_resource

    def choose(device: Any, resource: object) -> None:
        theirs.__set__(device, resource)
        if not isinstance(resource, kind):
            say(
                "Device.memory_resource gives cuda.core another allocator, which ebbpool does not "
                "limit or log"
            )

    module.Device.memory_resource = property(get, choose, doc=theirs.__doc__)


class _Resource:
    """cuda.core's abstract class follows it. It has no lock, as finalizers call it."""

    is_device_accessible = True
    is_host_accessible = is_managed = is_ipc_enabled = False

    def __init__(self, core: ModuleType, device: Any) -> None:
        self._core, self._device = core, device
        # Each live block, and the stream that allocated it.
        self._blocks: dict[int, tuple[_native.Block, tuple[int, int]]] = {}

    @property
    def device_id(self) -> int:
        return int(self._device.device_id)

    def allocate(self, size: int, stream: object = None) -> Any:
        if size < 0:
            raise ValueError(f"{size} is not a number of bytes")
        stream = self._device.default_stream if stream is None else stream
        handle, client = value_of(stream), _native.Client(default_pool(self.device_id), "cuda.core")
        try:
            block = client.allocate(size, handle)
        except OutOfMemoryError as error:
            raise _their_error(self._core)(f"CUDA_ERROR_OUT_OF_MEMORY: {error}") from error
        buffer = self._buffer(block.ptr, size, stream)
        self._blocks[block.ptr] = block, _identity(handle)
        return buffer

    def deallocate(self, ptr: Any, size: int, stream: object = None) -> None:
        if not int(ptr):
            return
        handle = None if stream is None else value_of(stream)
        if (found := self._blocks.pop(int(ptr), None)) is None:
            raise ValueError(f"{int(ptr):#x} is not a live allocation of this resource")
        block, allocated_on = found
        # Otherwise dropping it frees it.
        if handle is not None and _identity(handle) != allocated_on:
            block.free_after(handle)

    def _buffer(self, ptr: int, size: int, stream: object) -> Any:
        version = release(self._core.__version__)
        # An earlier buffer does not know its stream, and is freed on the default one.
        options = {"stream": stream} if version >= (1, 2) else {}
        if version >= (1, 3):
            return self._core.Buffer.from_handle(ptr, size, self, **options)
        buffer = _self_closing(self._core.Buffer)._init(ptr, size, self, **options)
        # The collector would close it while other finalizers of a cycle may still use it. It
        # refers only to this resource, so it is never part of a cycle that could be collected.
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(buffer))
        return buffer

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"the device's resource is ebbpool's, which has no {name!r}. For the driver's pool, "
            "use DeviceMemoryResource(device), or add --skip cuda.core"
        )

    def __setattr__(self, name: str, value: object) -> None:
        """A setting of the driver's pool must not be accepted and then ignored."""
        if not name.startswith("_"):
            self.__getattr__(name)
        super().__setattr__(name, value)


def _identity(handle: int) -> tuple[int, int]:
    return handle, threading.get_ident() if handle == _PER_THREAD_STREAM else 0


@functools.cache
def _self_closing(buffer: Any) -> Any:
    """Before 1.3, a buffer's destructor calls `deallocate` even with an exception in flight, which
    loses the exception and can crash. Python sets the exception aside while `__del__` runs.
    """
    return type("Buffer", (buffer,), {"__slots__": (), "__del__": buffer.close})


@functools.cache
def _their_error(core: ModuleType) -> type[Exception]:
    """Before 1.3 there is no such class, and a lack of memory raises one or the other of these."""
    earlier = importlib.import_module("cuda.core._utils.cuda_utils").CUDAError, RuntimeError
    return getattr(core, "CUDAOutOfMemoryError", None) or type("CUDAOutOfMemoryError", earlier, {})
