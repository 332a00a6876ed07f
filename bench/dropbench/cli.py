"""The command, its rows, and the turns that their processes take."""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from peerbench import build, libraries, machine, markdown
from peerbench.catalog import ROOT
from peerbench.commands import SetupError, output_of

HERE = Path(__file__).parent
WORK = ROOT / "target" / "drop-in"
RUN = (sys.executable, "-m", "ebbpool", "run", "--stats")
# Processes differ from each other by more than the rounds of one do.
PROCESSES, WARM_UPS, ROUNDS = 3, 2, 9

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Row:
    title: str
    command: Callable[[argparse.Namespace], Command]
    options: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


@cache
def _calls() -> Path:
    WORK.mkdir(parents=True, exist_ok=True)
    output_of(["nvcc", "-O2", "-arch=native", HERE / "calls.cu", "-o", WORK / "calls"])
    return WORK / "calls"


def _cuda(step: str) -> Callable[[argparse.Namespace], Command]:
    return lambda _: [_calls(), step]


def _python(name: str) -> Callable[[argparse.Namespace], Command]:
    return lambda _: [sys.executable, HERE / "programs.py", name]


def _rmm(options: argparse.Namespace) -> Command:
    needed = libraries.find_libraries(["rmm"], options.wheels, WORK)["rmm"]
    return [build.compile_program(HERE / "rmm_default.cpp", needed, WORK)]


def _cudarc(options: argparse.Namespace) -> Command:
    if options.bin_dir:
        return [options.bin_dir / "cudarc_alone"]
    return [build.cargo_build("-p", "ebbpool", "--example", "cudarc_alone")]


PLAIN = ("--cuda-malloc",)
JAX = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# Tuning picks other kernels in each process, and so other roundings.
JAX["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_graph_min_graph_size=1"
TORCH = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
ROWS = {
    "async": Row(
        "`cudaMallocAsync` and its free, at the highest release threshold", _cuda("async")
    ),
    "default-stream": Row("the same on the legacy default stream", _cuda("default-stream")),
    "per-thread": Row("the same on the per-thread default stream", _cuda("per-thread")),
    "async-sync": Row("64 MiB and a synchronize, at the default threshold", _cuda("async-sync")),
    "malloc": Row("`cudaMalloc` and `cudaFree` of 64 MiB", _cuda("malloc"), PLAIN),
    "thrust": Row("a Thrust sort of a million integers", _cuda("thrust"), PLAIN),
    "rmm": Row("64 MiB from RMM's default resource, and back", _rmm, PLAIN),
    "launch": Row("a kernel launch", _cuda("launch")),
    "cudarc": Row("cudarc", _cudarc),
    "jax": Row("JAX with `cuda_async`", _python("jax"), (), JAX),
    "cuda-core": Row("cuda.core", _python("cuda_core"), ("--skip", "cuda.core")),
    "cupy": Row("CuPy's `MemoryAsyncPool`", _python("cupy"), ("--skip", "cupy")),
    "torch": Row("PyTorch's `cudaMallocAsync`", _python("torch"), ("--skip", "torch"), TORCH),
}


class Process:
    """One copy of a program, which waits for its turns."""

    def __init__(self, command: Command, variables: dict[str, str]) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def round(self) -> tuple[float, str]:
        assert self._process.stdin and self._process.stdout
        os.write(self._process.stdin.fileno(), b"\n")
        if not (answer := self._process.stdout.readline().split()):
            raise SetupError(self.finish()[-1500:])
        return float(answer[0]), answer[1]

    def finish(self) -> str:
        """Returns what it has written on standard error."""
        if self._process.returncode is None:
            self._process.communicate()
        self._errors.seek(0)
        return self._errors.read()


def compare(row: Row, command: Command) -> list[str]:
    """It fails if the results differ, or if the pool has served nothing."""
    commands = [command, [*RUN, *row.options, *command]] * PROCESSES
    processes = [Process(each, row.variables) for each in commands]
    with ThreadPoolExecutor(len(processes)) as threads:
        try:
            list(threads.map(Process.round, processes))
            turns = [[each.round() for each in processes] for _ in range(WARM_UPS + ROUNDS)]
        finally:
            said = list(threads.map(Process.finish, processes))
    if len({digest for turn in turns for _, digest in turn}) > 1:
        raise SetupError(f"the results differ: {[digest for _, digest in turns[-1]]}")
    if not (served := re.search(r"allocations ([1-9]\d*)", said[1])):
        raise SetupError(f"the pool has served nothing: {said[1]}")
    by_process = zip(*turns[WARM_UPS:], strict=True)
    medians = [statistics.median(time for time, _ in rounds) for rounds in by_process]
    driver, pool = medians[::2], medians[1::2]
    speed = statistics.median(driver) / statistics.median(pool)
    return [row.title, _times(driver), _times(pool), f"{speed:.2f}x", f"{int(served[1]):,}"]


def _times(all_of: list[float]) -> str:
    digits = 3 if max(all_of) < 10 else 1 if max(all_of) < 1000 else 0
    middle, low, high = (
        markdown.number(pick(all_of), digits) for pick in (statistics.median, min, max)
    )
    return f"{middle} ({low} to {high})"


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="bench/drop-in",
        description="Compare programs on the driver alone and under `ebbpool run`, on a GPU.",
    )
    parser.add_argument("--only", choices=ROWS, action="append", help="run only this row")
    parser.add_argument("--bin-dir", type=Path, help="has cudarc_alone, which is otherwise built")
    parser.add_argument("--wheels", type=Path, help="has RMM's wheels, which are otherwise fetched")
    options = parser.parse_args()
    if not shutil.which("nvcc"):
        parser.error("found no nvcc: install a CUDA 13 toolkit")
    rows, failed = [], False
    for name in options.only or ROWS:
        try:
            rows.append(compare(ROWS[name], ROWS[name].command(options)))
            print(*rows[-1], sep="; ", file=sys.stderr)
        except (SetupError, OSError) as error:
            failed = True
            print(f"{name}: {error}", file=sys.stderr)
    header = ["µs", "the driver", "on the pool", "speed", "allocations served"]
    print(markdown.table(header, rows, [machine.describe([])]))
    return int(failed)
