#!/usr/bin/env python3
"""Times suspend and resume beside the way that vLLM sleeps, and prints a Markdown table.

It needs an idle GPU, and as much free host memory as the size that is asked for.
"""

import argparse
import ctypes
import itertools
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64

import ebbpool
from measure import table

MIB = 1 << 20
# The matrices of one layer of an 8B language model, in 16-bit floats.
LAYER = [size * MIB for size in (32, 8, 8, 32, 112, 112, 112)]
ROUNDS = 3
DRIVER = ctypes.CDLL("libcuda.so.1")
# A CUmemAllocationProp for plain memory on GPU 0, and a CUmemAccessDesc that opens it to that GPU.
ON_DEVICE, READ_WRITE = (c_int * 8)(1, 0, 1, 0), (c_int * 3)(1, 0, 3)


def call(name: str, *arguments: object) -> None:
    wide = (c_uint64(value) if isinstance(value, int) else value for value in arguments)
    if status := getattr(DRIVER, name)(*wide):
        raise RuntimeError(f"{name} failed with {status}")


def fetch(name: str, *arguments: object) -> int:
    """For a call that writes its result through its first argument."""
    out = c_uint64()
    call(name, byref(out), *arguments)
    return out.value


def free_bytes() -> int:
    return fetch("cuMemGetInfo_v2", byref(c_uint64()))


def seconds(work: Callable[[], object]) -> float:
    call("cuCtxSynchronize")
    start = time.perf_counter()
    work()
    call("cuCtxSynchronize")
    return time.perf_counter() - start


class Segment:
    """One allocation as vLLM has it: its own handle, and a pinned copy from its first sleep on."""

    def __init__(self, size: int) -> None:
        self.size, self.backup = size, 0
        self.address = fetch("cuMemAddressReserve", size, 2 * MIB, 0, 0)
        self.wake()

    def sleep(self) -> None:
        self.backup = self.backup or fetch("cuMemHostAlloc", self.size, 0)
        call("cuMemcpyDtoH_v2", self.backup, self.address, self.size)
        call("cuMemUnmap", self.address, self.size)
        call("cuMemRelease", self.handle)

    def wake(self) -> None:
        self.handle: int = fetch("cuMemCreate", self.size, ON_DEVICE, 0)
        call("cuMemMap", self.address, self.size, 0, self.handle, 0)
        call("cuMemSetAccess", self.address, self.size, READ_WRITE, 1)
        if self.backup:
            call("cuMemcpyHtoD_v2", self.address, self.backup, self.size)


def warm(resume: Callable[[], object], suspend: Callable[[], object]) -> dict[str, float]:
    """The medians of a few cycles, which start and end suspended."""
    rounds = [(seconds(resume), seconds(suspend)) for _ in range(ROUNDS)]
    resumes, suspends = (sorted(times)[ROUNDS // 2] for times in zip(*rounds, strict=True))
    return {"a later suspend": suspends, "a resume": resumes}


def baseline(sizes: list[int]) -> dict[str, float]:
    segments = [Segment(size) for size in sizes]

    def sleep() -> None:
        for segment in segments:
            segment.sleep()

    def wake() -> None:
        for segment in segments:
            segment.wake()

    times = {"the first suspend": seconds(sleep), **warm(wake, sleep)}
    for segment in segments:
        call("cuMemFreeHost", segment.backup)
        call("cuMemAddressFree", segment.address, segment.size)
    return times


def plain_copy(total: int) -> dict[str, float]:
    """What one pinned copy of 1 GiB takes, scaled to `total`."""
    size = 1024 * MIB
    host, device = fetch("cuMemHostAlloc", size, 0), fetch("cuMemAlloc_v2", size)
    times = warm(
        lambda: call("cuMemcpyHtoD_v2", device, host, size),
        lambda: call("cuMemcpyDtoH_v2", host, device, size),
    )
    call("cuMemFreeHost", host)
    call("cuMemFree_v2", device)
    return {name: taken * total / size for name, taken in times.items()}


def on_ebbpool(sizes: list[int], keeps: bool) -> dict[str, float]:
    before, pool = free_bytes(), ebbpool.Pool(backend="cuda", device=0, keep_host_memory=keeps)
    with pool.tag("model"):
        arrays = [pool.empty(size, "uint8") for size in sizes]
    for index, array in enumerate(arrays):
        array.fill(index % 251)
    if keeps:
        times = {"preparing": seconds(pool.prepare_suspend)}
        times |= {"a prepared suspend": seconds(pool.suspend), **warm(pool.resume, pool.suspend)}
        pool.resume()
    else:
        times = {"the first suspend": seconds(pool.suspend)}
        print(f"Suspended, it has {(before - free_bytes()) / MIB:.0f} MiB by the driver's count.\n")
        times["a resume that frees the host memory"] = seconds(pool.resume)
    for index, array in enumerate(arrays):
        assert array[:1].to_numpy()[0] == array[-1:].to_numpy()[0] == index % 251
    if not keeps:
        times["discarding all"] = seconds(lambda: pool.suspend(discard="model"))
        times["a resume of that"] = seconds(pool.resume)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=40, help="how much is live (default 40)")
    sizes, wanted = list[int](), parser.parse_args().gib * 1024 * MIB
    for size in itertools.takewhile(lambda _: sum(sizes) < wanted, itertools.cycle(LAYER)):
        sizes.append(min(size, wanted - sum(sizes)))
    call("cuInit", 0)
    call("cuCtxSetCurrent", fetch("cuDevicePrimaryCtxRetain", 0))
    columns = {
        "ebbpool": on_ebbpool(sizes, keeps=False) | on_ebbpool(sizes, keeps=True),
        "as vLLM does": baseline(sizes),
        "one pinned copy": plain_copy(wanted),
    }
    rows = [
        {"seconds": row} | {name: f"{it[row]:.2f}" for name, it in columns.items() if row in it}
        for row in columns["ebbpool"]
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
