"""What PyTorch's allocator promises about streams holds on the pool."""

import contextlib
import ctypes
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ebbpool
from torch_process import MIB, filled, network, on_ebbpool

STALL_CYCLES = 500_000_000
# Streams that share a connection to the device may wait for each other.
INDEPENDENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}


def warm_streams(torch, count):
    """Loading a kernel waits for the device, which would hide a race."""
    streams = [torch.cuda.Stream() for _ in range(count)]
    for stream in (*streams, torch.cuda.current_stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1)
            filled(torch, 300).max().item()
    torch.cuda.empty_cache()
    return streams


def read_slowly(torch, stream, tensor):
    """Its largest byte, as a stalled `stream` will read it. The allocator is not told."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL_CYCLES)
        return tensor.max()


@contextlib.contextmanager
def blocked(torch, stream):
    """Keeps `stream` waiting, as a send does for its receive. Nothing may wait for it."""
    gate = torch.zeros(1, dtype=torch.int32).pin_memory()
    words = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p(gate.data_ptr())
    assert ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(*words, 1, 0) == 0
    rescue = threading.Timer(20, gate.fill_, [1])
    rescue.start()
    try:
        yield
        assert gate.item() == 0, "something waited for the blocked stream"
    finally:
        rescue.cancel()
        gate.fill_(1)
        stream.synchronize()


def foreign_stream():
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    return driver, handle


def unrecorded_readers_are_safe(torch):
    """The owner allocates nothing until it has joined the reader, so PyTorch needs no record."""

    def on_another_thread(tensors):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(tensors.clear).result()

    def by_the_collector(tensors):
        cycle = [tensors.pop()]
        cycle.append(cycle)
        del cycle
        gc.collect(0)

    def beside_a_private_pool(tensors):
        with torch.cuda.use_mem_pool(private):
            tensors.clear()

    def another_stream():
        with torch.cuda.stream(taker):
            filled(torch, 300, 2)

    def another_library():
        ebbpool.zeros(300 * MIB, "uint8", stream=taker.cuda_stream)

    side, reader, taker = warm_streams(torch, 3)
    private, external = torch.cuda.MemPool(), torch.cuda.ExternalStream(foreign_stream()[1].value)
    frees = list.clear, on_another_thread, by_the_collector, beside_a_private_pool
    takes = another_stream, another_library, torch.cuda.empty_cache, ebbpool.trim
    owners = torch.cuda.default_stream(), side, external
    for turn, (free, take) in enumerate((free, take) for free in frees for take in takes):
        with torch.cuda.stream(owners[turn % 3]):
            tensors = [filled(torch, 300, 1)]
            seen = read_slowly(torch, reader, tensors[0])
            free(tensors)
            take()
        torch.cuda.synchronize()
        assert seen.item() == 1, (free, take, owners[turn % 3])


@on_ebbpool(**INDEPENDENT)
def test_a_stream_that_only_reads_is_safe(torch):
    unrecorded_readers_are_safe(torch)


@on_ebbpool(EBBPOOL_LIMIT="512MiB", **INDEPENDENT)
def test_a_stream_that_only_reads_is_safe_at_the_limit(torch):
    unrecorded_readers_are_safe(torch)


@on_ebbpool(EBBPOOL_RELEASE="immediate", **INDEPENDENT)
def test_a_stream_that_only_reads_is_safe_from_the_release_thread(torch):
    unrecorded_readers_are_safe(torch)


@on_ebbpool(late=True, EBBPOOL_LIMIT="512MiB", **INDEPENDENT)
def test_a_stream_that_only_reads_is_safe_after_a_late_import(torch):
    unrecorded_readers_are_safe(torch)


@on_ebbpool(**INDEPENDENT)
def test_empty_cache_waits_for_the_device_and_releases(torch):
    (reader,) = warm_streams(torch, 1)
    seen = read_slowly(torch, reader, filled(torch, 300, 1))
    torch.cuda.empty_cache()
    assert reader.query() and seen.item() == 1
    assert ebbpool.stats().held_bytes < 100 * MIB


@on_ebbpool(**INDEPENDENT)
def test_no_stream_waits_for_another_while_the_pool_can_grow(torch):
    (side,) = warm_streams(torch, 1)
    for owner, other in ((torch.cuda.current_stream(), side), (side, torch.cuda.current_stream())):
        with torch.cuda.stream(owner):
            filled(torch, 1024)
        with blocked(torch, owner), torch.cuda.stream(other):
            assert filled(torch, 1024, 7)[-1].item() == 7
        torch.cuda.empty_cache()


@on_ebbpool(**INDEPENDENT)
def test_a_blocked_stream_holds_back_only_the_tensors_that_it_uses(torch):
    def read_on(stream, value):
        tensor = filled(torch, 256, value)
        stream.wait_stream(torch.cuda.current_stream())
        tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            return tensor.max()

    slow, fast = warm_streams(torch, 2)
    torch.cuda.reset_peak_memory_stats()
    with blocked(torch, slow):
        late = read_on(slow, 1)
        for value in range(2, 18):
            seen = read_on(fast, value)
            fast.synchronize()
            assert seen.item() == value
    assert late.item() == 1 and torch.cuda.max_memory_reserved() < 900 * MIB


@on_ebbpool()
def test_a_warm_step_makes_no_driver_call_on_any_of_pytorchs_streams(torch):
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            model, x, calls = network(torch), torch.randn(16, 64, device="cuda"), []
            for _ in range(20):
                model(x).square().sum().backward()
                model.zero_grad()
                calls.append(ebbpool.stats().driver_calls)
            del model, x
        assert calls[-1] == calls[10], calls


@on_ebbpool()
def test_streams_share_memory_and_it_goes_back_when_idle(torch):
    for stream in warm_streams(torch, 6):
        with torch.cuda.stream(stream):
            filled(torch, 1024)
        stream.synchronize()
    assert ebbpool.stats().peak_held_bytes < 2300 * MIB
    deadline = time.monotonic() + 50
    while torch.cuda.memory_reserved() > 100 * MIB:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def a_foreign_capture_survives(torch):
    """The capture is on a stream that PyTorch has never seen, as Warp's and TensorRT's are."""

    def allocate_and_free():
        for turn, stream in enumerate(streams * 3):
            with torch.cuda.stream(stream):
                torch.empty((100 + 50 * turn) * MIB, dtype=torch.uint8, device="cuda")
            ebbpool.empty(200 * MIB, "uint8", stream=own)
        time.sleep(1)
        torch.cuda.empty_cache()

    streams, target, own = warm_streams(torch, 3), filled(torch, 1), ebbpool.Stream()
    torch.cuda.synchronize()
    (driver, handle), graph, runnable = foreign_stream(), ctypes.c_void_p(), ctypes.c_void_p()
    pointer, size = ctypes.c_void_p(target.data_ptr()), ctypes.c_size_t(MIB)
    assert driver.cuStreamBeginCapture_v2(handle, 0) == 0
    assert driver.cuMemsetD8Async(pointer, 9, size, handle) == 0
    with ThreadPoolExecutor(1) as thread:
        thread.submit(allocate_and_free).result()
    allocate_and_free()
    assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
    assert driver.cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, ctypes.c_uint64()) == 0
    assert driver.cuGraphLaunch(runnable, handle) == driver.cuStreamSynchronize(handle) == 0
    assert target.cpu().unique().tolist() == [9]


@on_ebbpool(EBBPOOL_RELEASE="immediate")
def test_another_librarys_capture_survives(torch):
    a_foreign_capture_survives(torch)


@on_ebbpool(late=True, EBBPOOL_RELEASE="immediate")
def test_another_librarys_capture_survives_after_a_late_import(torch):
    a_foreign_capture_survives(torch)


@on_ebbpool()
def test_a_capture_that_the_runtime_begins_is_seen(torch):
    filled(torch, 1)
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
    (_, handle), graph = foreign_stream(), ctypes.c_void_p()
    assert runtime.cudaStreamBeginCapture(handle, 0) == 0
    ebbpool.trim()
    with pytest.raises((ebbpool.Error, ValueError), match="capture"):
        ebbpool.compact()
    assert runtime.cudaStreamEndCapture(handle, ctypes.byref(graph)) == 0
    ebbpool.compact()


def read_late(torch, stream):
    """A tensor that two of do not fit, and its largest byte as a stalled `stream` will read it."""
    # Loading a kernel waits for the device.
    torch.cuda._sleep(1)
    tensor = filled(torch, 300, 1)
    tensor.max()
    seen = read_slowly(torch, stream, tensor)
    tensor.record_stream(stream)
    return tensor, seen


def assert_read_before_reuse(torch, seen):
    filled(torch, 300, 2)
    torch.cuda.synchronize()
    assert seen.item() == 1


@on_ebbpool(EBBPOOL_LIMIT="512MiB")
def test_reuse_waits_for_a_recorded_stream(torch):
    tensor, seen = read_late(torch, torch.cuda.Stream())
    del tensor
    assert_read_before_reuse(torch, seen)


@on_ebbpool(EBBPOOL_LIMIT="512MiB")
def test_reuse_and_trims_wait_for_the_stream_that_is_current_at_the_free(torch):
    """FSDP's gradients live like this."""
    side, third = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda._sleep(1)
    for trims in (False, True):
        with torch.cuda.stream(side):
            tensor = filled(torch, 300, 1)
            tensor.max()
        torch.cuda.synchronize()
        torch.cuda._sleep(STALL_CYCLES)
        seen = tensor.max()
        del tensor
        if trims:
            torch.cuda.empty_cache()
        with torch.cuda.stream(third):
            assert_read_before_reuse(torch, seen)


@on_ebbpool(EBBPOOL_LIMIT="512MiB")
def test_an_external_stream_may_be_destroyed_before_its_tensors(torch):
    filled(torch, 1)
    driver, handle = foreign_stream()
    stream = torch.cuda.ExternalStream(handle.value)
    tensor, seen = read_late(torch, stream)
    assert driver.cuStreamDestroy_v2(handle) == 0
    del tensor
    assert_read_before_reuse(torch, seen)
