"""A collection for native code that is still running when a graph capture begins."""

import textwrap

import pytest

# The allocation returns while the first of three finalizers is blocked.
START = """
import ctypes, gc, sys, threading
import ebbpool

gc.set_threshold(2**30)
library = getattr(ctypes, sys.argv[1])(str(ebbpool.library_path()))
pool, pointer = ctypes.c_void_p(), ctypes.c_void_p()
assert library.ebbpool_default_pool(0, ctypes.byref(pool)) == 0
library.ebbpool_python_adopt(pool)
begin, end = {
    "pool": (lambda: library.ebbpool_announce_capture(pool),
             lambda: library.ebbpool_end_announcement(pool)),
    "stream": (lambda: library.ebbpool_capture_begins(0, None),
               lambda: library.ebbpool_capture_ended(None)),
}[sys.argv[2]]
events, blocked, go_on, over = [], threading.Event(), threading.Event(), threading.Event()

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        if not blocked.is_set():
            blocked.set()
            go_on.wait()
        events.append("finalized")

gc.collect()
gc.callbacks.append(lambda phase, info: phase == "stop" and over.set())
for _ in range(3):
    Garbage()
assert library.ebbpool_allocate(pool, ctypes.c_size_t(60 << 20), None, ctypes.byref(pointer)) == 0
blocked.wait()
"""


@pytest.fixture
def overdue(python):
    def run(text, library="CDLL", announced_by="pool"):
        python(START + textwrap.dedent(text), library, announced_by, EBBPOOL_LIMIT="64MiB")

    return run


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without the GIL", "with the GIL"])
@pytest.mark.parametrize("announced_by", ["pool", "stream"])
def test_a_capture_waits_for_the_finalizer_under_way_and_none_runs_in_it(
    overdue, library, announced_by
):
    program = """
        # Python tells audit hooks when the helper is asked to stop.
        sys.addaudithook(lambda event, _: event == "sys.setprofile" and asked.set())
        asked = threading.Event()
        threading.Thread(target=lambda: (asked.wait(), go_on.set())).start()
        assert begin() == 0
        events.append("begun")
        assert not over.wait(0.1)
        events.append("ending")
        assert end() == 0
        over.wait()
        assert events == ["finalized", "begun", "ending", "finalized", "finalized"], events
    """
    overdue(program, library, announced_by)


def test_a_finalizer_that_waits_for_the_capturing_thread_is_no_deadlock_and_is_the_last(overdue):
    overdue("""
        assert begin() == 0 == begin()
        go_on.set()
        while not events:
            over.wait(0.001)
        assert end() == 0
        assert not over.wait(0.1) and len(events) == 1
        assert end() == 0
        over.wait()
        assert len(events) == 3
    """)


def test_a_callback_may_capture(overdue):
    overdue("""
        go_on.set()
        over.wait()
        ebbpool.default_pool().on_out_of_memory(lambda _: events.append((begin(), end())))
        size = ctypes.c_size_t(60 << 20)
        assert library.ebbpool_allocate(pool, size, None, ctypes.byref(pointer)) == 1
        assert events[3:] == [(0, 0)], events
    """)


def test_no_collection_starts_during_a_capture_on_another_device(overdue):
    program = """
        go_on.set()
        over.wait()
        begin()
        over.clear()
        timer = threading.Timer(0.1, lambda: (events.append(over.is_set()), end()))
        timer.start()
        size = ctypes.c_size_t(60 << 20)
        assert library.ebbpool_allocate(pool, size, None, ctypes.byref(pointer)) == 1
        assert over.is_set() and events[3:] == [False], events
    """
    overdue(program, announced_by="stream")
