import cupy
import numpy as np
from common import LARGE, MIB, SLOW_FILL, expect, halve_until_it_fits, live, main
from cuda.core import Device
from cuda.core._utils.cuda_utils import CUDAError

import ebbpool

device = Device(0)
device.set_current()
stream, other = device.create_stream(), device.create_stream()


def fill_slowly(buffer, on):
    with cupy.cuda.Stream.from_external(on):
        cupy.RawKernel(SLOW_FILL, "slow_fill")((1,), (32,), (np.uint64(int(buffer.handle)),))


def contents(buffer):
    device.sync()
    host = np.empty(buffer.size, "uint8")
    to_host = cupy.cuda.runtime.memcpyDeviceToHost
    cupy.cuda.runtime.memcpy(host.ctypes.data, int(buffer.handle), buffer.size, to_host)
    return host


def expect_no_late_write(on):
    buffer = device.allocate(LARGE, stream=on)
    buffer.fill(0, stream=on)
    expect(int(contents(buffer).sum()), 0)


def catch_and_retry():
    halve_until_it_fits(lambda size: device.allocate(size, stream=stream), CUDAError)
    expect(device.allocate(0, stream=stream).size, 0)


def a_free_waits_for_the_stream_that_it_names():
    buffer = device.allocate(LARGE, stream=stream)
    other.wait(stream)
    fill_slowly(buffer, other)
    buffer.close(other)
    expect_no_late_write(stream)


def another_stream_waits_for_a_free():
    buffer = device.allocate(LARGE, stream=stream)
    fill_slowly(buffer, stream)
    del buffer
    expect_no_late_write(other)


def cupy_shares_a_buffer_and_the_pool():
    buffer = device.allocate(LARGE, stream=stream)
    buffer.fill(7, stream=stream)
    stream.sync()
    array = cupy.from_dlpack(buffer)
    del buffer
    expect((array[-2:].get().tolist(), live()), ([7, 7], LARGE))
    del array
    expect(live(), 0)
    cupy.empty(LARGE, "uint8")
    device.allocate(LARGE, stream=stream)


def a_capture_survives_and_keeps_its_buffers():
    target, unrelated = device.allocate(MIB, stream=stream), device.allocate(MIB, stream=other)
    device.sync()
    builder = stream.create_graph_builder().begin_building()
    scratch = device.allocate(MIB, stream=stream)
    scratch.fill(7, stream=stream)
    scratch.copy_to(target, stream=stream)
    scratch.close(stream)
    del unrelated
    graph = builder.end_building().complete()
    ebbpool.trim()
    later = device.allocate(MIB, stream=stream)
    later.fill(1, stream=stream)
    graph.launch(stream)
    expect((set(contents(target).tolist()), set(contents(later).tolist())), ({7}, {1}))


if __name__ == "__main__":
    main(globals())
