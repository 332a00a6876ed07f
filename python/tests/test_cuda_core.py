"""The real cuda.core on the pool, over a stand-in for the driver."""

import importlib.util
import os
import re
import textwrap
from pathlib import Path

import pytest

import standin_driver

IS_INSTALLED = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.core")
pytestmark = pytest.mark.skipif(
    not IS_INSTALLED and os.environ.get("EBBPOOL_TEST_GPU") != "required",
    reason="cuda-core is not installed",
)

START = """
import contextlib, ctypes, gc, io, sys
from concurrent.futures import ThreadPoolExecutor
import ebbpool
{install}
from cuda import core
assert ebbpool._native.default_devices() == []

MIB = 1 << 20
device = core.Device(0)
device.set_current()
stream, other = device.create_stream(), device.create_stream()

def live():
    return ebbpool.stats().live_bytes

def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return error
    sys.exit("no error")
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    # cuda.core refuses a driver that lacks any function which it may call.
    names = dir(importlib.import_module("cuda.bindings.driver"))
    calls = filter(re.compile("cu[A-Z]").match, names)
    contexts = Path(__file__).with_name("standins") / "contexts.c"
    return standin_driver.build(tmp_path_factory.mktemp("driver"), contexts, more_calls=calls)


@pytest.fixture
def program(python, driver):
    def run(text, install="ebbpool.install()", **variables):
        variables |= {"EBBPOOL_BACKEND": "cuda", "LD_LIBRARY_PATH": str(driver)}
        text = START.format(install=install) + textwrap.dedent(text)
        return python(text, EBBPOOL_LIMIT="64MiB", **variables)

    return run


def test_a_buffer_is_on_the_pool_until_it_is_closed_or_dropped(program):
    program("""
        first, second = (device.allocate(1000, stream=stream) for _ in range(2))
        assert isinstance(first.memory_resource, core.MemoryResource)
        assert (first.size, int(first.handle) % 512, live()) == (1000, 0, 2048)
        assert first.is_device_accessible and not first.is_host_accessible
        assert first.__dlpack_device__() == (2, 0)
        ctypes.memset(int(first.handle), 7, 1000)
        copy = first.copy_to(stream=stream)
        assert (ctypes.string_at(int(copy.handle), 1000), live()) == (b"\\7" * 1000, 3072)
        first.close()
        first.close()
        del second, copy
        device.allocate(0, stream=stream).close()
        assert live() == 0
    """)


@pytest.mark.parametrize(
    "held",
    [
        "allocate(MIB)",
        "allocate(0)",
        "allocate(1).copy_to(stream=other)",
        "allocate(1).__dlpack__()",
    ],
)
def test_a_buffer_that_dies_under_an_exception_is_freed_and_spares_it(program, held):
    program(f"""
        def allocate(size):
            return device.allocate(size, stream=stream)

        assert "OUT_OF_MEMORY" in str(error_of(lambda: [{held}, allocate(65 * MIB)]))
        assert isinstance(error_of(lambda: [{held}, 1 / 0]), ZeroDivisionError)
        assert live() == 0
    """)


def test_a_finalizer_in_a_cycle_finds_its_buffer_open(program):
    program("""
        class Holder:
            def __del__(self):
                seen.append((self.buffer.size, live()))

        seen, buffer, holder = [], device.allocate(MIB, stream=stream), Holder()
        holder.buffer, holder.cycle = buffer, holder
        del buffer, holder
        gc.collect()
        assert (seen, live()) == ([(MIB, MIB)], 0)
    """)


def test_a_buffer_is_a_kernels_argument(program):
    program("""
        from cuda.core._kernel_arg_handler import ParamHolder
        buffer = device.allocate(1, stream=stream)
        arguments = ParamHolder([buffer])
        first = ctypes.c_void_p.from_address(arguments.ptr).value
        assert ctypes.c_void_p.from_address(first).value == int(buffer.handle)
    """)


def test_buffers_that_outlive_our_modules_go_in_silence(program):
    program("""
        import os
        sys.modules_kept_for_last = list(sys.modules.values())
        for holder in (os, core, sys, sys.modules["__main__"]):
            holder.kept = [device.allocate(1, stream=on) for on in (stream, device.default_stream)]
    """)


def test_memory_that_is_freed_on_another_stream_waits_for_that(program):
    program("""
        ctypes.CDLL("libcuda.so.1").standin_stall()
        first = device.allocate(MIB, stream=stream)
        address = int(first.handle)
        first.close(stream)
        second = device.allocate(MIB, stream=stream)
        assert int(second.handle) == address
        second.close(other)
        assert live() == 0 and int(device.allocate(MIB, stream=stream).handle) != address
    """)


def test_threads_share_a_devices_resource_and_devices_do_not(program):
    text = """
        def allocate(number):
            (own := core.Device(number)).set_current()
            return own.allocate(MIB, stream=own.default_stream)

        with ThreadPoolExecutor(1) as thread:
            here, there = thread.map(allocate, (0, 1))
        assert here.memory_resource is device.memory_resource and there.device_id == 1
        assert [ebbpool.default_pool(number).stats().live_bytes for number in (0, 1)] == [MIB, MIB]
        here.close()
        assert live() == 0
    """
    program(text, STANDIN_DEVICES="2")


def test_a_lack_of_memory_collects_garbage_and_then_raises_cuda_cores_error(program):
    program("""
        from cuda.core._utils.cuda_utils import CUDAError
        gc.disable()
        for _ in range(5):
            cycle = [device.allocate(30 * MIB, stream=stream)]
            cycle.append(cycle)
        error = error_of(device.allocate, 40 * MIB, stream=stream)
        assert isinstance(error, getattr(core, "CUDAOutOfMemoryError", CUDAError))
        assert error.__cause__.live_bytes == live() == 30 * MIB
    """)


def test_misuse_names_its_cause_and_leaks_nothing(program):
    program("""
        resource = device.memory_resource
        assert "-1 is not a number of bytes" in str(error_of(resource.allocate, -1, stream=stream))
        assert isinstance(error_of(resource.allocate, 1, stream="stream"), TypeError)
        assert "0x200 is not a live" in str(error_of(resource.deallocate, 512, 1, stream=stream))
        assert "DeviceMemoryResource(device)" in str(error_of(getattr, resource, "attributes"))
        assert isinstance(error_of(setattr, resource, "peer_accessible_by", [1]), AttributeError)
        assert live() == 0
    """)


def test_a_resource_that_the_program_chooses_is_used_and_told_of(program):
    program("""
        ours, chosen = device.memory_resource, core.LegacyPinnedMemoryResource()
        with contextlib.redirect_stderr(io.StringIO()) as said:
            device.memory_resource = ours
            assert not said.getvalue()
            device.memory_resource = chosen
        assert device.memory_resource is chosen and "another allocator" in said.getvalue()
    """)


def test_it_is_too_late_only_once_a_device_has_a_resource(program):
    program("ebbpool.install(); kept = device.allocate(1, stream=stream); assert live()", "")
    text = "device.memory_resource = core.LegacyPinnedMemoryResource()\n"
    assert "too late" in program(text + "print(error_of(ebbpool.install))", install="")
