"""PyTorch's tensors, figures and processes, on the pool."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest

import ebbpool
from torch_process import MIB, filled, network, on_ebbpool


@on_ebbpool()
def test_figures_are_exact_and_empty_cache_trims(torch):
    cuda = torch.cuda
    other_library = ebbpool.empty(10 * MIB, "uint8")
    large, small = filled(torch, 300), torch.empty(1001, dtype=torch.uint8, device="cuda")
    assert cuda.memory_allocated() == 300 * MIB + 1024
    assert ebbpool.stats().live_bytes == 310 * MIB + 1024
    assert 300 * MIB < cuda.memory_reserved() <= ebbpool.stats().held_bytes - 10 * MIB
    stats = cuda.memory_stats()
    assert stats["allocated_bytes.small_pool.current"] == 1024
    assert stats["requested_bytes.small_pool.current"] == 1001
    assert stats["allocation.all.current"] == 2
    assert "Allocated memory" in cuda.memory_summary()
    blocks = [block for segment in cuda.memory_snapshot() for block in segment["blocks"]]
    live = {block["address"] for block in blocks if block["state"] == "active_allocated"}
    assert live == {large.data_ptr(), small.data_ptr()}

    del large
    other_library.free()
    cuda.empty_cache()
    assert (cuda.memory_allocated(), cuda.max_memory_allocated()) == (1024, 300 * MIB + 1024)
    assert cuda.memory_reserved() <= 64 * MIB < 300 * MIB < cuda.max_memory_reserved()
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == torch.accelerator.max_memory_allocated() == 1024
    assert cuda.max_memory_reserved() <= 64 * MIB
    cuda.reset_accumulated_memory_stats()
    assert cuda.memory_stats()["allocated_bytes.all.freed"] == 0

    raw = cuda.caching_allocator_alloc(999)
    assert cuda.memory_allocated() == 2048
    cuda.caching_allocator_delete(raw)
    with pytest.raises(RuntimeError, match="already freed"):
        cuda.caching_allocator_delete(raw)

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        kept = filled(torch, 3)
    assert kept.nbytes in {event.device_memory_usage for event in profile.function_events}


@on_ebbpool(EBBPOOL_LIMIT="512MiB")
def test_a_program_halves_its_batch_after_running_out(torch):
    assert torch.empty(0, device="cuda").add(1).numel() == 0
    observed, mib = [], 1600
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: observed.append(figures[1]))
    while True:
        try:
            last = (filled(torch, mib, 1) + 1)[-1].item()
            break
        except torch.OutOfMemoryError as error:
            assert str(error).startswith("CUDA out of memory. Tried to allocate ")
            mib //= 2
    assert (last, mib, observed) == (2, 200, [1600 * MIB, 800 * MIB, 400 * MIB])
    assert torch.cuda.memory_stats()["num_ooms"] == 3
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 60, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == ebbpool.stats().live_bytes == 0


@on_ebbpool(EBBPOOL_LIMIT="1GiB")
def test_a_memory_fraction_limits_pytorch_alone_and_within_the_pools_limit(torch):
    fraction = 256 * MIB / torch.cuda.mem_get_info()[1]
    filled(torch, 600)
    torch.cuda.synchronize()
    torch.cuda.set_per_process_memory_fraction(fraction)
    assert torch.cuda.get_per_process_memory_fraction() == fraction
    filled(torch, 200)
    with pytest.raises(torch.OutOfMemoryError):
        filled(torch, 300)
    assert torch.cuda.memory_reserved() <= 256 * MIB
    ebbpool.empty(600 * MIB, "uint8")
    torch.cuda.set_per_process_memory_fraction(1.0)
    filled(torch, 600)
    with pytest.raises(torch.OutOfMemoryError):
        filled(torch, 1100)


@on_ebbpool(PYTORCH_ALLOC_CONF="per_process_memory_fraction:0.01")
def test_the_fraction_in_pytorchs_variable_stays_in_force(torch):
    mib = torch.cuda.mem_get_info()[1] // 100 // MIB
    others = ebbpool.empty(2 * mib * MIB, "uint8")
    filled(torch, mib // 2)
    with pytest.raises(torch.OutOfMemoryError):
        filled(torch, mib + 1)
    assert torch.cuda.memory_reserved() <= (mib + 1) * MIB < others.nbytes


@on_ebbpool()
def test_tensors_are_aligned_to_512_beside_arrays_that_are_not(torch):
    sizes = [1 + 997 * count**2 for count in range(60)]
    arrays, tensors = [], []
    for size in sizes:
        arrays.append(ebbpool.empty(size, "uint8"))
        tensors.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    assert any(array.ptr % 512 for array in arrays)
    assert not any(tensor.data_ptr() % 512 for tensor in tensors)


@on_ebbpool(EBBPOOL_LIMIT="512MiB", EBBPOOL_PRESSURE="100%")
def test_a_dead_cycle_is_collected_inside_a_backward_pass(torch):
    class Cycle:
        def __init__(self):
            self.me, self.tensor = self, filled(torch, 300)

        def __del__(self):
            collectors.append((threading.get_ident(), filled(torch, 1, 5)))

    collectors = []
    gc.disable()
    # Its gradient takes 300 MiB, which autograd allocates on its own thread and without the GIL.
    x = torch.ones(1, device="cuda", requires_grad=True)
    loss = x.expand(75 * MIB)[7]
    dead = weakref.ref(Cycle())
    assert dead() is not None
    loss.backward()
    assert x.grad.item() == 1
    ((thread, made_meanwhile),) = collectors
    assert thread != threading.get_ident()
    assert made_meanwhile[0].item() == 5


@on_ebbpool()
def test_a_tensor_keeps_the_array_of_a_scope(torch):
    with ebbpool.scope():
        array = ebbpool.empty(MIB, "float32")
        array.fill(3)
        tensor = torch.from_dlpack(array)
    assert not array.alive
    assert (ebbpool.stats().live_bytes, torch.cuda.memory_allocated()) == (4 * MIB, 0)
    tensor.record_stream(torch.cuda.Stream())
    filled(torch, 4, 0xFF)
    assert tensor.cpu().unique().tolist() == [3]
    del tensor
    assert ebbpool.stats().live_bytes == 0


@on_ebbpool(EBBPOOL_LIMIT="256MiB")
def test_cudnn_benchmarks_within_the_limit(torch):
    torch.backends.cudnn.benchmark = True
    layer, x = torch.nn.Conv2d(32, 32, 5), torch.randn(8, 32, 48, 48)
    expected = layer(x)
    result = layer.cuda()(x.cuda())
    result.sum().backward()
    torch.testing.assert_close(result.cpu(), expected, atol=0.02, rtol=0.02)


@on_ebbpool()
def test_forked_workers_drop_the_tensors_that_they_inherit(torch):
    inherited = [filled(torch, 8, 3)]
    loader = torch.utils.data.DataLoader(
        range(64),
        batch_size=8,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: inherited.clear(),
    )
    assert sum(batch.cuda(non_blocking=True).sum() for batch in loader).item() == 63 * 32
    assert inherited[0].cpu().unique().tolist() == [3]


@on_ebbpool(NCCL_SOCKET_IFNAME="lo")
def test_nccl_reduces_gradients(torch):
    dist, x = torch.distributed, torch.randn(16, 64, device="cuda")
    with tempfile.TemporaryDirectory() as directory:
        dist.init_process_group("nccl", f"file://{directory}/store", rank=0, world_size=1)
        alone, shared = network(torch), torch.nn.parallel.DistributedDataParallel(network(torch))
        for model in (alone, shared) * 3:
            model(x).square().sum().backward()
            torch.cuda.empty_cache()
        gathered = [torch.empty_like(x)]
        dist.all_gather(gathered, x * 2, async_op=True).wait()
        assert torch.equal(gathered[0], x * 2)
        for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        dist.destroy_process_group()


@on_ebbpool()
def test_two_devices_copy_and_record_each_others_streams(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    source = filled(torch, 64, 9)
    copy = source.to(1)
    source.record_stream(torch.cuda.Stream(1))
    del source
    assert (torch.cuda.memory_allocated(0), torch.cuda.memory_allocated(1)) == (0, 64 * MIB)
    assert copy.to(0).cpu().unique().tolist() == [9]


@on_ebbpool(EBBPOOL_LEGACY_IPC="1")
def test_another_process_writes_to_a_tensor_in_the_legacy_mode(torch):
    before, tensor = filled(torch, 1, 1), filled(torch, 1, 2)
    receiver = """if True:
        import ebbpool, pickle, sys
        ebbpool.install()
        import torch
        tensor = pickle.load(sys.stdin.buffer)
        tensor += 5
        torch.cuda.synchronize()
    """
    message = bytes(ForkingPickler.dumps(tensor, pickle.HIGHEST_PROTOCOL))
    variables = {**os.environ, "EBBPOOL_LEGACY_IPC": "0"}
    subprocess.run([sys.executable, "-c", receiver], input=message, env=variables, check=True)
    assert (before.cpu().unique().tolist(), tensor.cpu().unique().tolist()) == ([1], [7])
