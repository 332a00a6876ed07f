"""An allocator for a `MemPool` that maps its own memory, and so can sleep as a server's does."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

# A CUmemAllocationProp and a CUmemAccessDesc, for device 0.
_PINNED = (c_int * 8)(1, 0, 1, 0)
_READ_WRITE = (c_int * 3)(1, 0, 3)
_CALLBACKS = (
    ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p),
    ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p),
)
# PyTorch may call one after its test is over.
_forever: list["MappedAllocator"] = []


class MappedAllocator:
    def __init__(self, torch) -> None:
        torch.cuda.init()
        self.segments: dict[int, int] = {}
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._callbacks = _CALLBACKS[0](self._allocate), _CALLBACKS[1](self._free)
        addresses = (ctypes.cast(callback, c_void_p).value for callback in self._callbacks)
        self.allocator = torch._C._cuda_customAllocator(*addresses)
        _forever.append(self)

    def sleep(self) -> None:
        for address, size in self.segments.items():
            assert self._driver.cuMemUnmap(c_uint64(address), c_size_t(size)) == 0

    def wake(self) -> None:
        assert all(self._map(address, size) for address, size in self.segments.items())

    def _allocate(self, size: int, _device: int, _stream: int) -> int | None:
        address, zero = c_uint64(), c_uint64(0)
        self._driver.cuMemAddressReserve(byref(address), c_size_t(size), zero, zero, zero)
        if not self._map(address.value, size):
            return None
        self.segments[address.value] = size
        return address.value

    def _free(self, address: int, _size: int, _device: int, _stream: int) -> None:
        self._driver.cuCtxSynchronize()
        self._driver.cuMemUnmap(c_uint64(address), c_size_t(self.segments.pop(address)))

    def _map(self, address: int, size: int) -> bool:
        driver, handle, zero = self._driver, c_uint64(), c_uint64(0)
        if driver.cuMemCreate(byref(handle), c_size_t(size), _PINNED, zero) != 0:
            return False
        place = c_uint64(address), c_size_t(size)
        mapped = driver.cuMemMap(*place, zero, handle, zero) == 0
        driver.cuMemRelease(handle)
        return mapped and driver.cuMemSetAccess(*place, _READ_WRITE, c_size_t(1)) == 0
