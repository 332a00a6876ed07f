"""PyTorch's memory on host pages: suspended, and spilled."""

import gc
import subprocess
import sys

import pytest

import ebbpool
from torch_process import MIB, filled, on_ebbpool

# For each line, it takes and overwrites all of the GPU but that many bytes. An empty line frees it.
RIVAL = """
import ctypes, sys, ebbpool
pool, driver = ebbpool.Pool(headroom=0), ctypes.CDLL("libcuda.so.1")
context, free, total = (ctypes.c_uint64() for _ in range(3))
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
for line in sys.stdin:
    arrays = []
    if line.strip():
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        arrays.append(pool.zeros(max(0, free.value - int(line)), "uint8"))
    driver.cuCtxSynchronize()
    print(pool.trim().held_bytes, flush=True)
"""


def losses(torch, steps, between=lambda step: None, **compile_options):
    """Trains the same model on the same batches at each call."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = [part for _ in range(4) for part in (nn.Linear(2048, 2048), nn.Tanh())]
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    forward = torch.compile(model, **compile_options) if compile_options else model
    found = []
    for step in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(2048, 2048, device="cuda")
        loss = (forward(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
        between(step)
    return found


@on_ebbpool(TORCHINDUCTOR_COMPILE_THREADS="1", EBBPOOL_KEEP_HOST_MEMORY="on")
def test_compiled_training_is_the_same_with_suspends_while_a_rival_takes_the_gpu(torch):
    from torch._inductor.cudagraph_trees import get_manager

    def tell(line):
        print(line, file=rival.stdin, flush=True)
        return int(rival.stdout.readline())

    def sleep(step):
        report = ebbpool.suspend()
        assert report.held_bytes == 0
        assert report.copied_bytes > 128 * MIB
        assert tell(128 * MIB if step == 19 else 8192 * MIB) > 0
        if step == 19:
            with pytest.raises(ebbpool.OutOfMemoryError):
                ebbpool.resume()
        tell("")
        ebbpool.resume()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RIVAL], **pipes) as rival:
        expected = losses(torch, 21, mode="reduce-overhead")
        assert losses(torch, 21, sleep, mode="reduce-overhead") == expected
    assert get_manager(0).roots


@on_ebbpool()
def test_tensors_and_graphs_work_while_suspended_and_a_tag_covers_them(torch):
    weights = torch.randn(2048, 2048, device="cuda")
    with ebbpool.tag("cache"):
        cache = filled(torch, 100, 1)
    expected, graph = weights @ weights, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = weights @ weights
        with pytest.raises(ebbpool.Error, match="capture"):
            ebbpool.suspend()
    report = ebbpool.suspend(discard=["cache"])
    assert (report.held_bytes, report.discarded_bytes) == (0, 100 * MIB)
    cache.add_(1)
    graph.replay()
    assert torch.equal(product, expected)
    product.zero_()
    ebbpool.resume()
    graph.replay()
    assert torch.equal(product, expected)
    assert not cache.any()


@on_ebbpool(EBBPOOL_SPILL="1GiB", EBBPOOL_LIMIT="2GiB")
def test_training_that_needs_more_than_its_limit_spills_and_is_the_same(torch):
    expected = losses(torch, 4)
    gc.collect()
    assert ebbpool.stats().peak_spilled_bytes == 0
    ballast = filled(torch, 2048 - int(ebbpool.stats().peak_live_bytes / 1.05) // MIB)
    assert losses(torch, 4) == expected
    assert ebbpool.stats().peak_spilled_bytes > 0
    del ballast
    gc.collect()
    assert ebbpool.resume().spilled_bytes == 0
