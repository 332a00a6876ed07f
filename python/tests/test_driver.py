"""Standing in front of the driver, over stand-ins for the driver and for CuPy."""

import textwrap
from pathlib import Path

import pytest

import standin_driver

STANDINS = Path(__file__).with_name("standins")

START = """
import ctypes, os, sys, time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64
sys.path.insert(0, sys.argv[1])
if sys.argv[2] == "late":
    ctypes.CDLL("libcuda.so.1")
import ebbpool
ebbpool.install()
import cupy
from cupy import cuda
if sys.argv[2] == "forked" and os.fork():
    sys.exit(os.wait()[1] != 0)

MIB = 1 << 20
driver = ctypes.CDLL("libcuda.so.1")

def new_stream():
    handle = c_uint64()
    assert driver.cuStreamCreate(byref(handle), 1) == 0
    return handle.value

def on_stream(handle, size):
    cuda.current = cuda.Stream(handle)
    return cuda.alloc(size)

def allocate_on_each(*handles):
    for handle in handles:
        on_stream(handle, 100 * MIB)

# What the capturing thread frees would stay with its graph.
def elsewhere(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *arguments).result()

def enter(device):
    context = c_uint64()
    driver.cuDevicePrimaryCtxRetain(byref(context), device)
    driver.cuCtxPushCurrent_v2(context)
    return context

def looked_up(name, flags=0):
    # As the runtime gets a function.
    look_up = ctypes.c_void_p()
    assert driver.cuGetProcAddress_v2(b"cuGetProcAddress", byref(look_up), 13000, 0, None) == 0
    function = ctypes.c_void_p()
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, *[c_uint64] * 3)
    assert kind(look_up.value)(name.encode(), byref(function), 13000, flags, 0) == 0
    return ctypes.CFUNCTYPE(ctypes.c_int, c_uint64, c_uint64)(function.value)

def is_announced():
    try:
        ebbpool.compact()
    except (ebbpool.Error, ValueError):
        return True
    return False

def becomes_empty():
    deadline = time.monotonic() + 30
    while ebbpool.stats().held_bytes and time.monotonic() < deadline:
        time.sleep(0.01)
    return ebbpool.stats().held_bytes == 0

driver.cuInit(0)
primary = enter(0)
"""

# The ways to begin and end a capture, and the stream to do it on.
WAYS = {
    "by name": "driver.cuStreamBeginCapture_v2, driver.cuStreamEndCapture, new_stream()",
    "by the short name": (
        "(short := ctypes.CDLL('libcuda.so')).cuStreamBeginCapture_v2, "
        "short.cuStreamEndCapture, new_stream()"
    ),
    "looked up": "looked_up('cuStreamBeginCapture'), looked_up('cuStreamEndCapture'), new_stream()",
    "per thread": "looked_up('cuStreamBeginCapture', 2), looked_up('cuStreamEndCapture', 2), 0",
}
UNWATCHED = {
    "late": {"when": "late"},
    "skipped": {"EBBPOOL_SKIP": "driver"},
    "old driver": {"STANDIN_VERSION": "12040"},
}
QUICK_RELEASE = {"EBBPOOL_RELEASE": "immediate"}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return standin_driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def program(python, driver):
    def run(text, when="first", **variables):
        variables |= {"EBBPOOL_BACKEND": "cuda", "LD_LIBRARY_PATH": str(driver)}
        return python(START + textwrap.dedent(text), STANDINS, when, **variables)

    return run


def test_importing_the_package_does_not_start_cuda(python, driver):
    text = "import ebbpool; assert ebbpool._native.default_devices() == []"
    python(text, LD_LIBRARY_PATH=str(driver), STANDIN_INIT="999", EBBPOOL_SKIP="nonsense")


@pytest.mark.parametrize("way", WAYS)
def test_nothing_of_ours_ends_a_capture_that_another_library_began(program, way):
    text = f"""
        begin, end, captured = {WAYS[way]}
        first, second = new_stream(), new_stream()
        before = on_stream(first, 100 * MIB)
        assert begin(captured, 0) == 0 and is_announced()
        elsewhere(allocate_on_each, first, second, 0)
        ebbpool.trim()
        cupy.get_default_memory_pool().free_all_blocks()
        time.sleep(0.3)
        assert end(captured, 0) == 0 and not is_announced()
        del before
        assert becomes_empty()
    """
    program(text, **QUICK_RELEASE)


def test_a_capture_ends_with_its_stream_and_one_that_fails_to_begin_is_none(program):
    program("""
        assert driver.cuStreamBeginCapture_v2(0, 0) != 0 and not is_announced()
        stream, other = new_stream(), new_stream()
        assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
        assert driver.cuStreamEndCapture(other, 0) != 0 and driver.cuStreamDestroy_v2(other) == 0
        assert is_announced()
        assert driver.cuStreamDestroy_v2(stream) == 0 and not is_announced()
    """)


def test_streams_share_memory(program):
    program("""
        allocate_on_each(*(new_stream() for _ in range(8)))
        assert ebbpool.stats().peak_held_bytes <= 256 * MIB, ebbpool.stats()
    """)


@pytest.mark.parametrize("cause", UNWATCHED)
def test_a_capture_survives_where_it_is_not_seen_or_the_driver_is_old(program, cause):
    text = """
        captured, streams = new_stream(), [new_stream() for _ in range(4)]
        assert driver.cuStreamBeginCapture_v2(captured, 0) == 0
        elsewhere(allocate_on_each, *streams, *streams)
        time.sleep(0.3)
        elsewhere(lambda: on_stream(0, 700 * MIB).size)
        ebbpool.empty(MIB, "uint8", stream=ebbpool.Stream())
        ebbpool.trim()
        assert driver.cuStreamEndCapture(captured, 0) == 0
        cupy.get_default_memory_pool().free_all_blocks()
        assert ebbpool.stats().held_bytes == 0
    """
    program(text, **QUICK_RELEASE, **UNWATCHED[cause])


def test_a_stream_may_be_destroyed_before_its_memory(program):
    program("""
        stream = new_stream()
        memory = on_stream(stream, 100 * MIB)
        cuda.current = cuda.Stream(0)
        assert ("destroyed", stream) in cupy.log and driver.cuStreamDestroy_v2(stream) == 0
        del memory
        cupy.get_default_memory_pool().free_all_blocks()
        assert ebbpool.stats().held_bytes == 0
    """)


def test_cupy_announces_its_own_captures_for_just_as_long_as_they_last(program):
    text = """
        import contextlib
        with contextlib.suppress(RuntimeError):
            cuda.Stream(0).begin_capture()
        assert not is_announced()
        stream = cuda.Stream(new_stream())
        stream.begin_capture()
        assert is_announced()
        with contextlib.suppress(RuntimeError):
            stream.end_capture()
        assert not is_announced()
        stream.begin_capture()
        del stream
        assert not is_announced()
    """
    program(text, when="late")


@pytest.mark.parametrize("steps", ["enable(); allocate()", "allocate(); enable()"])
def test_peer_access_that_anyone_enables_covers_the_pool(program, steps):
    text = f"""
        def enable():
            enter(1)
            assert driver.cuCtxEnablePeerAccess(primary, 0) == 0

        def allocate():
            global kept
            kept = ebbpool.default_pool(0).empty(MIB, "uint8")

        {steps}
        assert driver.standin_granted_devices() == 0b011
    """
    program(text, STANDIN_DEVICES="3")


@pytest.mark.parametrize("are_peers", [True, False])
@pytest.mark.parametrize("when", ["first", "forked"])
def test_cupy_can_copy_between_the_pools_of_two_devices(program, are_peers, when):
    text = """
        kept = [ebbpool.default_pool(device).empty(MIB, "uint8") for device in (0, 1)]
        print(driver.standin_granted_devices())
    """
    said = program(text, when, STANDIN_DEVICES="2", STANDIN_PEERS=str(int(are_peers)))
    # Where they cannot be peers, the pools take chunks, and so map nothing.
    assert int(said) == (0b11 if are_peers else 0)
