"""Numba: an external memory manager. It is told of no stream, so a free covers them all."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .._default import default_pool
from .._errors import Error, OutOfMemoryError
from .._native import Block, Client
from . import no_ipc_handle, require_version

# Frees wait until there are this many, or this much. So they never keep much from other libraries.
_BATCH_COUNT, _BATCH_BYTES = 32, 16 << 20


def install(module: ModuleType) -> None:
    if getattr(module, "implementation", None) != "NVIDIA":
        raise Error("Numba's built-in CUDA target is not supported: pip install numba-cuda")
    require_version("numba-cuda", importlib.import_module("numba_cuda").__version__, (0, 22))
    if module.config.ENABLE_CUDASIM:
        return
    driver = importlib.import_module("numba.cuda.cudadrv.driver")
    if any(device.primary_context is not None for device in driver.driver.devices.values()):
        raise Error(
            "it is too late, as Numba has used the GPU: call ebbpool.install() at the top of the "
            "program, or start it with `ebbpool run`"
        )
    bases = (_Manager, driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager)
    driver.set_memory_manager(type("EbbpoolMemoryManager", bases, {"_driver": driver}))


class _Frees:
    """Blocks that Numba is done with. It has no lock, as finalizers call it, from inside it too."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._holds: list[None] = []

    def add(self, block: Block) -> None:
        self._blocks.append(block)
        blocks = self._blocks[:_BATCH_COUNT]
        if len(blocks) >= _BATCH_COUNT or sum(each.size for each in blocks) >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._holds:
            self._blocks = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holds.append(None)
        try:
            yield
        finally:
            self._holds.pop()
            self.flush()


class _Manager:
    """The device half of a manager. Numba's own classes follow it, and do the host's."""

    interface_version = 1
    context: Any
    _driver: Any

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        self._frees = _Frees()
        self._flushes_on_failure = False

    @property
    def _numba(self) -> Any:
        return super()

    def initialize(self) -> None:
        """Numba calls this often, and the pool is better made by the first allocation."""

    def memalloc(self, size: int) -> Any:
        driver, pool = self._driver, default_pool(int(self.context.device.id))
        if not self._flushes_on_failure:
            self._flushes_on_failure, frees = True, self._frees
            pool.on_out_of_memory(lambda _: frees.flush())
        try:
            block = Client(pool, "numba", after_device=True).allocate(size, 0)
        except OutOfMemoryError as error:
            code = driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise driver.CudaAPIError(code, f"CUDA_ERROR_OUT_OF_MEMORY: {error}") from error
        pointer = driver.binding.CUdeviceptr(block.ptr)
        free = functools.partial(self._frees.add, block)
        return driver.MemoryPointer(self.context, pointer, size, finalizer=free)

    def get_memory_info(self) -> Any:
        """What the pool could hand out counts as free."""
        self._frees.flush()
        pool = default_pool(int(self.context.device.id))
        (free, total), stats = self._driver.driver.cuMemGetInfo(), pool.stats()
        reach = min(free + stats.held_bytes, pool.limit_bytes or total)
        return self._driver.MemoryInfo(free=max(reach - stats.live_bytes, 0), total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        try:
            return self._numba.get_ipc_handle(memory)
        except self._driver.CudaAPIError as error:
            raise no_ipc_handle(error) from error

    def reset(self) -> None:
        self._numba.reset()
        self._frees.flush()

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        with self._numba.defer_cleanup(), self._frees.held():
            yield
