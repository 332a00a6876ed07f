import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from common import LARGE, MIB, SLOW_FILL, expect, halve_until_it_fits, live, main, raises
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

import ebbpool


def empty(size):
    return cuda.device_array(size, "uint8")


def catch_and_retry():
    halve_until_it_fits(empty, CudaAPIError)
    expect(empty(0).copy_to_host().size, 0)
    tail = cuda.to_device(np.arange(8 * MIB))[-2:]
    expect((live(), tail.copy_to_host().tolist()), (64 * MIB, [8 * MIB - 2, 8 * MIB - 1]))
    with cuda.defer_cleanup():
        del tail
        expect(live(), 64 * MIB)
    expect(live(), 0)
    empty(8 * MIB)
    expect(live(), 8 * MIB)
    # The free that is waiting for its batch does not stand in the way.
    ebbpool.empty(252 * MIB, "uint8")
    expect(cuda.current_context().get_memory_info().free, 256 * MIB)


def frees_are_ordered():
    import cupy

    slow_fill, first = cupy.RawKernel(SLOW_FILL, "slow_fill"), empty(LARGE)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    pointer = np.uint64(first.__cuda_array_interface__["data"][0])
    slow_fill((1,), (32,), (pointer,), stream=streams[0])
    del first
    second = empty(LARGE)
    cupy.cuda.runtime.memsetAsync(second.gpu_data.device_pointer_value, 0, LARGE, streams[1].ptr)
    cuda.synchronize()
    expect(int(second.copy_to_host().sum()), 0)


def frees_spare_a_capture():
    import cupy

    array, target, stream = (
        empty(LARGE),
        cupy.zeros(4, "uint8"),
        cupy.cuda.Stream(non_blocking=True),
    )
    cuda.synchronize()
    stream.begin_capture()
    target.data.memset_async(7, 4, stream)
    del array
    graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    expect(target.get().tolist(), [7] * 4)
    empty(LARGE)


def ipc_names_the_setting():
    with raises(ebbpool.Error, "EBBPOOL_LEGACY_IPC"):
        empty(MIB).get_ipc_handle()


def read(handle):
    with handle as array:
        return array.copy_to_host().tolist()


def ipc_works():
    arrays = [cuda.to_device(np.arange(3) + start) for start in (0, 10)]
    cuda.synchronize()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        expect(child.submit(read, arrays[1].get_ipc_handle()).result(), [10, 11, 12])


def goes_on_after_a_close():
    for _ in range(3):
        array = empty(LARGE)
        del array
        expect(cuda.to_device(np.arange(3)).copy_to_host().tolist(), [0, 1, 2])
        cuda.close()


if __name__ == "__main__":
    main(globals())
