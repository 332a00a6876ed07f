"""One comparison from start to end. Everything is built first, and then one program runs at a time.

ebbpool goes before the peers, so that a run that is stopped early has its figures.
"""

import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import build, machine
from .catalog import (
    C_LIBRARY,
    EBBPOOL,
    GRID,
    IMMEDIATE,
    LIMIT,
    RELEASE,
    RELEASE_STEPS,
    THRASHED,
    TRACES,
    Peer,
    Row,
)
from .commands import SetupError, output_of
from .ebbpool_runs import Ebbpool, grid_cell
from .libraries import find_libraries
from .peer_runs import NOT_RUN, run_peer
from .results import Outcome, Results, Section, failure, save

_STARTED = time.monotonic()


@dataclass(frozen=True)
class Plan:
    """What to run, and for how long at most."""

    sections: Sequence[str]
    peers: Sequence[Peer]
    cap_s: float
    timeout_s: float

    def peer_rows(self) -> list[Row]:
        """Return the rows that the peers run."""
        rows = (*TRACES, *GRID, *RELEASE) if self.peers else ()
        return [row for row in rows if row.section in self.sections]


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
    needed = sorted({peer.program for peer in plan.peers}) if plan.peer_rows() else []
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
    with tempfile.TemporaryDirectory() as folder:
        files = _export(programs.rust.export, plan.peer_rows(), Path(folder))
        ebbpool = Ebbpool(programs.rust.ebbpool, programs.rust.giving_back, plan.timeout_s)
        _measure_ebbpool(plan, ebbpool, recorder)
        for peer in plan.peers if files else ():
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
        if "failure" in outcome:
            news = f"{outcome['failure']}: {outcome['detail']}"
        elif outcome.get("warm_ns_per_op"):
            news = f"{outcome['warm_ns_per_op']:,.0f} ns"
        else:
            news = "done"
        progress(f"{section} {row} {column}: {news}")


def _export(export: Path, rows: Sequence[Row], folder: Path) -> dict[Row, Path]:
    files = {row: folder / f"{row.name.replace(':', '-')}.ops" for row in rows}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda row: output_of([export, row.log or row.name, files[row]]), rows))
    return files


def _measure_ebbpool(plan: Plan, ebbpool: Ebbpool, recorder: _Recorder) -> None:
    if "traces" in plan.sections:
        for row in TRACES:
            recorder.record("traces", row.name, EBBPOOL, ebbpool.replay(row))
    if "limit" in plan.sections:
        for row in TRACES:
            outcome = ebbpool.replay(row, "--limit", LIMIT, "--verify", "--passes", "2")
            recorder.record("limit", row.name, EBBPOOL, outcome)
    if "grid" in plan.sections or "scaling" in plan.sections:
        progress("ebbpool bench")
        _record_bench(plan, ebbpool.bench(), recorder)
    _measure_giving_back(plan, ebbpool, recorder)


def _measure_giving_back(plan: Plan, ebbpool: Ebbpool, recorder: _Recorder) -> None:
    if "release" in plan.sections:
        for row in RELEASE:
            for step in RELEASE_STEPS:
                outcome = ebbpool.replay(row, "--passes", "1", "--verify", "--then", step)
                recorder.record("release", row.name, f"{EBBPOOL} {step}", outcome)
    if "switches" in plan.sections:
        for row in (*TRACES, *GRID):
            recorder.record("switches", row.name, EBBPOOL, ebbpool.switches(row))
    if "thrashing" in plan.sections:
        for row in THRASHED:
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
    files: Mapping[Row, Path],
    recorder: _Recorder,
) -> None:
    # Between two events lie at most one pass and one round of frees, of ten caps each.
    patience_s = 15 + 20 * plan.cap_s
    modes = {
        "speed": [row for row in files if row.section != "release"],
        "release": [row for row in files if row.section == "release" and peer.in_release_section],
    }
    for mode, rows in modes.items():
        if isinstance(program, SetupError):
            outcomes = iter([failure(NOT_RUN, f"{peer.program}.cpp did not build")] * len(rows))
        else:
            command = [str(program), peer.name, mode, str(plan.cap_s)]
            outcomes = run_peer(command, peer.environment, [files[row] for row in rows], patience_s)
        # Being strict also waits for the process to end, before the next one starts.
        for row, outcome in zip(rows, outcomes, strict=True):
            recorder.record(row.section, row.name, peer.name, outcome)
