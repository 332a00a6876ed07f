"""Saved rows as Markdown: the tables, and the README's sentences that sum them up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

from peerbench.markdown import ABSENT, mebibytes, table

from .catalog import DEFAULT, EXPANDABLE, OURS
from .measures import REPEAT, Row
from .workers import Outcome

_ALLOCATORS = (OURS, DEFAULT, EXPANDABLE)


def _cells(row: Row, show: Callable[[Outcome], str]) -> list[str]:
    return [
        (row[name].get("failure") or show(row[name])) if name in row else ABSENT
        for name in _ALLOCATORS
    ]


def _seconds(outcome: Outcome) -> float:
    return float(median(outcome["seconds"]))


def _time(row: Row) -> list[str]:
    def show(outcome: Outcome) -> str:
        seconds = outcome["seconds"]
        return f"{median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"

    if any("failure" in outcome for outcome in row.values()):
        return [*_cells(row, show), ABSENT]
    best = min(_seconds(outcome) for name, outcome in row.items() if name != OURS)
    return [*_cells(row, show), f"{_seconds(row[OURS]) / best - 1:+.1%}"]


def _peak(row: Row) -> list[str]:
    return _cells(row, lambda outcome: mebibytes(outcome["peak_bytes"]))


def _batch(row: Row) -> list[str]:
    return _cells(row, lambda outcome: str(outcome["batch"]))


def _results(row: Row) -> list[str]:
    default, again = (row[name].get("digests", {}) for name in (DEFAULT, REPEAT))
    steady = [kind for kind in default if default[kind] == again.get(kind)]

    def show(outcome: Outcome) -> str:
        if kinds := [kind for kind in steady if outcome["digests"].get(kind) != default[kind]]:
            return "differs: " + ", ".join(kinds)
        return "same" if steady else ABSENT

    unsteady = [kind for kind in default if kind not in steady]
    return [*_cells(row, show), ", ".join(steady), ", ".join(unsteady)]


@dataclass(frozen=True)
class _Table:
    measure: str
    title: str
    more_columns: tuple[str, ...]
    cells: Callable[[Row], list[str]]


_TABLES = {
    "time": _Table("time", "seconds: median (range)", ("against the best",), _time),
    "peak": _Table("time", "peak device memory, MiB", (), _peak),
    "batch": _Table("batch", "largest batch that trains", (), _batch),
    "results": _Table(
        "results", "results, against the default's", ("compared", "never repeats"), _results
    ),
}


def draw(name: str, rows: Mapping[str, Row]) -> str:
    """Return one table, or "" if its measure has no rows."""
    kind = _TABLES[name]
    body = [
        [key.partition("/")[2], *kind.cells(row)]
        for key, row in rows.items()
        if key.startswith(f"{kind.measure}/")
    ]
    return table([kind.title, *_ALLOCATORS, *kind.more_columns], body)


def render(rows: Mapping[str, Row]) -> str:
    """Return every table that has rows."""
    return "\n\n".join(filter(None, (draw(name, rows) for name in _TABLES)))


def summary(rows: Mapping[str, Row], devices: str) -> dict[str, str]:
    """The README's sentences, by region: time and memory against each peer, and the batch."""
    timed = [row for name, row in rows.items() if name.startswith("time/")]
    pytorch = [row for row in timed if EXPANDABLE in row]
    cupy = [row for row in timed if EXPANDABLE not in row]
    headline = _against(pytorch, DEFAULT, "PyTorch's own allocator", f"programs on an {devices}")
    sentences = [
        _against(pytorch, EXPANDABLE, "`expandable_segments:True`", "PyTorch programs"),
        _against(cupy, DEFAULT, "CuPy's own pool", "programs"),
    ]
    for row in (row for name, row in rows.items() if name.startswith("batch/")):
        ours, default, expandable = _batch(row)
        sentences.append(
            f"The largest batch of GPT-2 that trains on the whole GPU is {ours}, against "
            f"{default} by default and {expandable} with expandable segments."
        )
    return {"pytorch": headline, "programs": " ".join(filter(None, sentences))}


def _against(timed: list[Row], peer: str, peers_name: str, programs: str) -> str:
    pairs = [(row[OURS], row[peer]) for row in timed if peer in row]
    done = [pair for pair in pairs if not any("failure" in outcome for outcome in pair)]
    if not done:
        return ""
    peaks = [ours["peak_bytes"] / theirs["peak_bytes"] for ours, theirs in done]
    times = [_seconds(ours) / _seconds(theirs) for ours, theirs in done]
    sentence = (
        f"Against {peers_name}, {len(done)} {programs} use {_range(peaks)} memory at their peak, "
        f"and take {_range(times)} time."
    )
    failed = len(pairs) - len(done)
    return f"{sentence} {failed} more failed on one of the two." if failed else sentence


def _range(ratios: list[float]) -> str:
    low, high = (round(100 * (pick(ratios) - 1)) for pick in (min, max))
    if low == high:
        return f"{abs(low)}% {'more' if low > 0 else 'less'}"
    if high <= 0:
        return f"{-high}% to {-low}% less"
    if low >= 0:
        return f"{low}% to {high}% more"
    return f"from {-low}% less to {high}% more"
