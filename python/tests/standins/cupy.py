"""What ebbpool uses of CuPy, with no GPU. `log` has what would have reached CUDA."""

import os
from types import SimpleNamespace

__version__ = "14.0.0"
log = []
_hooks = {}


class Stream:
    device_id = 0

    def __init__(self, ptr):
        self.ptr = ptr

    def __del__(self):
        log.append(("destroyed", self.ptr))

    def begin_capture(self):
        if self.ptr == 0:
            raise RuntimeError("the default stream cannot capture")

    def end_capture(self):
        raise RuntimeError("the capture was invalidated")


class MemoryPool:
    def get_limit(self):
        return int(os.environ.get("CUPY_GPU_MEMORY_LIMIT", "0"))

    def free_all_blocks(self, stream=None):
        log.append("freed its own blocks")


class MemoryHook:
    def __enter__(self):
        _hooks[id(self)] = self
        return self

    def __exit__(self, *_):
        del _hooks[id(self)]


class OutOfMemoryError(MemoryError):
    pass


def _device():
    log.append("started")
    return 0


def _memory(ptr, size, owner, device):
    return SimpleNamespace(ptr=ptr, size=size, owner=owner)


def empty(size):
    return cuda.alloc(size)


def get_default_memory_pool():
    return _default_memory_pool


_default_memory_pool = MemoryPool()
cuda = SimpleNamespace(
    MemoryPointer=lambda memory, offset: memory,
    MemoryPool=MemoryPool,
    Stream=Stream,
    UnownedMemory=_memory,
    alloc=None,
    current=Stream(0),
    get_current_stream=lambda device: cuda.current,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    memory_hook=SimpleNamespace(MemoryHook=MemoryHook, get_memory_hooks=lambda: _hooks),
    runtime=SimpleNamespace(is_hip=False, getDevice=_device, ipcGetMemHandle=lambda ptr: b""),
    set_allocator=lambda allocator: setattr(cuda, "alloc", allocator),
)
