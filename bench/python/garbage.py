"""Arrays that die in reference cycles, with automatic collection off and a large heap.

Each is filled, and waited for. The baseline has no collector: it catches each out-of-memory error,
collects fully and tries again.
"""

import gc
import time
from typing import Any

import ebbpool

LIMIT, SIZE, OBJECTS, ROUNDS = 256 << 20, 4 << 20, 1_000_000, 3
TURNS = 20 * LIMIT // SIZE

# The first hook of a pool is its collector.
_COLLECTOR = 1


def run(is_baseline: bool, is_old: bool) -> dict[str, Any]:
    gc.collect()
    heap: list[list[None]] = [[] for _ in range(OBJECTS)]
    if is_old:
        gc.collect()
    pool = ebbpool.Pool(LIMIT)
    if is_baseline:
        pool._remove_hook(_COLLECTOR)
    own_ns, own_count, start = 0, 0, time.perf_counter_ns()
    for turn in range(TURNS):
        try:
            array = pool.empty(SIZE, "uint8")
        except ebbpool.OutOfMemoryError:
            if not is_baseline:
                raise
            before = time.perf_counter_ns()
            gc.collect()
            own_ns, own_count = own_ns + time.perf_counter_ns() - before, own_count + 1
            array = pool.empty(SIZE, "uint8")
        array.fill(turn % 256)
        if array[-1].to_numpy() != turn % 256:
            raise ArithmeticError("an array does not hold what it was filled with")
        cycle: list[object] = [array]
        cycle.append(cycle)
        del array, cycle
    total_ns, stats = time.perf_counter_ns() - start, pool.stats()
    del heap
    return {
        "backend": pool.backend,
        "other objects": "old" if is_old else "young",
        "policy": "full collection at out-of-memory" if is_baseline else "ebbpool",
        "ms": round(total_ns / 1e6, 1),
        "collecting, ms": round((stats.collection_ns + own_ns) / 1e6, 1),
        "collections": stats.collections + own_count,
        "early": stats.early_collections,
        "time in early ones, %": round(100 * stats.early_collection_ns / total_ns, 2),
    }


def measure() -> list[dict[str, Any]]:
    # Python never collects by itself. With `gc.disable()` the pool would not collect early either.
    gc.set_threshold(2**30)
    ebbpool.Pool().zeros(1).to_numpy()
    cases = [(is_baseline, is_old) for is_old in (True, False) for is_baseline in (False, True)]
    rounds = [[run(*case) for case in cases] for _ in range(ROUNDS)]
    by_case = zip(*rounds, strict=True)
    return [sorted(rows, key=lambda row: row["collecting, ms"])[ROUNDS // 2] for rows in by_case]
