import json
import pickle
from types import SimpleNamespace

import pytest

import ebbpool

MIB = 1 << 20


def test_settings_come_from_arguments_and_then_variables(monkeypatch):
    monkeypatch.setenv("EBBPOOL_BACKEND", "host")
    monkeypatch.setenv("EBBPOOL_LIMIT", "1GiB")
    assert (ebbpool.Pool().backend, ebbpool.Pool().limit_bytes) == ("host", 1 << 30)
    assert ebbpool.Pool(limit=4 * MIB, track=True).limit_bytes == 4 * MIB
    assert 0 < ebbpool.Pool("40%").limit_bytes < ebbpool.Pool("80%").limit_bytes
    with pytest.raises(ValueError, match=r"^limit"):
        ebbpool.Pool(limit=-1)
    monkeypatch.setenv("EBBPOOL_LIMIT", "much")
    with pytest.raises(ValueError, match="EBBPOOL_LIMIT"):
        ebbpool.Pool()


def test_a_missing_device_is_an_error_of_ours():
    with pytest.raises((ebbpool.Error, ValueError), match=r"(?i)cuda|gpu|device"):
        ebbpool.Pool(backend="cuda", device=1000)


def test_out_of_memory_has_the_figures_and_leaves_the_pool_usable(pool):
    live = pool.workspace("40MiB")
    with pytest.raises(MemoryError) as caught:
        pool.empty(2**40, "uint8")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, ebbpool.OutOfMemoryError)
    assert (error.requested_bytes, error.live_bytes) == (2**40, live.nbytes)
    assert (error.limit_bytes, pool.stats().failed_allocations) == (64 * MIB, 1)
    assert pool.empty(1).free()


def test_trim_keeps_what_it_is_told_to(pool):
    pool.workspace("64MiB").free()
    assert pool.trim(keep="100%").released_bytes == 0
    assert pool.trim(keep="32MiB", wait=False).held_bytes <= 32 * MIB
    assert (pool.trim().held_bytes, pool.stats().peak_held_bytes) == (0, 64 * MIB)
    for size in (-1, "much"):
        with pytest.raises(ValueError, match=str(size)):
            pool.trim(size)


@pytest.mark.parametrize("exported", [False, True])
def test_compact_copies_exported_memory_only_by_force(exported):
    pool = ebbpool.Pool(backend="host", release="never")
    pool.workspace("512MiB").free()
    array = pool.workspace("4MiB")
    array.fill(7)
    address = array.ptr if exported else array.ptr_on()
    assert (pool.compact().held_bytes > 4 * MIB) == exported
    assert pool.compact(force=True).held_bytes == 4 * MIB
    assert array.ptr_on() == address
    assert (array.to_numpy() == 7).all()


def test_a_stream_has_many_forms(pool):
    ours = ebbpool.Stream(pool)
    described = SimpleNamespace(__cuda_stream__=ours.__cuda_stream__)
    named = [SimpleNamespace(**{name: ours.ptr}) for name in ("ptr", "cuda_stream")]
    # A stream gets back the block that it has just freed, and another stream does not.
    address = pool.empty(1, stream=ours).ptr_on(ours)
    for stream in (ours.ptr, described, *named):
        assert pool.empty(1, stream=stream).ptr_on(stream) == address
    assert pool.empty(1).ptr_on() != address
    array = pool.from_numpy([1, 2], stream=ours)
    ours.synchronize()
    del ours, described
    assert array.to_numpy().tolist() == [1, 2]


def test_what_is_not_a_stream_is_refused(pool):
    for stream in ("default", True, pool.empty(1)):
        with pytest.raises(TypeError, match="stream"):
            pool.empty(1, stream=stream)
    with pytest.raises(ValueError, match="stream"):
        pool.empty(1, stream=-5)


def test_the_modules_functions_use_the_default_pool_and_numpy_is_imported_late(python):
    python("""
        import sys, weakref, ebbpool
        with ebbpool.scope():
            arrays = ebbpool.empty(1), ebbpool.zeros((2, 2), "uint8"), ebbpool.workspace(4)
            assert ebbpool.stats().live_bytes == 16
        assert ebbpool.trim().held_bytes == ebbpool.compact().held_bytes == 0
        ebbpool.Stream().synchronize()
        assert "numpy" not in sys.modules

        first, pool = weakref.ref(ebbpool.default_pool()), ebbpool.Pool()
        assert first() is ebbpool.default_pool(0)
        ebbpool.set_default_pool(pool)
        assert ebbpool.default_pool() is pool and first() is None
        wrapped = ebbpool.from_dlpack(ebbpool.from_numpy([1, 2]))
        assert pool.stats().live_bytes == 16
    """)


def test_a_log_is_complete_at_exit_and_replays_to_the_same_peak(python, tmp_path):
    log = tmp_path / "run.csv"
    program = """
        import pathlib, sys, ebbpool
        pool = ebbpool.Pool(log=pathlib.Path(sys.argv[1]))
        ebbpool.set_default_pool(pool)
        kept = ebbpool.workspace(1000)
        pool.flush_log()
        assert pathlib.Path(sys.argv[1]).read_text().count("allocate") == 1
        for size in (5000, 70000, 300):
            pool.workspace(size)
    """
    python(program, log)
    replay = "import sys, ebbpool.__main__ as command; sys.exit(command.main())"
    report = json.loads(python(replay, "replay", log, "--backend", "host", "--json"))
    assert (log.read_text().count("allocate"), report["peak_live_bytes"]) == (4, 71000)


def test_other_threads_run_while_an_allocation_or_a_free_blocks(python):
    python("""
        import os, threading, ebbpool
        reader, writer = os.pipe()
        pool = ebbpool.Pool(log=f"/proc/self/fd/{writer}")

        def drain():
            while os.read(reader, 512):
                pass

        # The pipe fills up, and then only that thread lets a call return.
        threading.Thread(target=drain, daemon=True).start()
        arrays = [pool.empty(1) for _ in range(20_000)]
        assert all(array.free() for array in arrays[:10_000])
        del arrays
        # At exit there would be nobody to drain the last rows.
        pool.flush_log()
    """)
