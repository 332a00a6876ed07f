"""RMM's resource, on the host backend. It needs RMM's wheels and CUDA's headers, but no GPU."""

import importlib.util
import os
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
        assert ebbpool._native.devices_in_use() == []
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
        from rmm import mr
        ours = mr.get_per_device_resource(0)
        with warnings.catch_warnings(record=True) as caught:
            mr.set_per_device_resource(0, mr.StatisticsResourceAdaptor(ours))
            assert not caught
            mr.set_per_device_resource(0, mr.CudaMemoryResource())
        assert "takes RMM off ebbpool" in str(caught[0].message)
    """)


def test_a_resource_that_was_chosen_before_is_left(program):
    assert "too late" in program("""
        from rmm import mr
        mr.set_per_device_resource(0, mr.StatisticsResourceAdaptor(mr.CudaMemoryResource()))
        try:
            ebbpool.install()
        except ebbpool.Error as error:
            print(error)
    """)
