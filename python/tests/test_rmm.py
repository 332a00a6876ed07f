"""RMM's resource, on the host backend. It needs RMM's wheels and CUDA's headers, but no GPU."""

import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("rmm") and os.environ.get("EBBPOOL_TEST_GPU") != "required",
    reason="RMM is not installed",
)


@pytest.fixture
def program(python):
    start = "import gc, sys, warnings, ebbpool\n"
    return lambda text: python(start + textwrap.dedent(text), EBBPOOL_LIMIT="64MiB")


def test_the_resource_serves_collects_and_fails_as_rmms_do(program):
    program("""
        ebbpool.install()
        import rmm
        assert ebbpool._native.default_devices() == []
        resource = rmm.mr.get_per_device_resource(0)

        class Garbage:
            def __init__(self):
                self.cycle, self.pointer = self, resource.allocate(40 << 20)

            def __del__(self):
                resource.deallocate(self.pointer, 40 << 20)

        gc.disable()
        Garbage()
        kept = Garbage()
        assert ebbpool.stats().live_bytes == 40 << 20
        try:
            resource.allocate(40 << 20)
        except MemoryError as error:
            assert "out_of_memory" in str(error), error
        else:
            sys.exit("it fitted")
    """)


def test_replacing_the_resource_warns_and_wrapping_it_does_not(program):
    program("""
        ebbpool.install()
        import io
        from contextlib import redirect_stderr
        from rmm import mr
        ours = mr.get_per_device_resource(0)
        with warnings.catch_warnings(record=True) as caught, redirect_stderr(io.StringIO()) as said:
            mr.set_per_device_resource(0, mr.StatisticsResourceAdaptor(ours))
            assert not caught and not said.getvalue()
            mr.set_per_device_resource(0, mr.CudaMemoryResource())
        assert "takes RMM off ebbpool" in str(caught[0].message)
        assert (caught[0].category, caught[0].filename) == (RuntimeWarning, "<string>")
        assert str(caught[0].message) in said.getvalue()
    """)


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--limit", "64MiB"], 3)])
def test_reinitializing_is_told_past_any_filter_and_fails_a_limited_run(tmp_path, options, status):
    (tmp_path / "main.py").write_text(
        textwrap.dedent("""
            import contextlib, rmm
            # RMM fails where there is no driver, but only once it has run its hooks.
            with contextlib.suppress(Exception):
                rmm.reinitialize()
        """)
    )
    done = subprocess.run(
        [sys.executable, "-m", "ebbpool", "run", *options, tmp_path / "main.py"],
        env={**os.environ, "EBBPOOL_BACKEND": "host", "PYTHONWARNINGS": "ignore"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == status
    assert done.stderr.count("rmm.reinitialize takes RMM off ebbpool") == 1
    assert ("--skip rmm" in done.stderr) == bool(status)


def test_a_resource_that_was_chosen_before_is_left(program):
    assert "too late" in program("""
        from rmm import mr
        mr.set_per_device_resource(0, mr.StatisticsResourceAdaptor(mr.CudaMemoryResource()))
        try:
            ebbpool.install()
        except ebbpool.Error as error:
            print(error)
    """)
