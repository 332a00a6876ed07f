import gc
import io
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import cupy
from common import LARGE, MIB, SLOW_FILL, add_one, expect, halve_until_it_fits, live, main, raises
from cupy.cuda.memory_hooks import DebugPrintHook, LineProfileHook

import ebbpool


def empty(size):
    return cupy.empty(size, "uint8")


def catch_and_retry():
    halve_until_it_fits(empty, cupy.cuda.memory.OutOfMemoryError)
    expect(cupy.zeros((0, 3)).get().shape, (0, 3))
    pool, array = cupy.get_default_memory_pool(), empty(LARGE)
    expect(pool.used_bytes(), LARGE)
    del array
    pool.free_all_blocks()
    expect(pool.total_bytes(), 0)
    pool.set_limit(64 * MIB)
    with raises(cupy.cuda.memory.OutOfMemoryError, "limit set to: 67,108,864"):
        empty(LARGE)


def memory_hooks():
    text = io.StringIO()
    with DebugPrintHook(file=text), LineProfileHook() as profile:
        empty(MIB)
    expect(
        [json.loads(line)["hook"] for line in text.getvalue().splitlines()],
        ["alloc", "malloc", "free"],
    )
    profile.print_report(file=text)
    assert "_root (1.00MB" in text.getvalue()


def dead_cycles():
    gc.disable()
    for _ in range(80):
        cycle = [empty(64 * MIB)]
        cycle.append(cycle)
    assert ebbpool.stats().collections > 0


def stream_order():
    slow_fill = cupy.RawKernel(SLOW_FILL, "slow_fill")
    for make in (lambda: cupy.cuda.Stream(non_blocking=True), lambda: cupy.cuda.Stream.ptds):
        with make():
            first = empty(LARGE)
            slow_fill((1,), (32,), (first,))
        # A new stream is gone by now.
        del first
        expect_reuse_to_wait()


def unrecorded_reader():
    """CuPy's pool would give the memory to no other stream, and wait before it released it."""
    stall = cupy.RawKernel(SLOW_FILL, "slow_fill")
    reader, taker = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    stall.compile()
    for take in (
        lambda: cupy.zeros(LARGE, "uint8"),
        cupy.get_default_memory_pool().free_all_blocks,
    ):
        array = cupy.ones(LARGE, "uint8")
        expect(int(array.min()), 1)
        with reader:
            stall((1,), (32,), (array,))
            least = array.min()
        del array
        with taker:
            take()
        cupy.cuda.Device().synchronize()
        expect(int(least), 1)


def textures():
    from cupy.cuda import runtime, texture

    code = "y = tex1Dfetch<float>(table, i)"
    fetch = cupy.ElementwiseKernel("U table", "float32 y", code, "fetch")
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    how = texture.TextureDescriptor((runtime.cudaAddressModeClamp,), runtime.cudaFilterModePoint)
    kept = []
    for count in (1 + 331 * index**2 for index in range(24)):
        values = cupy.arange(count, dtype="float32")
        kept += [values, ebbpool.empty(count, "uint8")]
        linear = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=values, chDesc=channel, sizeInBytes=values.nbytes
        )
        table = texture.TextureObject(linear, how)
        expect(fetch(table, cupy.zeros_like(values)).tolist(), values.tolist())


def its_own_limit():
    """With CUPY_GPU_MEMORY_LIMIT at 64 MiB."""
    pool, others = cupy.get_default_memory_pool(), ebbpool.empty(LARGE, "uint8")
    expect((pool.get_limit(), empty(60 * MIB).nbytes), (64 * MIB, 60 * MIB))
    with raises(cupy.cuda.memory.OutOfMemoryError, "limit set to: 67,108,864"):
        empty(70 * MIB)
    assert pool.total_bytes() <= 64 * MIB < others.nbytes


def expect_reuse_to_wait():
    with cupy.cuda.Stream(non_blocking=True):
        second = cupy.zeros(LARGE, "uint8")
    cupy.cuda.Device().synchronize()
    expect(int(second.get().sum()), 0)


def foreign_stream_is_closed_first():
    handle = cupy.cuda.runtime.streamCreateWithFlags(cupy.cuda.runtime.streamNonBlocking)
    with cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))):
        first = empty(LARGE)
        cupy.RawKernel(SLOW_FILL, "slow_fill")((1,), (32,), (first,))
    cupy.cuda.runtime.streamDestroy(handle)
    del first
    expect_reuse_to_wait()


def default_stream_covers_blocking_ones():
    """A plain `Stream()` and the default stream wait for each other with no event."""
    slow_fill, blocking = cupy.RawKernel(SLOW_FILL, "slow_fill"), cupy.cuda.Stream()
    for owner, user in ((cupy.cuda.Stream.null, blocking), (blocking, cupy.cuda.Stream.null)):
        with owner:
            first = empty(LARGE)
        cupy.cuda.Device().synchronize()
        slow_fill((1,), (32,), (first,), stream=user)
        del first
        expect_reuse_to_wait()


def arrays_from_a_scope():
    with ebbpool.scope():
        ours = ebbpool.zeros(MIB, "uint8")
        ours.fill(3)
        theirs = cupy.from_dlpack(ours)
    expect((ours.alive, live()), (False, MIB))
    other = cupy.zeros(MIB, "uint8")
    expect(int(theirs.get().sum()), 3 * MIB)
    del theirs, other
    expect(live(), 0)


def churn():
    with cupy.cuda.Stream(non_blocking=True):
        for size in (MIB, 30 * MIB, 1000):
            cupy.cuda.alloc(size).memset_async(255, size)
    ebbpool.trim(wait=False)


def replay(graph, stream, source, result, factor):
    for value in (1, 2):
        churn()
        ebbpool.trim()
        with stream:
            bystander = cupy.zeros(8 * MIB, "int32")
            source.set(source.get() * 0 + value)
            graph.launch(stream)
            expect(set(result.get()[::1000].tolist()), {factor * value})
            expect(int(bystander.get().any()), 0)


def warmed_up():
    source = cupy.zeros(MIB, "int32")
    cupy.add(source, source)
    cupy.cuda.Device().synchronize()
    return source


def capture_beside_housekeeping():
    source, stream = warmed_up(), cupy.cuda.Stream(non_blocking=True)
    with ThreadPoolExecutor(1) as other_thread, stream:
        for _ in range(10):
            # The first round races with the start of the capture, and the second is inside it.
            rounds = [other_thread.submit(churn)]
            stream.begin_capture()
            double = source + source
            rounds.append(other_thread.submit(churn))
            for each in rounds:
                each.result()
            result = double + double + source
            del double
            graph = stream.end_capture()
    replay(graph, stream, source, result, 5)


def capture_that_forks():
    source, stream, side = warmed_up(), *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with stream:
        stream.begin_capture()
        side.wait_event(stream.record())
        with side:
            triple = source + source + source
        stream.wait_event(side.record())
        result = triple + source
        del triple
        graph = stream.end_capture()
    replay(graph, stream, source, result, 4)
    del graph, result, source
    # The driver tells of a graph's end on a thread of its own.
    for _ in range(1000):
        cupy.cuda.Device().synchronize()
        if ebbpool.trim().held_bytes == 0:
            break
        time.sleep(0.01)
    expect(ebbpool.stats().held_bytes, 0)


def ipc_names_the_setting():
    array = empty(MIB)
    with raises(ebbpool.Error, "EBBPOOL_LEGACY_IPC"):
        cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr)
    expect(cupy.zeros(3).get().tolist(), [0, 0, 0])


def ipc_works():
    array = empty(MIB)
    expect(len(cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr)), 64)


def a_handle_opens_at_its_array():
    arrays = [cupy.zeros(size * MIB, "uint8") for size in (3, 70, 3)]
    cupy.cuda.runtime.deviceSynchronize()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        handle = cupy.cuda.runtime.ipcGetMemHandle(arrays[1].data.ptr)
        child.submit(add_one, handle, 0, arrays[1].size).result()
    expect([(int(each.min()), int(each.max())) for each in arrays], [(0, 0), (1, 1), (0, 0)])


if __name__ == "__main__":
    main(globals())
