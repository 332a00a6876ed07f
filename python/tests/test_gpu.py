"""Other GPU libraries, and the order of work on real streams."""

import gc
import importlib
import threading

import numpy as np
import pytest

import ebbpool
from needs import missing

# Two arrays of this many words do not fit the pool, so the second must reuse the first's memory.
WORDS = 12 << 20

SLOW_COPY = """
extern "C" __global__ void slow_copy(int* to, const int* from, long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
    for (int i = threadIdx.x; i < (12 << 20); i += blockDim.x) to[i] = ((volatile int*)from)[i];
}
"""


def library(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(f"{name} cannot be imported: {error}")


@pytest.fixture
def pool():
    pool = ebbpool.Pool("64MiB", backend="auto")
    if pool.backend != "cuda":
        missing("there is no GPU")
    return pool


@pytest.fixture
def cupy(pool):
    return library("cupy")


@pytest.fixture
def torch(pool):
    return library("torch")


@pytest.fixture
def slow_copy(cupy):
    """Queues a kernel that idles for some tenths of a second, and then copies `WORDS` words."""
    kernel = cupy.RawKernel(SLOW_COPY, "slow_copy")

    def launch(to, source, stream, cycles=500_000_000):
        with stream:
            kernel((1,), (1024,), (np.uint64(to), np.uint64(source), np.int64(cycles)))

    # Loading a kernel may wait for the device, which would hide a missing wait.
    scratch = cupy.zeros(WORDS, "int32")
    launch(scratch.data.ptr, scratch.data.ptr, cupy.cuda.Stream.null, cycles=0)
    cupy.cuda.Device().synchronize()
    return launch


@pytest.fixture(params=["ours", "foreign"])
def second(request, pool, cupy):
    """A stream as ebbpool is given it, and the same one for CuPy."""
    if request.param == "foreign":
        stream = cupy.cuda.Stream(non_blocking=True)
        return stream, stream
    stream = ebbpool.Stream(pool)
    return stream, cupy.cuda.Stream.from_external(stream)


def test_strided_fills_and_copies(pool):
    host = np.arange(60_000, dtype="float32").reshape(300, 200)
    array = pool.from_numpy(host)
    array[::2, 5:9].fill(1.5)
    array[-1, ::-1].copy_from(array[0])
    host[::2, 5:9] = 1.5
    host[-1, ::-1] = host[0]
    np.testing.assert_array_equal(array.T.to_numpy(), host.T)
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), host)


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_an_export_shares_the_memory_and_outlives_the_free(pool, name):
    array = pool.from_numpy(np.arange(12).reshape(3, 4))
    theirs = library(name).from_dlpack(array[1:, ::2])
    theirs += 100
    assert array[1].to_numpy().tolist() == [104, 5, 106, 7]
    assert not array.free()
    pool.zeros(12, "int64")
    assert theirs.tolist() == [[104, 106], [108, 110]]
    del theirs
    gc.collect()
    assert pool.stats().live_bytes == 0


@pytest.mark.parametrize("on_stream", [False, True])
@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_an_import_shares_the_memory(pool, name, on_stream):
    theirs = library(name).arange(6, **({"device": "cuda"} if name == "torch" else {}))
    stream = ebbpool.Stream(pool) if on_stream else None
    array = pool.from_dlpack(theirs[1::2], stream=stream)
    assert array.to_numpy().tolist() == [1, 3, 5]
    array.fill(9, stream=stream)
    assert not array.free()
    assert theirs.tolist() == [0, 9, 2, 9, 4, 9]


@pytest.mark.parametrize("name", ["cupy", "torch", "numba.cuda"])
def test_the_array_interface_leaves_the_memory_to_its_consumer(pool, name):
    module, array = library(name), pool.from_numpy(np.arange(4))
    if name == "numba.cuda":
        theirs = module.as_cuda_array(array)
    else:
        theirs = module.asarray(array) if name == "cupy" else module.as_tensor(array, device="cuda")
    assert not array.free()
    del array
    pool.zeros(4, "int64")
    assert (theirs.copy_to_host() if name == "numba.cuda" else theirs).tolist() == [0, 1, 2, 3]
    assert pool.stats().live_bytes == 32
    del theirs
    gc.collect()
    assert pool.stats().live_bytes == 0


@pytest.mark.parametrize("name", ["cupy.cuda", "torch.cuda", "numba.cuda"])
def test_other_libraries_streams_are_accepted_and_may_then_end(pool, name):
    module = library(name)
    stream = module.stream() if name == "numba.cuda" else module.Stream()
    array = pool.zeros(1000, "int32", stream=stream)
    array.fill(3, stream=stream)
    del stream
    assert (array.to_numpy() == 3).all()
    assert array.free()


@pytest.mark.parametrize("through", ["ptr_on", "dlpack", "interface"])
def test_a_drop_waits_for_slow_work_on_another_stream(pool, cupy, slow_copy, second, through):
    first, (stream, theirs) = ebbpool.Stream(pool), second
    array, result = pool.empty(WORDS, "int32", stream=first), cupy.zeros(WORDS, "int32")
    array.fill(1, stream=first)
    cupy.cuda.Device().synchronize()
    with theirs:
        if through == "ptr_on":
            address = array.ptr_on(stream, write=False)
        else:
            address = (cupy.from_dlpack if through == "dlpack" else cupy.asarray)(array).data.ptr
    slow_copy(result.data.ptr, address, theirs)
    del array
    assert pool.stats().live_bytes == 0
    assert not theirs.done
    pool.zeros(WORDS, "int32", stream=first)
    cupy.cuda.Device().synchronize()
    assert (result.get() == 1).all()


def test_a_first_write_waits_for_the_previous_owner(pool, cupy, slow_copy, second):
    first, ones = ebbpool.Stream(pool), cupy.ones(WORDS, "int32")
    theirs = cupy.cuda.Stream.from_external(first)
    cupy.cuda.Device().synchronize()
    with pool.empty(WORDS, "int32", stream=first) as previous:
        slow_copy(previous.ptr_on(first), ones.data.ptr, theirs)
    array = pool.empty(WORDS, "int32", stream=first)
    array.fill(0, stream=second[0])
    assert not theirs.done
    cupy.cuda.Device().synchronize()
    assert not array.to_numpy().any()


def test_a_drop_waits_for_pytorchs_stream(pool, torch):
    array, stream = pool.from_numpy(np.ones(WORDS, "int32")), torch.cuda.Stream()
    result = torch.zeros(WORDS, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        tensor = torch.from_dlpack(array)
        torch.cuda._sleep(500_000_000)
        result.copy_(tensor)
    del array, tensor
    assert not stream.query()
    pool.zeros(WORDS, "int32")
    torch.cuda.synchronize()
    assert (result.cpu().numpy() == 1).all()


def test_other_threads_run_while_a_copy_waits(pool, cupy, slow_copy, second):
    array, started = pool.empty(WORDS, "int32"), threading.Event()
    address = array.ptr_on(second[0])
    slow_copy(address, address, second[1])
    thread = threading.Thread(target=lambda: (started.set(), array[:1].to_numpy()))
    thread.start()
    started.wait()
    thread.join(0.02)
    assert thread.is_alive()
    thread.join()
