"""QR factorizations whose arrays die in a reference cycle, under four ways of getting them back.

Automatic collection is off, so every collection is one that the pool asked for.
"""

import contextlib
import gc
import hashlib
import time
from typing import Any

import numpy as np
from cupy.cuda import device
from cupy_backends.cuda.libs import cusolver

import ebbpool

ORDER, ITERATIONS, ROUNDS, LIMIT = 1024, 150, 3, "256MiB"
MODES = ("collect on out-of-memory", "collect on pressure", "eager free", "scope")


class Factorization:
    """It refers to itself, as a solver's object with a callback or a parent would."""

    def __init__(self, pool: ebbpool.Pool, source: ebbpool.Array) -> None:
        self.cycle = self
        handle = device.get_cusolver_handle()
        self.matrix = pool.empty(source.shape, "float64")
        self.matrix.copy_from(source)
        self.tau, self.info = pool.empty(ORDER, "float64"), pool.empty(1, "int32")
        problem = (handle, ORDER, ORDER, self.matrix.ptr_on(), ORDER)
        length = cusolver.dgeqrf_bufferSize(*problem)
        self.workspace = pool.workspace(8 * length)
        cusolver.dgeqrf(
            *problem, self.tau.ptr_on(), self.workspace.ptr_on(), length, self.info.ptr_on()
        )

    def arrays(self) -> tuple[ebbpool.Array, ...]:
        return self.matrix, self.tau, self.info, self.workspace


def run(mode: str, sources: list[ebbpool.Array], results: ebbpool.Pool) -> dict[str, Any]:
    pool = ebbpool.Pool(LIMIT, pressure="100%" if mode == MODES[0] else None)
    # A row of the matrix as stored is a column to cuSOLVER, and the last depends on all others.
    columns, infos = results.zeros((ITERATIONS, ORDER)), results.zeros((ITERATIONS, 1), "int32")
    gc.collect()
    infos.to_numpy()
    start = time.perf_counter()
    for turn in range(ITERATIONS):
        with pool.scope() if mode == "scope" else contextlib.nullcontext():
            done = Factorization(pool, sources[turn % len(sources)])
            columns[turn].copy_from(done.matrix[-1])
            infos[turn].copy_from(done.info)
            one_iteration = sum(array.nbytes for array in done.arrays())
            if mode == "eager free":
                for array in done.arrays():
                    array.free()
            del done
    failed = infos.to_numpy().any()
    seconds, stats, found = time.perf_counter() - start, pool.stats(), columns.to_numpy()
    norms = [np.linalg.norm(source[-1].to_numpy()) for source in sources]
    if failed or not np.allclose(np.linalg.norm(found, axis=1), np.resize(norms, ITERATIONS)):
        raise ArithmeticError("the factorization is wrong: R's last column has another length")
    return {
        "mode": mode,
        "ms": round(seconds * 1e3, 1),
        "collections": stats.collections,
        "early": stats.early_collections,
        "collecting, ms": round(stats.collection_ns / 1e6, 2),
        "peak live, MiB": round(stats.peak_live_bytes / 2**20, 2),
        "one iteration, MiB": round(one_iteration / 2**20, 2),
        "peak held, MiB": stats.peak_held_bytes >> 20,
        "results": hashlib.sha256(found.tobytes()).hexdigest()[:12],
    }


def measure() -> list[dict[str, Any]]:
    # Python never collects by itself. With `gc.disable()` the pool would not collect early either.
    gc.set_threshold(2**30)
    other, random = ebbpool.Pool(backend="cuda"), np.random.default_rng(0)
    sources = [other.from_numpy(random.standard_normal((ORDER, ORDER))) for _ in range(4)]
    Factorization(other, sources[0]).info.to_numpy()
    runs: dict[str, list[dict[str, Any]]] = {mode: [] for mode in MODES}
    for mode in MODES * ROUNDS:
        try:
            runs[mode].append(run(mode, sources, other))
        except Exception as error:
            runs[mode].append({"mode": mode, "ms": -1, "error": repr(error)})
    same = len({row.get("results") for rows in runs.values() for row in rows}) == 1
    chosen = []
    for rows in runs.values():
        median = sorted(rows, key=lambda row: row["ms"])[ROUNDS // 2]
        chosen.append({**next((row for row in rows if "error" in row), median), "all alike": same})
    return chosen
