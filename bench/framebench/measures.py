"""Each kind of row. A run that is timed or gauged has the device to itself."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from . import digests
from .catalog import DEFAULT, OUT_OF_MEMORY, Program
from .gauge import Gauge, peak_during
from .workers import Outcome, Worker

# Outcomes by allocator.
Row = dict[str, Outcome]

REPEAT = "default again"
_LARGEST_BATCH = 127


@dataclass
class Bench:
    # Starts a worker on an allocator, with these variables. Whoever made it closes them all.
    start: Callable[[Program, str, Mapping[str, str]], Worker]
    gauge: Gauge
    rounds: int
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


def largest_batch(bench: Bench, program: Program) -> Row:
    """It assumes that whatever trains with one batch does so with a smaller one."""
    workers = {name: bench.start(program, name, {}) for name in program.allocators}
    return {name: _bisect(worker) for name, worker in workers.items()}


def _bisect(worker: Worker) -> Outcome:
    fits, fails = 0, _LARGEST_BATCH + 1
    while fails - fits > 1:
        outcome = worker.run(batch=(batch := (fits + fails) // 2))
        if outcome.get("failure", OUT_OF_MEMORY) != OUT_OF_MEMORY:
            break
        fits, fails = (fits, batch) if "failure" in outcome else (batch, fails)
    else:
        outcome = {"batch": fits if fits < _LARGEST_BATCH else f"{fits} or more"}
    worker.close()
    return outcome


def _once(worker: Worker, **request: object) -> Outcome:
    outcome = worker.run(**request)
    worker.close()
    return outcome


MEASURES = {"time": wall_time, "results": results, "batch": largest_batch}
