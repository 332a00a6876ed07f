"""The collector, for requests that native code makes."""

import textwrap

import pytest

START = """
import ctypes, gc, os, sys, threading
import ebbpool

gc.disable()
library = getattr(ctypes, sys.argv[1])(str(ebbpool.library_path()))
pool = ctypes.c_void_p()
assert library.ebbpool_default_pool(0, ctypes.byref(pool)) == 0
library.ebbpool_python_adopt(pool)
threads = []

class Garbage:
    def __init__(self, last_words=lambda: None):
        self.cycle, self.last_words, self.pointer = self, last_words, allocate()
        assert self.pointer

    def __del__(self):
        threads.append(threading.get_ident())
        self.last_words()
        library.ebbpool_free(pool, self.pointer)

def allocate():
    pointer = ctypes.c_void_p()
    library.ebbpool_allocate(pool, ctypes.c_size_t(40 << 20), None, ctypes.byref(pointer))
    return pointer
"""


@pytest.fixture(params=["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
def native(python, request):
    settings = {"EBBPOOL_LIMIT": "64MiB", "EBBPOOL_PRESSURE": "100%"}
    return lambda text: python(START + textwrap.dedent(text), request.param, **settings)


def test_native_code_collects_on_another_thread_and_our_api_on_its_own(native):
    native("""
        Garbage()
        Garbage()
        ebbpool.empty(40 << 20, "uint8")
        assert [each == threading.get_ident() for each in threads] == [False, True]
    """)


def test_a_pool_gets_one_collector_however_often_it_is_registered(native):
    native("""
        other = ebbpool.Pool()
        library.ebbpool_python_adopt(pool)
        ebbpool.default_pool()
        kept, runs = allocate(), []
        gc.callbacks.append(lambda step, info: step == "start" and runs.append(info["generation"]))
        assert not allocate()
        assert runs == [1, 2], runs
    """)


def test_a_finalizer_that_wants_the_callers_lock_is_no_deadlock(native):
    native("""
        lock = threading.Lock()
        Garbage(lock.acquire)
        with lock:
            assert not allocate()
        assert threads
    """)


def test_callbacks_run_on_a_helper_thread_too(native):
    native("""
        kept = allocate()

        def give_up(error):
            threads.append(threading.get_ident())
            library.ebbpool_free(pool, kept)

        ebbpool.default_pool().on_out_of_memory(give_up)
        assert allocate() and threads[0] != threading.get_ident()
    """)


def test_the_child_of_a_fork_collects_for_its_own_pool(native):
    native("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        Garbage()
        Garbage()
        if os.fork() == 0:
            library.ebbpool_default_pool(0, ctypes.byref(pool))
            library.ebbpool_python_adopt(pool)
            Garbage()
            os._exit(0 if allocate() else 1)
        assert os.wait()[1] == 0
    """)


def test_the_exit_is_clean_while_daemons_collect(native):
    native("""
        kept, failed = allocate(), threading.Semaphore(0)

        def fail():
            while not allocate():
                failed.release()

        for _ in range(3):
            threading.Thread(target=fail, daemon=True).start()
        failed.acquire()
    """)
