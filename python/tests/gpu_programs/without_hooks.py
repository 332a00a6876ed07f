"""Programs that need the library in front of the driver. The argument names one."""

import ctypes
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from common import MIB, add_one, expect, main

import ebbpool


def jax_and_torch_take_turns():
    os.environ |= {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    import jax
    import torch

    count = int(torch.cuda.mem_get_info()[1] * 0.6) >> 30
    for value in (1, 2):
        arrays = [jax.numpy.full(1 << 28, value, "int32") for _ in range(count)]
        expect((int(arrays[-1][-1]), ebbpool.stats().live_bytes >> 30), (value, count))
        del arrays
        tensors = [
            torch.full((1 << 28,), value, dtype=torch.int32, device="cuda") for _ in range(count)
        ]
        expect(tensors[-1][-1].item(), value)
        del tensors


def tensors_are_shared_as_by_vllm():
    """It sends the handle of a tensor's allocation and the offset in that, and never closes it."""
    import torch
    from cuda.bindings import driver

    def share(tensor):
        start = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
        base = int(driver.cuPointerGetAttribute(start, tensor.data_ptr())[1])
        status, handle = driver.cuIpcGetMemHandle(base)
        expect(int(status), 0)
        torch.cuda.synchronize()
        sent = ctypes.string_at(handle.getPtr(), 64)
        child.submit(add_one, sent, tensor.data_ptr() - base, tensor.numel()).result()
        expect([each.item() for each in tensor.aminmax()], [1, 1])

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        # The second tensor is at the first one's addresses, in other memory.
        for _ in range(2):
            tensor = torch.zeros(70 * MIB, dtype=torch.uint8, device="cuda")
            share(tensor[40 * MIB :])
            expect(tensor[: 40 * MIB].max().item(), 0)
            del tensor
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tensors = [torch.zeros(MIB, dtype=torch.uint8, device="cuda") for _ in range(2)]
        graph.replay()
        share(tensors[1])


if __name__ == "__main__":
    main(globals())
