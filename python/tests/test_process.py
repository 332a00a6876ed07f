"""The end of the process, forks, other copies of the C library, and the command."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "work",
    [
        "pool.empty(100).free()",
        "pool.from_numpy(np.ones(100_000))[::2].to_numpy()",
        "pool.scope()(lambda: [pool.empty(1), pool.empty(1)][0])()",
        "pool.from_dlpack(np.ones(3)), np.from_dlpack(pool.empty(3)), ebbpool.Stream(pool)",
        "Garbage(pool)",
    ],
)
def test_exit_with_live_arrays_and_daemon_threads_is_silent(python, work):
    program = f"""
        import gc, threading, time, numpy as np, ebbpool
        gc.set_threshold(2**30)

        class Garbage:
            def __init__(self, pool):
                self.cycle, self.array = self, pool.workspace("8MiB")

            def __del__(self, sleep=time.sleep):
                sleep(0.001)

        def work(pool):
            while True:
                try:
                    {work}
                except ebbpool.OutOfMemoryError:
                    pass
                started.release()

        started, dropped = threading.Semaphore(0), ebbpool.Pool()
        array, wrapped = dropped.zeros(10), dropped.from_dlpack(np.ones(3))
        exports = np.from_dlpack(array), array.__dlpack__(), array[1:].ptr, ebbpool.Stream(dropped)
        del dropped
        assert not array.to_numpy().any()
        late = Garbage(ebbpool.default_pool())
        for _ in range(3):
            threading.Thread(target=work, args=[ebbpool.Pool("32MiB")], daemon=True).start()
        for _ in range(30):
            started.acquire()
    """
    for _ in range(3):
        assert python(program) == ""


def test_a_deleter_may_run_after_the_interpreter_has_ended(python):
    python("""
        import ctypes, numpy as np, ebbpool
        api, pool = ctypes.pythonapi, ebbpool.Pool()
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p
        for array in pool.empty(1), pool.from_dlpack(np.ones(1)):
            capsule = ctypes.py_object(array.__dlpack__(max_version=(1, 0)))
            tensor = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
            api.PyCapsule_SetName(capsule, None)
            deleter = ctypes.c_void_p.from_address(tensor + 16)
            ctypes.CDLL(None)["__cxa_atexit"](deleter, ctypes.c_void_p(tensor), None)
    """)


def test_a_forked_child_harms_neither_itself_nor_its_parent(python):
    python("""
        import os, sys, warnings, numpy as np, ebbpool
        warnings.simplefilter("ignore", DeprecationWarning)
        pool = ebbpool.default_pool()
        array, dropped, stream = pool.from_numpy(np.arange(1000)), pool.zeros(9), ebbpool.Stream()
        view, exported = array[1:], np.from_dlpack(array)
        if (child := os.fork()) == 0:
            for use in view.to_numpy, pool.trim, lambda: pool.empty(1):
                try:
                    use()
                    sys.exit("an inherited pool was used")
                except ebbpool.Error as error:
                    assert "fork" in str(error)
            assert exported.tolist() == list(range(1000))
            exported[:] = -1
            assert exported.sum() == -1000 and not array.free()
            del view, exported, dropped, stream, pool
            assert not ebbpool.zeros(1000).to_numpy().any()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert array.to_numpy().tolist() == list(range(1000))
    """)


@pytest.mark.parametrize("library", ["loaded first", "loaded second", "the package's own"])
def test_c_callers_share_the_default_pool_and_its_collector(python, library):
    path = os.environ.get("EBBPOOL_TEST_LIBRARY")
    if not path and library.startswith("loaded"):
        pytest.skip("EBBPOOL_TEST_LIBRARY does not name a libebbpool.so")
    program = """
        import gc, sys
        from ctypes import CDLL, byref, c_size_t, c_void_p
        gc.disable()
        library, path = sys.argv[1:]
        if library == "loaded first":
            CDLL(path)
        import ebbpool
        c = CDLL(path if library.startswith("loaded") else ebbpool.library_path())
        pool, pointer = c_void_p(), c_void_p()
        assert c.ebbpool_default_pool(-1, byref(pool)) == 0
        garbage = [ebbpool.workspace("40MiB")]
        garbage.append(garbage)
        del garbage
        assert c.ebbpool_allocate(pool, c_size_t(50 << 20), None, byref(pointer)) == 0
        assert ebbpool.stats().live_bytes == 50 << 20 and ebbpool.stats().collections > 0
        try:
            ebbpool.workspace("40MiB")
        except ebbpool.OutOfMemoryError as error:
            print(error.live_bytes >> 20)
        assert c.ebbpool_free(pool, pointer) == 0
        assert ebbpool.workspace("40MiB").free()

        assert c.ebbpool_pool_create(None, byref(pool)) == 0 == c.ebbpool_set_default_pool(pool)
        assert ebbpool.stats().allocations == 0
    """
    assert python(program, library, path, EBBPOOL_LIMIT="64MiB") == "50\n"


LOG = "Thread,Time,Action,Pointer,Size,Stream\n1,00:00:00.000000,allocate,0x100,4096,0\n"
MODULE = [sys.executable, "-m", "ebbpool"]


@pytest.mark.parametrize("command", [MODULE, [Path(sysconfig.get_path("scripts"), "ebbpool")]])
def test_the_command_runs_and_passes_on_its_status(command, tmp_path):
    if not Path(command[0]).exists():
        pytest.skip("the package was not installed beside this interpreter")
    log = tmp_path / "log.csv"
    log.write_text(LOG)
    output = subprocess.check_output([*command, "replay", log, "--backend", "host", "--json"])
    assert json.loads(output)["peak_live_bytes"] == 4096
    assert subprocess.run([*command, "nonsense"], capture_output=True).returncode == 2


def test_ctrl_c_ends_the_command(tmp_path):
    log = tmp_path / "log.csv"
    os.mkfifo(log)
    # The pipe opens once the command is reading it.
    with (
        subprocess.Popen(
            [*MODULE, "replay", log, "--backend", "host"],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as command,
        log.open("w"),
    ):
        command.send_signal(signal.SIGINT)
        assert command.communicate(timeout=60)[1] == b""
    assert command.returncode == -signal.SIGINT
