"""The tables about limits and varied sizes, in which ebbpool runs from C, in the peers' harness."""

from collections.abc import Callable, Iterator, Mapping

from . import figures
from .catalog import C_LIBRARY, EBBPOOL, LIMIT_TEXT, Peer
from .figures import clean, geometric_mean, held_over_live, overran, ratio
from .markdown import ABSENT, mean, mean_row, number, table
from .results import Outcome, Results
from .tables import groups_of, peers_in, rows_of, titles

_PASS_TIMES = ("first_pass_ms", "warm_ns_per_op")
_OVERRAN = "‡"


def smallest_limit(results: Results) -> str:
    """Tabulate the first limit of the ladder under which one pass completes."""
    columns = _columns(results, "smallest-limit")
    body = []
    for group, rows in groups_of(results, "smallest-limit").items():
        for name, row in rows.items():
            body.append([name, *(_rung_cell(row.get(who.name, {})) for who in columns)])
        means = (
            geometric_mean(_needed_over_live(row.get(who.name, {})) for row in rows.values())
            for who in columns
        )
        body.append(mean_row(group, (mean(value, 3) for value in means)))
    header = ["smallest limit / peak live", *titles(columns)]
    return table(header, body, _overran_note(results, "smallest-limit"))


def limit(results: Results) -> str:
    """Tabulate the time of a pass under a tight limit, and ebbpool's verified run under it."""
    verified = rows_of(results, "limit")
    timed = groups_of(results, "limit-time")
    columns = _columns(results, "limit-time")
    body = []
    for group, rows in (timed or groups_of(results, "limit")).items():
        for name, row in rows.items():
            cells = [_times_cell(row.get(who.name, {})) for who in columns]
            speedups = (number(figures.pass_speedup(row, key), 2, "x") for key in _PASS_TIMES)
            body.append([name, *cells, *speedups] if timed else [name])
            if verified:
                body[-1].append(_verified_cell(verified.get(name, {}).get(EBBPOOL, {})))
        if timed:
            means = (
                mean(
                    geometric_mean(figures.pass_speedup(row, key) for row in rows.values()), 2, "x"
                )
                for key in _PASS_TIMES
            )
            body.append(mean_row(group, [*[""] * len(columns), *means, *[""] * bool(verified)]))
    header = [f"at {LIMIT_TEXT}"]
    if timed:
        header = [f"ms at {LIMIT_TEXT}: first pass, warm", *titles(columns)]
        header += ["speed-up, first", "speed-up, warm"]
    if verified:
        header.append("pages moved in two verified passes")
    return table(header, body, _overran_note(results, "limit-time"))


def varied(results: Results) -> str:
    """Tabulate memory and time with sizes that change from pass to pass, and work queued."""
    columns = _columns(results, "varied")
    body = []
    for group, rows in groups_of(results, "varied").items():
        for name, row in rows.items():
            ours = row.get(C_LIBRARY.name, {})
            busy = ratio(clean(ours, "busy_looks"), clean(ours, "looks"))
            cells = (_varied_cell(row.get(who.name, {})) for who in columns)
            body.append([name, *cells, ABSENT if busy is None else f"{busy:.0%}"])
        means = []
        for who in columns:
            outcomes = [row.get(who.name, {}) for row in rows.values()]
            held = geometric_mean(held_over_live(each, "driver_held_bytes") for each in outcomes)
            time = geometric_mean(clean(each, "mean_pass_ms") for each in outcomes)
            means.append(f"{held.value:.3f} in {mean(time, 0)}" if held and time else ABSENT)
        body.append(mean_row(group, [*means, ""]))
    header = ["held / peak live, in ms a pass", *titles(columns), "ebbpool's stream was busy"]
    return table(header, body)


LIMIT_TABLES: Mapping[str, Callable[[Results], str]] = {
    "smallest-limit": smallest_limit,
    "limit": limit,
    "varied": varied,
}


def _columns(results: Results, section: str) -> list[Peer]:
    return [C_LIBRARY, *peers_in(results, section)]


def _needed_over_live(outcome: Outcome) -> float | None:
    return ratio(figures.needed_bytes(outcome), outcome.get("peak_live_bytes"))


def _held_mark(outcome: Outcome) -> str:
    if not overran(outcome):
        return ""
    return f" {_OVERRAN} ({outcome['driver_held_bytes'] / outcome['peak_live_bytes']:.3f})"


def _rung_cell(outcome: Outcome) -> str:
    if "thousandths" not in outcome:
        return str(outcome.get("failure", ABSENT))
    rung = f"{outcome['thousandths'] / 1000:.3f}"
    if outcome.get("failure") == "out of memory":
        return f"over {rung}"
    return f"{outcome['failure']} at {rung}" if "failure" in outcome else rung + _held_mark(outcome)


def _times_cell(outcome: Outcome) -> str:
    parts = []
    if "first_pass_ms" in outcome:
        parts.append(number(outcome["first_pass_ms"], 1))
    if "warm_ns_per_op" in outcome:
        parts.append(number(outcome["warm_ns_per_op"] * outcome["ops"] / 1e6, 1))
    if "failure" in outcome:
        parts.append(outcome["failure"])
    return ", ".join(parts or [ABSENT]) + _held_mark(outcome)


def _verified_cell(outcome: Outcome) -> str:
    return str(outcome.get("failure") or number(outcome.get("pages_moved")))


def _varied_cell(outcome: Outcome) -> str:
    if "failure" in outcome or "mean_pass_ms" not in outcome:
        return str(outcome.get("failure", ABSENT))
    held = number(held_over_live(outcome, "driver_held_bytes"), 3)
    return f"{held} in {number(outcome['mean_pass_ms'])}"


def _overran_note(results: Results, section: str) -> Iterator[str]:
    if any(overran(each) for row in rows_of(results, section).values() for each in row.values()):
        yield f"{_OVERRAN} The limit did not bind. The driver saw this much held, over peak live."
