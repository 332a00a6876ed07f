"""One comparison from start to end. Everything is built first, and then one program runs at a time.

ebbpool goes before the peers, so that a run that is stopped early has its figures.
"""

import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import build, machine
from .catalog import (
    C_LIBRARY,
    EBBPOOL,
    GRID,
    IMMEDIATE,
    LIMIT_TEXT,
    RELEASE,
    RELEASE_STEPS,
    THRASHED,
    THREAD_CASES,
    THREAD_CONTROLS,
    TRACES,
    Peer,
)
from .commands import SetupError, output_of
from .ebbpool_runs import Ebbpool, grid_cell
from .libraries import find_libraries
from .peer_runs import NOT_RUN, run_peer
from .plan import Operations, Plan
from .results import Outcome, Results, Section, failure, save

_STARTED = time.monotonic()


@dataclass(frozen=True)
class Programs:
    """Everything that is run, and the versions of the libraries in it."""

    rust: build.RustPrograms
    peers: Mapping[str, Path | SetupError]
    versions: Sequence[str]


def progress(message: str) -> None:
    """Print a line at once, with the time since the start."""
    print(f"[{time.monotonic() - _STARTED:5.1f} s] {message}", flush=True)


def prepare(plan: Plan, bin_dir: Path | None, wheels: Path | None, work: Path) -> Programs:
    """Build what the plan needs, and no more."""
    progress("building")
    needed = sorted({peer.program for peer in plan.peers()})
    libraries = find_libraries(needed, wheels, work)
    rust = build.rust_programs(bin_dir)
    versions = sorted({library.version for each in libraries.values() for library in each})
    if C_LIBRARY.program in libraries:
        libraries[C_LIBRARY.program].append(build.c_library(bin_dir))
    peers = build.peer_programs(libraries, work)
    for name, program in peers.items():
        progress(f"{name}: {program if isinstance(program, SetupError) else 'built'}")
    return Programs(rust, peers, versions)


def measure(plan: Plan, programs: Programs, path: Path) -> Results:
    """Run the plan, saving the results to `path` after every row."""
    recorder = _Recorder(path, machine.describe(programs.versions), plan.cap_s)
    wanted = {task.operations for peer in plan.peers() for task in plan.tasks(peer)}
    with tempfile.TemporaryDirectory() as folder:
        files = _export(programs.rust.export, wanted, Path(folder), plan.timeout_s)
        ebbpool = Ebbpool(programs.rust.ebbpool, programs.rust.measure, plan.timeout_s)
        _measure_speed(plan, ebbpool, recorder)
        _measure_extremes(plan, ebbpool, recorder)
        _measure_giving_back(plan, ebbpool, recorder)
        for peer in plan.peers():
            _measure_peer(plan, peer, programs.peers[peer.program], files, recorder)
    return recorder.results


class _Recorder:
    def __init__(self, path: Path, machine_line: str, cap_s: float) -> None:
        self.results: Results = {}
        self._path = path
        self._machine = machine_line
        self._cap_s = cap_s

    def record(self, section: str, row: str, column: str, outcome: Outcome) -> None:
        rows = self.results.setdefault(section, Section(self._machine, self._cap_s)).rows
        rows.setdefault(row, {})[column] = outcome
        save(self.results, self._path)
        progress(f"{section} {row} {column}: {_news(outcome)}")


def _news(outcome: Outcome) -> str:
    if "failure" in outcome:
        return f"{outcome['failure']}: {outcome['detail']}"
    if "thousandths" in outcome:
        return f"{outcome['thousandths'] / 1000:g}x"
    if "ops_per_s" in outcome:
        return f"{outcome['ops_per_s'] / 1e6:,.2f} million a second"
    if outcome.get("warm_ns_per_op"):
        return f"{outcome['warm_ns_per_op']:,.0f} ns"
    return "done"


def _export(
    export: Path, wanted: Collection[Operations], folder: Path, timeout_s: float
) -> dict[Operations, Path]:
    files = {operations: folder / f"{index}.ops" for index, operations in enumerate(wanted)}

    def write(each: Operations) -> None:
        output_of([export, each.row.source, files[each], *each.flags], timeout_s=timeout_s)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, wanted))
    return files


def _measure_speed(plan: Plan, ebbpool: Ebbpool, recorder: _Recorder) -> None:
    for row in plan.traces():
        if row.section in plan.sections:
            recorder.record(row.section, row.name, EBBPOOL, ebbpool.replay(row))
    if "grid" in plan.sections or "scaling" in plan.sections:
        progress("ebbpool bench")
        _record_bench(plan, ebbpool.bench(), recorder)


def _measure_extremes(plan: Plan, ebbpool: Ebbpool, recorder: _Recorder) -> None:
    rows = plan.traces()
    if "limit" in plan.sections:
        for row in rows:
            outcome = ebbpool.replay(row, "--limit", LIMIT_TEXT, "--verify", "--passes", "2")
            recorder.record("limit", row.name, EBBPOOL, outcome)
    if "threads" in plan.sections:
        cases = (*THREAD_CASES, *THREAD_CONTROLS)
        for case, outcome in zip(cases, ebbpool.threads(cases), strict=True):
            recorder.record("threads", case, EBBPOOL, outcome)
    if "latency" in plan.sections:
        for row, outcome in zip(rows, ebbpool.latency(rows, plan.latency_s), strict=True):
            recorder.record("latency", row.name, EBBPOOL, outcome)
    if "copy" in plan.sections:
        recorder.record("copy", "copy", EBBPOOL, ebbpool.copy())


def _measure_giving_back(plan: Plan, ebbpool: Ebbpool, recorder: _Recorder) -> None:
    if "release" in plan.sections:
        for row in RELEASE:
            for step in RELEASE_STEPS:
                outcome = ebbpool.replay(row, "--passes", "1", "--verify", "--then", step)
                recorder.record("release", row.name, f"{EBBPOOL} {step}", outcome)
    if "switches" in plan.sections:
        for row in plan.traces((*TRACES, *GRID)):
            recorder.record("switches", row.name, EBBPOOL, ebbpool.switches(row))
    if "thrashing" in plan.sections:
        for row in plan.traces(THRASHED):
            for who, policy in ((EBBPOOL, "auto"), (IMMEDIATE, "immediate")):
                outcome = ebbpool.replay(row, "--release", policy, "--passes", "2")
                recorder.record("thrashing", row.name, who, outcome)
    if "burst" in plan.sections:
        recorder.record("burst", "burst", EBBPOOL, ebbpool.burst())


def _record_bench(plan: Plan, bench: Outcome, recorder: _Recorder) -> None:
    if "grid" in plan.sections:
        for row in GRID:
            recorder.record("grid", row.name, EBBPOOL, grid_cell(bench, row))
    if "scaling" in plan.sections:
        scaling = {key: value for key, value in bench.items() if key != "grid"}
        recorder.record("scaling", "bench", EBBPOOL, scaling)


def _measure_peer(
    plan: Plan,
    peer: Peer,
    program: Path | SetupError,
    files: Mapping[Operations, Path],
    recorder: _Recorder,
) -> None:
    # Between two events lie at most one pass and one round of frees, of ten caps each.
    patience_s = 15 + 20 * plan.cap_s
    tasks = plan.tasks(peer)
    if isinstance(program, SetupError):
        outcomes = iter([failure(NOT_RUN, f"{peer.program}.cpp did not build")] * len(tasks))
    else:
        command = [str(program), peer.name, str(plan.cap_s)]
        arguments = [task.argument(files[task.operations]) for task in tasks]
        outcomes = run_peer(command, peer.environment, arguments, patience_s)
    # Being strict also waits for the process to end, before the next one starts.
    for task, outcome in zip(tasks, outcomes, strict=True):
        recorder.record(task.section, task.name, peer.name, outcome)
