import warnings

import rmm
from common import LARGE, MIB, SLOW_FILL, expect, halve_until_it_fits, live, main


def catch_and_retry():
    halve_until_it_fits(lambda size: rmm.DeviceBuffer(size=size), MemoryError)
    expect(rmm.DeviceBuffer(size=0).size, 0)
    expect(rmm.DeviceBuffer.to_device(b"there and back").tobytes(), b"there and back")


def a_free_covers_every_stream():
    """As `cudaFree` does."""
    import cupy

    slow_fill, first = cupy.RawKernel(SLOW_FILL, "slow_fill"), rmm.DeviceBuffer(size=LARGE)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    slow_fill((1,), (32,), (cupy.uint64(first.ptr),), stream=streams[0])
    del first
    second = rmm.DeviceBuffer(size=LARGE)
    cupy.cuda.runtime.memsetAsync(second.ptr, 0, LARGE, streams[1].ptr)
    cupy.cuda.Device().synchronize()
    expect(int(second.copy_to_host().sum()), 0)


def cpp_sees_it():
    import ctypes
    from pathlib import Path

    from ebbpool._libraries.rmm import compile_flags
    from ebbpool._native_build import build

    source = Path(__file__).with_name("current_resource.cpp")
    piece = ctypes.CDLL(str(build("test", [source], compile_flags(), rmm.__version__)))
    piece.allocate(ctypes.c_size_t(MIB))
    expect(live(), MIB)


def reinitialize_warns():
    before = rmm.DeviceBuffer(size=MIB)
    with warnings.catch_warnings(record=True) as caught:
        rmm.reinitialize()
    assert any("rmm.reinitialize takes RMM off" in str(each.message) for each in caught), caught
    after = rmm.DeviceBuffer(size=MIB)
    del before
    expect((after.size, live()), (MIB, 0))


if __name__ == "__main__":
    main(globals())
