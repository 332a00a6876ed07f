"""One allocation and its release in PyTorch and CuPy, on the pool and on their own allocators.

A process has one allocator for life. So each has its own, and those take turns.
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ROUNDS, CALLS = 15, 20_000
ALLOCATORS = {"ebbpool": ["-m", "ebbpool", "run"], "own": []}
_SETTINGS = "EBBPOOL_", "PYTORCH_", "CUPY_"


def _load_timer(torch: Any) -> Any:
    root, source = Path(torch.__path__[0]), Path(__file__).with_name("torch_calls.cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "timer.so")
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-isystem{root / 'include'}"]
        linked = [f"-L{root / 'lib'}", "-lc10", "-pthread", "-o", str(library)]
        subprocess.run([os.getenv("CXX", "g++"), *flags, str(source), *linked], check=True)
        timer = ctypes.CDLL(str(library)).time_pairs
    timer.argtypes, timer.restype = (ctypes.c_size_t, ctypes.c_bool), ctypes.c_double
    return timer


def _cases() -> dict[str, Callable[[], float]]:
    import cupy
    import torch

    timer, side, like = _load_timer(torch), torch.cuda.Stream(), torch.empty(256, device="cuda")

    def on_side_stream() -> float:
        with torch.cuda.stream(side):
            return float(timer(CALLS, False))

    def statement(code: str, **names: object) -> Callable[[], float]:
        return lambda: timeit.timeit(code, number=CALLS, globals=names) / CALLS * 1e9

    return {
        "`c10::Allocator`, default stream": lambda: timer(CALLS, False),
        "`c10::Allocator`, side stream": on_side_stream,
        "`c10::Allocator`, freed by another thread": lambda: timer(CALLS, True),
        "`torch.empty_like`": statement("empty(like)", empty=torch.empty_like, like=like),
        "`cupy.empty`": statement("empty(256)", empty=cupy.empty),
    }


def _serve() -> None:
    import torch

    cases = _cases()
    if (torch.cuda.get_allocator_backend() == "ebbpool") != (sys.argv[1] == "ebbpool"):
        raise SystemExit(f"PyTorch is not on the allocator {sys.argv[1]!r}")
    for _ in sys.stdin:
        print(json.dumps({name: case() for name, case in cases.items()}), flush=True)


def _round(worker: "subprocess.Popen[str]") -> dict[str, float]:
    assert worker.stdout
    print(file=worker.stdin, flush=True)
    return dict(json.loads(worker.stdout.readline()))


def measure() -> list[dict[str, Any]]:
    plain = {name: text for name, text in os.environ.items() if not name.startswith(_SETTINGS)}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, *runner, __file__, name],
                    env=plain,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, runner in ALLOCATORS.items()
        }
        _, *rounds = ({n: _round(w) for n, w in workers.items()} for _ in range(ROUNDS + 1))
    rows = []
    for case in rounds[0]["own"]:
        ours, own = (statistics.median(one[name][case] for one in rounds) for name in ALLOCATORS)
        times = {"ebbpool": round(ours), "its own allocator": round(own)}
        rows.append({"call": case, **times, "times as fast": f"{own / ours:.2f}"})
    return rows


if __name__ == "__main__":
    _serve()
