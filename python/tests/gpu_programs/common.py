"""These programs run under a limit of 256 MiB. The argument names the function to call."""

import contextlib
import sys

import ebbpool

MIB = 1 << 20
# Two of these do not fit, so the second must reuse the first's memory.
LARGE = 160 * MIB

SLOW_FILL = """
extern "C" __global__ void slow_fill(unsigned char* to) {
    for (long long start = clock64(); clock64() - start < 400000000;) {}
    for (int i = threadIdx.x; i < 160; i += blockDim.x) to[i << 20] = 1;
}
"""


def main(functions):
    functions[sys.argv[1]]()


def expect(found, wanted):
    assert found == wanted, f"{found!r} and not {wanted!r}, with {ebbpool.stats()}"


def live():
    return ebbpool.stats().live_bytes


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), repr(error)
    else:
        raise AssertionError(f"no {kind.__name__}")


def halve_until_it_fits(allocate, lack):
    before, size = live(), 8 * LARGE
    while True:
        try:
            batch = [allocate(size // 2), allocate(size // 2)]
            break
        except lack:
            size //= 2
    expect((size, live() - before), (LARGE, LARGE))
    del batch
    expect(live(), before)


def add_one(handle, offset, size):
    """Opens a legacy IPC handle, and leaves it open."""
    import cupy

    address = cupy.cuda.runtime.ipcOpenMemHandle(handle) + offset
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, 0), 0)
    array = cupy.ndarray(size, "uint8", memory)
    array += 1
    cupy.cuda.runtime.deviceSynchronize()
