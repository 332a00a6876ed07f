"""What a run is asked to measure, and the tasks for cpp/harness.hpp that follow from that."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import catalog
from .catalog import C_LIBRARY, EVERY_TRACE, GRID, HARNESS_SECTIONS, PEERS, Peer, Row


@dataclass(frozen=True)
class Operations:
    """A file for the `export` example to write: a row, and that program's flags."""

    row: Row
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Task:
    """One row of one section, in one of the harness's modes."""

    section: str
    name: str
    operations: Operations
    mode: str
    numbers: tuple[int, ...] = ()

    def argument(self, file: Path) -> str:
        """Return it as cpp/job.hpp reads it."""
        return f"{self.mode}:{','.join(map(str, self.numbers))}:{file}"


@dataclass(frozen=True)
class Plan:
    """What to run, and for how long at most."""

    sections: Collection[str]
    peer_names: Collection[str]
    trace_names: Collection[str]
    cap_s: float
    timeout_s: float
    latency_s: float

    def traces(self, rows: Iterable[Row] = EVERY_TRACE) -> list[Row]:
        """Return those of `rows` that were asked for. A workload always is."""
        return [row for row in rows if row.log is None or row.name in self.trace_names]

    def peers(self) -> list[Peer]:
        """Return the programs in the harness that have something to do, ebbpool's first."""
        return [peer for peer in (C_LIBRARY, *PEERS) if self.tasks(peer)]

    def tasks(self, peer: Peer) -> list[Task]:
        """Return what `peer` runs, in order."""
        sections = set(self.sections) - set(peer.left_out_of)
        if peer.name not in self.peer_names:
            sections &= set(HARNESS_SECTIONS if peer == C_LIBRARY else ())
        return [task for task in _every_task(self.traces()) if task.section in sections]


def _every_task(traces: Sequence[Row]) -> Iterator[Task]:
    for row in (*traces, *GRID):
        yield Task(row.section, row.name, Operations(row), "speed")
    for row in catalog.RELEASE:
        yield Task("release", row.name, Operations(row), "release")
    for row in traces:
        yield Task("smallest-limit", row.name, Operations(row), "ladder", catalog.LADDER)
    for row in traces:
        yield Task("limit-time", row.name, Operations(row), "limited", (catalog.LIMIT,))
    for row in traces:
        varied = Operations(row, ("--passes", str(catalog.VARIED_PASSES), "--vary"))
        most_mib = 0 if row.name in catalog.SEVERAL_STREAMS else catalog.VARIED_SET_MIB
        yield Task("varied", row.name, varied, "busy", (catalog.VARIED_PASSES, most_mib))
    repeatable = Operations(catalog.THREAD_WORKLOAD, ("--passes", "1"))
    for case in catalog.THREAD_CASES:
        kind, _, threads = case.partition(":")
        yield Task("threads", case, repeatable, kind, (int(threads),))
