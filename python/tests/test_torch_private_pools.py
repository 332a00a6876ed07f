"""PyTorch's `MemPool`s, with and without their own allocator, and turning its cache off."""

import ctypes
import gc

import pytest

import ebbpool
from mapped_allocator import MappedAllocator
from torch_process import MIB, empty, filled, on_both, on_ebbpool


def cap(torch, mib):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(mib * MIB / total)


@on_both()
def test_an_allocator_is_asked_for_pytorchs_segments_and_gets_them_back(torch):
    own = MappedAllocator(torch)
    pool = torch.cuda.MemPool(own.allocator)
    with torch.cuda.use_mem_pool(pool):
        tensors = [empty(torch, mib) for mib in (0.5, 1, 2, 3, 22)]
    assert sorted(own.segments.values()) == [2 * MIB, 20 * MIB, 22 * MIB]
    assert {part["address"]: part["total_size"] for part in pool.snapshot()} == own.segments
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (28.5 * MIB, 44 * MIB)
    del tensors
    torch.cuda.empty_cache()
    assert [part["allocated_size"] for part in pool.snapshot()] == [0, 0, 0]
    del pool
    assert own.segments == {} and torch.cuda.memory_reserved() == 0


@on_both()
def test_a_server_sleeps_and_its_graph_runs_when_it_wakes(torch):
    own, graph = MappedAllocator(torch), torch.cuda.CUDAGraph()
    pool = torch.cuda.MemPool(own.allocator)
    with torch.cuda.use_mem_pool(pool):
        weights = filled(torch, 512, 1)
    weights[:MIB] + 1
    with torch.cuda.graph(graph, pool=pool.id):
        result = weights[:MIB] + 1
    assert result.data_ptr() in own.segments
    torch.cuda.synchronize()
    own.sleep()
    assert filled(torch, 512, 9).max().item() == 9
    torch.cuda.empty_cache()
    own.wake()
    weights.fill_(4)
    graph.replay()
    assert result.unique().tolist() == [5]


@on_both()
def test_a_recorded_tensor_of_another_allocator_is_not_overwritten(torch):
    pool, side = torch.cuda.MemPool(MappedAllocator(torch).allocator), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(torch, 64, 1)
    tensor.max().item()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        seen = tensor.max()
    tensor.record_stream(side)
    del tensor
    with torch.cuda.use_mem_pool(pool):
        filled(torch, 64, 2)
    torch.cuda.synchronize()
    assert seen.item() == 1


@on_both()
def test_a_fraction_counts_another_allocator_whose_pool_may_lend(torch):
    own = MappedAllocator(torch)
    cap(torch, 256)
    pool = torch.cuda.MemPool(own.allocator, use_on_oom=True)
    empty(torch, 200)
    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(pool):
        tensor = empty(torch, 200)
    with pytest.raises(torch.OutOfMemoryError):
        empty(torch, 100)
    del tensor
    assert empty(torch, 100).data_ptr() in own.segments


@on_ebbpool(EBBPOOL_LIMIT="256MiB")
def test_the_limit_counts_another_allocator_for_every_library(torch):
    pool = torch.cuda.MemPool(MappedAllocator(torch).allocator)
    empty(torch, 200)
    with torch.cuda.use_mem_pool(pool):
        _kept = empty(torch, 200)
        with pytest.raises(torch.OutOfMemoryError, match="limit 256"):
            empty(torch, 100)
    assert ebbpool.stats().external_bytes == 200 * MIB and ebbpool.stats().held_bytes <= 56 * MIB
    with pytest.raises(ebbpool.OutOfMemoryError):
        ebbpool.empty(100 * MIB, "uint8")


@on_both()
def test_symmetric_memory_allocates(torch):
    from torch.distributed import _symmetric_memory

    tensors = [_symmetric_memory.empty(1000, device="cuda").fill_(value) for value in (1, 2)]
    assert [tensor.sum().item() for tensor in tensors] == [1000, 2000]


@on_both()
def test_a_mempool_works_on_an_external_stream(torch):
    filled(torch, 1)
    pool, handle = torch.cuda.MemPool(), ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)), torch.cuda.use_mem_pool(pool):
        address = filled(torch, 30, 1).data_ptr()
        tensor = filled(torch, 30, 2)
        assert (tensor.data_ptr(), tensor.min().item()) == (address, 2)


@on_ebbpool()
def test_a_mempool_finds_the_memory_that_is_free(torch):
    cap(torch, 768)
    empty(torch, 512)
    pool, side = torch.cuda.MemPool(), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        for mib in (448, 576, *[64] * 24):
            empty(torch, mib).record_stream(side)


@on_ebbpool()
def test_a_capture_that_fails_gives_its_memory_back(torch):
    source, graph = filled(torch, 16, 1), torch.cuda.CUDAGraph()
    (source.repeat(2) + 1)[0].item()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError):
            source.repeat(64)[0].item()
        with pytest.raises(RuntimeError):
            graph.capture_end()
    del graph
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 128 * MIB
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = source + 1
    graph.replay()
    assert result.min().item() == 2


@on_both()
def test_with_caching_off_a_free_reaches_the_driver(torch):
    def size_of(address):
        start, size = ctypes.c_uint64(), ctypes.c_size_t()
        arguments = ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(address)
        ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2(*arguments)
        return size.value

    cached = empty(torch, 1)
    torch.cuda.memory.caching_allocator_enable(False)
    tensor = empty(torch, 6)
    address = tensor.data_ptr()
    assert size_of(address) == 6 * MIB
    del tensor, cached
    assert size_of(address) == 0
    torch.cuda.memory.caching_allocator_enable(True)
    assert size_of(empty(torch, 6).data_ptr()) > 0
