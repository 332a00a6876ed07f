import contextlib
import gc
import sys
import threading
import weakref

import pytest

import ebbpool

MIB = 1 << 20


@pytest.fixture(autouse=True)
def only_the_pool_collects():
    gc.collect()
    thresholds = gc.get_threshold()
    gc.set_threshold(2**30)
    yield
    gc.set_threshold(*thresholds)
    gc.enable()


@pytest.fixture
def generations():
    """That of each collection, as it starts."""
    seen = []
    gc.callbacks.append(lambda phase, info: phase == "start" and seen.append(info["generation"]))
    yield seen
    gc.callbacks.pop()


def in_a_cycle(item):
    cycle = [item]
    cycle.append(cycle)
    return cycle


@pytest.mark.parametrize("mode", ["pressure", "out of memory", "free", "scope"])
def test_dead_temporaries_of_twenty_times_the_limit_fit(mode):
    pool = ebbpool.Pool("64MiB", backend="host", pressure="100%" if "out" in mode else None)
    for _ in range(20 * 16):
        with pool.scope() if mode == "scope" else contextlib.nullcontext():
            array = in_a_cycle(pool.empty(4 * MIB, "uint8"))[0]
            if mode == "free":
                assert array.free()
    stats = pool.stats()
    assert (stats.early_collections > 0) == (mode == "pressure")
    if mode in ("free", "scope"):
        assert (stats.collections, stats.peak_live_bytes) == (0, 4 * MIB)


@pytest.mark.parametrize("turn_off", [gc.disable, lambda: gc.set_threshold(0)])
def test_with_collection_off_only_a_request_that_would_fail_collects(pool, generations, turn_off):
    turn_off()
    for _ in range(6):
        in_a_cycle(pool.empty(10 * MIB, "uint8"))
    assert (generations, pool.stats().live_bytes) == ([], 60 * MIB)
    array = pool.empty(10 * MIB, "uint8")
    assert (generations, pool.stats().live_bytes) == ([1], array.nbytes)


@pytest.mark.parametrize(("young", "expected"), [(0, [0, 1, 2]), (100_000, [1, 2])])
def test_collections_grow_stronger_and_an_early_one_is_only_ever_cheap(
    pool, generations, young, expected
):
    old = in_a_cycle(pool.empty(40 * MIB, "uint8"))
    gc.collect()
    del old
    _heap = [[] for _ in range(young)]
    generations.clear()
    pool.empty(40 * MIB, "uint8")
    assert generations == expected


def test_callbacks_run_in_order_until_the_request_fits(pool, monkeypatch):
    cache, seen = [pool.empty(40 * MIB, "uint8")], []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    removed = pool.on_out_of_memory(lambda _: seen.append("removed"))
    pool.on_out_of_memory(lambda error: seen.append(error.requested_bytes))
    pool.on_out_of_memory(lambda _: pool.empty(60 * MIB, "uint8"))
    pool.on_out_of_memory(lambda _: cache.clear())
    pool.on_out_of_memory(lambda _: seen.append("needless"))
    removed.remove()
    removed.remove()
    pool.empty(30 * MIB, "uint8")
    assert seen == [30 * MIB, ebbpool.OutOfMemoryError]


def test_a_callback_does_not_keep_its_pool_alive():
    pool = ebbpool.Pool(backend="host")
    pool.on_out_of_memory(pool.trim)
    weak = weakref.ref(pool)
    del pool
    gc.collect()
    assert weak() is None


def test_a_collection_under_way_on_another_thread_is_waited_for(pool, monkeypatch):
    inside, go_on = threading.Event(), threading.Event()

    class Slow:
        def __del__(self):
            inside.set()
            go_on.wait()

    in_a_cycle((Slow(), pool.empty(40 * MIB, "uint8")))
    thread = threading.Thread(target=gc.collect)
    thread.start()
    inside.wait()
    monkeypatch.setattr("time.sleep", lambda _: (go_on.set(), thread.join()))
    try:
        assert pool.empty(40 * MIB, "uint8").alive
    finally:
        go_on.set()


@pytest.mark.parametrize("threads", [1, 4])
def test_a_finalizer_may_free_and_allocate_inside_an_allocation(python, threads):
    program = """
        import gc, sys, ebbpool
        from concurrent.futures import ThreadPoolExecutor
        gc.set_threshold(2**30)
        pool, finalized = ebbpool.Pool("64MiB"), []

        class Garbage:
            def __init__(self):
                self.arrays = pool.workspace("1MiB"), pool.workspace("1MiB")
                self.cycle = self

            def __del__(self):
                self.arrays[0].free()
                try:
                    finalized.append(pool.empty(16).free())
                except ebbpool.OutOfMemoryError:
                    pass

        def work(_):
            for _ in range(500):
                Garbage()

        count = int(sys.argv[1])
        list(ThreadPoolExecutor(count).map(work, range(count)))
        assert any(finalized)
        gc.collect()
        print(pool.stats().live_bytes)
    """
    assert python(program, threads) == "0\n"
