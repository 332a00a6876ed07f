"""Suspending, resuming and spilling, on a GPU too if there is one."""

import asyncio
import contextlib
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbpool
import standin_driver
from needs import need_cuda

MIB = 1 << 20


@pytest.fixture(params=["host", "cuda"])
def backend(request):
    if request.param == "cuda":
        need_cuda()
    return request.param


def counting(mib):
    return np.arange(mib * MIB // 4, dtype="uint32")


def test_suspended_arrays_work_and_come_back(backend):
    pool, values = ebbpool.Pool("32MiB", backend=backend), counting(10)
    a, b = pool.from_numpy(values), pool.zeros(values.shape, "uint32")
    assert (pool.suspend().copied_bytes, pool.suspend().copied_bytes) == (20 * MIB, 0)
    assert (pool.stats().held_bytes, pool.stats().suspended_bytes) == (0, 20 * MIB)
    b.copy_from(a)
    a.fill(7)
    assert np.array_equal(b.to_numpy(), values)

    rival = pool.empty(20 * MIB, "uint8")
    with pytest.raises(ebbpool.OutOfMemoryError) as caught:
        pool.resume()
    assert caught.value.requested_bytes == pool.stats().suspended_bytes == 20 * MIB
    rival.free()
    assert (pool.resume().restored_bytes, pool.resume().restored_bytes) == (20 * MIB, 0)
    assert (a.to_numpy() == 7).all()
    assert np.array_equal(b.to_numpy(), values)


def test_a_tag_covers_its_own_thread_and_discarded_memory_can_be_touched(backend):
    pool, values = ebbpool.Pool(backend=backend, keep_host_memory=True), counting(4)
    with pool.tag("cache"), ThreadPoolExecutor(1) as thread:
        cache, other = pool.from_numpy(values), thread.submit(pool.from_numpy, values).result()
        with pool.tag("weights"):
            weights = pool.from_numpy(values)
    with pytest.raises(ValueError, match='no tag "kv"'):
        pool.suspend(discard=["kv"])
    pool.prepare_suspend("weights")
    assert pool.stats().spare_host_bytes == 4 * MIB

    report = pool.suspend(tags=["weights"], discard=["cache"])
    assert report.copied_bytes == report.discarded_bytes == report.held_bytes == 4 * MIB
    cache.fill(9)
    assert pool.resume(tags=[]).restored_bytes == 0
    assert pool.resume(tags=["cache"]).zeroed_bytes == pool.stats().suspended_bytes == 4 * MIB
    assert pool.resume().held_bytes == 12 * MIB
    assert not cache.to_numpy().any()
    assert all(np.array_equal(kept.to_numpy(), values) for kept in (weights, other))
    assert pool.stats().spare_host_bytes == 4 * MIB


def test_shared_memory_stays_and_suspended_memory_is_not_shared(backend):
    pool = ebbpool.Pool(backend=backend)
    with pool.tag("cache"):
        exported, registered, private = (pool.from_numpy(counting(4)) for _ in range(3))
    pickled = pickle.dumps(exported)
    pool.mark_registered(registered.ptr, registered.nbytes)
    report = pool.suspend(discard=["cache"])
    assert report.shared_bytes == report.held_bytes == 8 * MIB
    with pytest.raises(ebbpool.Error, match="resume"):
        pickle.dumps(private)
    ebbpool.cancel_pickle(pickled)
    pool.unmark_registered(registered.ptr)
    assert pool.suspend().held_bytes == 0
    pool.resume()
    assert all(np.array_equal(kept.to_numpy(), counting(4)) for kept in (exported, registered))


def test_more_than_the_host_has_is_refused():
    pool = ebbpool.Pool(backend="host")
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    untouched = pool.empty(ram // (2 * MIB) * (2 * MIB), "uint8")
    with pytest.raises(ebbpool.OutOfMemoryError, match="out of host memory"):
        pool.suspend()
    assert pool.stats().held_bytes == untouched.nbytes


def test_a_spill_is_told_once_and_shown(backend, capfd):
    pool, values = ebbpool.Pool("16MiB", backend=backend, spill="32MiB"), counting(20)
    mixed, spilled = pool.from_numpy(values), pool.zeros(values.shape, "uint32")
    spilled.copy_from(mixed)
    mixed.fill(1)
    assert (mixed.to_numpy() == 1).all()
    mixed.copy_from(spilled)
    assert np.array_equal(mixed.to_numpy(), values)
    assert (pool.stats().held_bytes, pool.stats().spilled_bytes) == (16 * MIB, 24 * MIB)
    assert capfd.readouterr().err.count("spills to host memory") == 1
    with pytest.raises(ebbpool.OutOfMemoryError, match="may spill"):
        pool.empty(10 * MIB, "uint8")

    mixed.free()
    assert backend == "cuda" or pool.stats().spilled_bytes == 20 * MIB
    assert pool.resume().spilled_bytes == 4 * MIB
    assert np.array_equal(spilled.to_numpy(), values)
    assert "spilled up to 24" in pool.report().html


def test_the_cuda_backend_asks_the_driver_for_host_pages(tmp_path):
    program = """if True:
        import ctypes, ebbpool
        free, driver = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1")
        a = ebbpool.from_numpy([1, 2, 3])
        for call in (ebbpool.suspend, ebbpool.resume):
            call()
            driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_uint64()))
            print(1024 - (free.value >> 20), a.to_numpy().sum())
    """
    variables = {"EBBPOOL_BACKEND": "cuda", "LD_LIBRARY_PATH": str(standin_driver.build(tmp_path))}
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)
    assert output.split() == [b"0", b"6", b"2", b"6"]


def test_a_tag_is_refused_where_other_code_would_get_it(pool):
    @contextlib.contextmanager
    def cache():
        with pool.tag("cache"):
            yield

    async def awaits(tag, inside):
        with tag():
            array = pool.zeros(4, "uint8")
            with contextlib.suppress(KeyError):
                pass
        await asyncio.sleep(0)
        if inside:
            with tag(), contextlib.suppress(KeyError):
                await asyncio.sleep(0)
        return array

    def yields():
        with contextlib.ExitStack() as stack:
            stack.enter_context(pool.tag("cache"))
            yield

    for tag in (cache, lambda: pool.tag("cache"), lambda: ebbpool.tag("cache")):
        assert asyncio.run(awaits(tag, inside=False)).alive
        with pytest.raises(ValueError, match="awaits or yields"):
            asyncio.run(awaits(tag, inside=True))
    with pytest.raises(ValueError, match="awaits or yields"):
        next(yields())


def test_a_resume_collects_before_it_fails(pool, no_gc):
    kept = pool.empty(40 * MIB, "uint8")
    pool.suspend()
    cycle = [pool.empty(40 * MIB, "uint8")]
    cycle.append(cycle)
    del cycle
    assert pool.resume().held_bytes == 40 * MIB and kept.alive
