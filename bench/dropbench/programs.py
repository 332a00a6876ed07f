"""Python programs on their libraries' stream-ordered allocators. The argument names one.

Each gives a round: a loop with temporaries of many sizes, then the launches of a graph, and last
its result on the host.
"""

import hashlib
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

STEPS = 100
SIZES = [64 * (1 + step * 7 % 16) for step in range(STEPS)]

Round = Callable[[], Any]


def on_jax() -> Round:
    import jax

    weights = jax.random.normal(jax.random.key(0), (512, 512)) / 23

    def layers(values: Any, weights: Any) -> Any:
        for _ in range(6):
            values = jax.numpy.tanh(values @ weights)
        return values.max(axis=0)

    compiled = jax.jit(layers)

    def run() -> Any:
        total = weights[0]
        for rows in SIZES:
            total += compiled(jax.numpy.ones((rows % 192 + 64, 512)) * total, weights)
        return total

    return run


def on_cupy() -> Round:
    import cupy

    cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()
    values, total = cupy.arange(1 << 20, dtype="int64"), cupy.zeros((), "int64")

    def step(count: int) -> None:
        cupy.add(total, (values[: count << 10] * 3 + total).sum() % 1001, out=total)

    step(1024)
    stream.begin_capture()
    step(1024)
    graph = stream.end_capture()

    def run() -> Any:
        total.fill(0)
        for count in SIZES * 3:
            step(count)
        for _ in range(10):
            graph.launch(stream)
        return total.get()

    return run


def on_cuda_core() -> Round:
    from cuda.core import Device, GraphMemoryResource, LegacyPinnedMemoryResource

    device = Device(0)
    device.set_current()
    stream, size = device.create_stream(), 1 << 16
    result = device.allocate(size, stream=stream)
    on_host = LegacyPinnedMemoryResource().allocate(size, stream=stream)

    def step(count: int, on: Any, memory: Any = device) -> None:
        scratch, copy = (memory.allocate(each, stream=on) for each in (count << 10, size))
        scratch.fill(1, stream=on)
        copy.fill(count % 251, stream=on)
        result.copy_from(copy, stream=on)
        for buffer in (scratch, copy):
            buffer.close(on)

    builder = device.create_graph_builder().begin_building("relaxed")
    step(1024, builder.stream, GraphMemoryResource(device))
    graph = builder.end_building().complete()

    def run() -> Any:
        for _ in range(10):
            graph.launch(stream)
        for count in SIZES * 10:
            step(count, stream)
        result.copy_to(on_host, stream=stream)
        stream.sync()
        return np.from_dlpack(on_host)

    return run


def on_torch() -> Round:
    import torch

    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512)]
    model, inputs = torch.nn.Sequential(*layers).cuda(), torch.randn(1024, 512, device="cuda")
    graph, captured = torch.cuda.CUDAGraph(), torch.zeros(512, device="cuda")
    with torch.no_grad():
        model(inputs)
        with torch.cuda.graph(graph):
            captured += model(inputs).sum(0)

    def run() -> Any:
        model.zero_grad()
        captured.zero_()
        for rows in SIZES:
            model(inputs[:rows]).square().mean().backward()
        for _ in range(10):
            graph.replay()
        return (captured + layers[0].bias.grad).cpu()

    return run


if __name__ == "__main__":
    run_round: Round = globals()[f"on_{sys.argv[1]}"]()
    for _ in sys.stdin:
        start = time.perf_counter()
        digest = hashlib.sha256(np.asarray(run_round()).tobytes()).hexdigest()
        print((time.perf_counter() - start) * 1e6, digest, flush=True)
