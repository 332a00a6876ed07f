"""Each kind of row. A run that is timed or gauged has the device to itself."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from . import digests
from .catalog import DEFAULT, OURS, OUT_OF_MEMORY, Program
from .gauge import Gauge, peak_during
from .workers import Outcome, Worker

# Outcomes by allocator.
Row = dict[str, Outcome]

REPEAT = "default again"

# Caps, as multiples of peak live bytes. A library may get by on less with smaller workspaces.
LADDER = (0.95, 1.0, 1.005, 1.01, 1.02, 1.035, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.5, 2.0, 3.0)
TRIALS = len(LADDER).bit_length()

_IDLE_POLL_SECONDS = 0.25


@dataclass
class Bench:
    # Starts a worker on an allocator, with these variables. Whoever made it closes them all.
    start: Callable[[Program, str, Mapping[str, str]], Worker]
    gauge: Gauge
    rounds: int
    idle_seconds: float
    sleep: Callable[[float], None] = time.sleep
    side_by_side: bool = False

    def untimed(self, jobs: Mapping[str, Callable[[], Outcome]]) -> Row:
        with ThreadPoolExecutor(len(jobs) if self.side_by_side else 1) as threads:
            return dict(zip(jobs, threads.map(lambda job: job(), jobs.values()), strict=True))


def wall_time(bench: Bench, program: Program) -> Row:
    """A first run loads and builds all that the timed ones need."""
    workers = {name: bench.start(program, name, {}) for name in program.allocators}
    row: Row = {}
    for name, first in bench.untimed({name: one.run for name, one in workers.items()}).items():
        row[name] = first if "failure" in first else {"seconds": []}
    names = list(workers)
    for turn in range(bench.rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if "failure" in row[name]:
                workers[name].close()
                continue
            if turn == 0:
                outcome, row[name]["peak_bytes"] = peak_during(bench.gauge, workers[name].run)
            else:
                outcome = workers[name].run()
            if "failure" in outcome:
                row[name] = outcome
                workers[name].close()
            else:
                row[name]["seconds"].append(outcome["seconds"])
    # What a process keeps between runs, such as its context, shows when it ends.
    for name, worker in workers.items():
        before = bench.gauge.used_bytes()
        worker.close()
        if "failure" not in row[name]:
            row[name]["peak_bytes"] += before - bench.gauge.used_bytes()
    return row


def results(bench: Bench, program: Program) -> Row:
    """The default allocator runs twice, which shows the results that never repeat anyway."""
    allocators = {name: name for name in program.allocators} | {REPEAT: DEFAULT}
    workers = {name: bench.start(program, on, digests.VARIABLES) for name, on in allocators.items()}
    return bench.untimed({name: partial(_once, one, digest=True) for name, one in workers.items()})


def smallest_cap(bench: Bench, program: Program) -> Row:
    """Bisects the ladder with each allocator's own limit, in a fresh process for each trial."""
    probe = bench.start(program, DEFAULT, {})
    workers = {
        name: [bench.start(program, name, {}) for _ in range(TRIALS)] for name in program.allocators
    }
    uncapped = _once(probe, live=True)
    if "failure" in uncapped:
        return dict.fromkeys(workers, uncapped)
    live = uncapped["live_bytes"]
    return bench.untimed({name: partial(_bisect, fresh, live) for name, fresh in workers.items()})


def _bisect(fresh: list[Worker], live_bytes: int) -> Outcome:
    low, high, trials = 0, len(LADDER), []
    while low < high:
        middle = (low + high) // 2
        outcome = _once(fresh.pop(), cap=int(live_bytes * LADDER[middle]))
        if outcome.get("failure", OUT_OF_MEMORY) != OUT_OF_MEMORY:
            return outcome
        trials.append([LADDER[middle], "failure" not in outcome])
        low, high = (middle + 1, high) if "failure" in outcome else (low, middle)
    multiple = LADDER[low] if low < len(LADDER) else None
    return {"live_bytes": live_bytes, "multiple": multiple, "trials": trials}


def phases(bench: Bench, program: Program) -> Row:
    workers = {name: bench.start(program, name, {}) for name in program.allocators}
    return {name: _once(worker) for name, worker in workers.items()}


def idle(bench: Bench, program: Program) -> Row:
    """After a burst in one process, a second on the default allocator tries the same."""
    pairs = {
        name: (bench.start(program, name, {}), bench.start(program, DEFAULT, {}))
        for name in program.allocators
    }
    row: Row = {}
    patience = bench.idle_seconds
    for name, (first, second) in pairs.items():
        before = bench.gauge.used_bytes()
        row[name], peak = peak_during(bench.gauge, partial(first.run, keep=True))
        if "failure" not in row[name]:
            waited = 0.0
            while (kept := bench.gauge.used_bytes() - before) > peak / 10 and waited < patience:
                bench.sleep(_IDLE_POLL_SECONDS)
                waited += _IDLE_POLL_SECONDS
            row[name] = {"kept_bytes": kept, "waited_seconds": waited, "second": _once(second)}
            if name == OURS:
                # The others get at least as long as ours took.
                patience = min(patience, waited + 5)
        first.close()
    return row


def _once(worker: Worker, **request: object) -> Outcome:
    outcome = worker.run(**request)
    worker.close()
    return outcome


MEASURES = {
    "time": wall_time,
    "results": results,
    "cap": smallest_cap,
    "phases": phases,
    "idle": idle,
}
