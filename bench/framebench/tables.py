"""Saved rows as Markdown. A row meets its target only if every allocator in it could be judged."""

import math
from collections.abc import Callable, Mapping
from statistics import median

from peerbench.markdown import ABSENT, mebibytes, table

from .catalog import DEFAULT, EXPANDABLE, OURS, OUT_OF_MEMORY
from .measures import LADDER, REPEAT, Row
from .workers import Outcome

_ALLOCATORS = (OURS, DEFAULT, EXPANDABLE)
_UNKNOWN = "unknown"


def _cells(row: Row, show: Callable[[Outcome], str]) -> list[str]:
    return [
        (row[name].get("failure") or show(row[name])) if name in row else ABSENT
        for name in _ALLOCATORS
    ]


def _peers(row: Row) -> list[Outcome]:
    return [outcome for name, outcome in row.items() if name != OURS]


def _verdict(row: Row, is_met: Callable[[], bool]) -> str:
    if "failure" in row[OURS]:
        return "NO"
    if any("failure" in peer for peer in _peers(row)):
        return _UNKNOWN
    return "yes" if is_met() else "NO"


def _time(row: Row) -> list[str]:
    def show(outcome: Outcome) -> str:
        seconds = outcome["seconds"]
        return f"{median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"

    def ratio() -> float:
        best = min(median(peer["seconds"]) for peer in _peers(row))
        return float(median(row[OURS]["seconds"]) / best)

    failed = any("failure" in outcome for outcome in row.values())
    change = ABSENT if failed else f"{ratio() - 1:+.1%}"
    return [*_cells(row, show), change, _verdict(row, lambda: ratio() <= 1.01)]


def _peak(row: Row) -> list[str]:
    verdict = _verdict(row, lambda: row[OURS]["peak_bytes"] < row[DEFAULT]["peak_bytes"])
    return [*_cells(row, lambda outcome: mebibytes(outcome["peak_bytes"])), verdict]


def _results(row: Row) -> list[str]:
    default, again = (row[name].get("digests", {}) for name in (DEFAULT, REPEAT))
    steady = [kind for kind in default if default[kind] == again.get(kind)]

    def differing(outcome: Outcome) -> list[str]:
        return [kind for kind in steady if outcome["digests"].get(kind) != default[kind]]

    def show(outcome: Outcome) -> str:
        if kinds := differing(outcome):
            return "differs: " + ", ".join(kinds)
        return "same" if steady else ABSENT

    verdict = _verdict(row, lambda: not differing(row[OURS])) if steady else _UNKNOWN
    unsteady = [kind for kind in default if kind not in steady]
    return [*_cells(row, show), ", ".join(steady), ", ".join(unsteady), verdict]


def _cap(row: Row) -> list[str]:
    def show(outcome: Outcome) -> str:
        if (multiple := outcome["multiple"]) is None:
            return f"over {LADDER[-1]}x"
        return f"{mebibytes(outcome['live_bytes'] * multiple)} ({multiple}x)"

    def is_met() -> bool:
        best: float = min(peer["multiple"] or math.inf for peer in _peers(row))
        return row[OURS]["multiple"] is not None and row[OURS]["multiple"] <= best

    return [*_cells(row, show), _verdict(row, is_met)]


def _phases(row: Row) -> list[str]:
    lacking = all(peer.get("failure") == OUT_OF_MEMORY for peer in _peers(row))
    verdict = "NO" if "failure" in row[OURS] else "yes" if lacking else _UNKNOWN
    return [*_cells(row, lambda _: "completes"), verdict]


def _idle(row: Row) -> list[str]:
    def show(outcome: Outcome) -> str:
        kept = f"{mebibytes(outcome['kept_bytes'])} MiB after {outcome['waited_seconds']:.1f} s"
        return f"{kept}: {outcome['second'].get('failure', 'completes')}"

    return [*_cells(row, show), _verdict(row, lambda: "failure" not in row[OURS]["second"])]


_TABLES: list[tuple[str, str, list[str], Callable[[Row], list[str]]]] = [
    (
        "results",
        "Results, against the default allocator's",
        ["compared", "never repeats"],
        _results,
    ),
    ("time", "Wall time in seconds: the median, and the range", ["against the best"], _time),
    ("time", "Peak device memory in MiB, with the context", [], _peak),
    ("cap", "The smallest cap that completes, in MiB and times peak live", [], _cap),
    ("phases", "CuPy and PyTorch in turn, each with 60% of the device", [], _phases),
    ("idle", "What an idle process keeps, and how a second one fares", [], _idle),
]


def render(rows: Mapping[str, Row]) -> str:
    """Return a table for each measure that has rows."""
    parts = []
    for measure, title, extra, cells in _TABLES:
        body = [
            [name.partition("/")[2], *cells(row)]
            for name, row in rows.items()
            if name.startswith(f"{measure}/")
        ]
        if body:
            parts += [f"### {title}", table(["program", *_ALLOCATORS, *extra, "target met"], body)]
    return "\n\n".join(parts)
