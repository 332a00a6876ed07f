"""One allocation and its release, on the default stream, with each library's pool warm."""

import statistics
import timeit
from typing import Any

SIZES = {"256 B": 256, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
ROUNDS, CALLS = 15, 10_000

_OURS = "import ebbpool; empty = ebbpool.Pool().empty"

# Each has its setup, and the statement that is timed. A result that is dropped is released.
CONTENDERS = {
    "ebbpool: pool.empty, free()": (_OURS, "empty(size, 'uint8').free()"),
    "ebbpool: pool.empty, dropped": (_OURS, "empty(size, 'uint8')"),
    "ebbpool: ebbpool.empty, free()": ("from ebbpool import empty", "empty(size, 'uint8').free()"),
    "cupy.cuda.alloc": ("from cupy.cuda import alloc", "alloc(size)"),
    "torch.empty": (
        "from torch import device, empty, uint8; gpu = device('cuda', 0)",
        "empty(size, dtype=uint8, device=gpu)",
    ),
    "rmm.DeviceBuffer, on a pool": (
        "from rmm import DeviceBuffer, mr\n"
        "pool = mr.PoolMemoryResource(mr.CudaMemoryResource(), initial_pool_size=1 << 28)\n"
        "mr.set_current_device_resource(pool)",
        "DeviceBuffer(size=size)",
    ),
}


def measure() -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {name: {"allocator": name} for name in CONTENDERS}
    timers = {}
    for name, (setup, statement) in CONTENDERS.items():
        try:
            names: dict[str, Any] = {}
            exec(setup, names)
            for label, size in SIZES.items():
                timer = timeit.Timer(statement, globals={**names, "size": size})
                timer.timeit(CALLS // 10)
                timers[name, label] = timer
        except Exception as error:
            rows[name]["error"] = repr(error)
    rounds = [{key: timer.timeit(CALLS) for key, timer in timers.items()} for _ in range(ROUNDS)]
    for name, label in timers:
        seconds = statistics.median(times[name, label] for times in rounds)
        rows[name][label] = round(seconds / CALLS * 1e9)
    return list(rows.values())
