"""CuPy's `MemoryHook`s, with a stand-in for CuPy."""

import sys
import textwrap

import pytest

START = """
import cupy, ebbpool

class Hook(cupy.MemoryHook):
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda **arguments: self.calls.append((name, arguments))

    def names(self):
        return [name.removesuffix("process") for name, _ in self.calls]
"""


@pytest.fixture
def run(start, monkeypatch):
    def run(program):
        monkeypatch.setenv("EBBPOOL_LIMIT", "64MiB")
        done = start(START + textwrap.dedent(program), sys.executable, "main.py")
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def test_hooks_hear_of_each_allocation_growth_and_free_while_entered(run):
    assert not run("""
        ebbpool.install()
        with Hook() as hook:
            first, second, nothing = cupy.empty(1000), cupy.empty(1), cupy.empty(0)
            pointer = first.ptr
            del first, nothing
        cupy.empty(1)
        assert hook.names() == [
            *("malloc_pre", "alloc_pre", "alloc_post", "malloc_post"),
            *("malloc_pre", "malloc_post", "free_pre", "free_post"),
        ]
        block = {"device_id": 0, "mem_size": 1024, "mem_ptr": pointer, "pmem_id": pointer}
        assert hook.calls[1][1] == {"device_id": 0, "mem_size": ebbpool.stats().held_bytes}
        assert hook.calls[3][1] == {**block, "size": 1000} and hook.calls[-1][1] == block
    """)


def test_a_hook_hears_of_a_failure_and_of_the_free_of_an_earlier_array(run):
    assert not run("""
        with Hook() as early:
            ebbpool.install()
            arrays = [cupy.empty(1)]
        assert "malloc_post" in early.names()
        with Hook() as hook:
            try:
                # The array is dropped while the error is on its way up.
                [arrays.pop(), cupy.empty(1 << 30)]
            except cupy.OutOfMemoryError:
                pass
        assert hook.names() == ["malloc_pre", "malloc_post", "free_pre", "free_post"]
        assert hook.calls[1][1]["mem_ptr"] == 0
    """)


def test_a_hook_that_raises_loses_no_memory(run):
    run("""
        ebbpool.install()
        with Hook() as hook:
            hook.free_preprocess = hook.malloc_postprocess = lambda **_: 1 / 0
            try:
                cupy.empty(1)
            except ZeroDivisionError:
                pass
        assert (ebbpool.stats().allocations, ebbpool.stats().live_bytes) == (1, 0)
    """)
