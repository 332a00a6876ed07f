"""For each measure, how often some peer does better than ebbpool, and by how much at most."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .catalog import C_LIBRARY, EBBPOOL, LIMIT_TEXT, PEERS, SPEED_SECTIONS
from .figures import most_held_over_live, needed_bytes, ratio, was_cut
from .load_tables import case_title
from .markdown import table
from .results import Outcome, Results
from .tables import rows_of

Cost = Callable[[Outcome], float | None]


@dataclass(frozen=True)
class _Contest:
    """One figure of one table, in a form where less is better."""

    title: str
    sections: Sequence[str]
    ours: str
    cost: Cost
    # The count of operations that falls short if a peer's figure is for part of the row.
    counted: str = ""


def _key(key: str) -> Cost:
    return lambda outcome: outcome.get(key)


def _time_of_one(outcome: Outcome) -> float | None:
    return ratio(1, outcome.get("ops_per_s"))


def _if_whole(key: str) -> Cost:
    return lambda outcome: None if "failure" in outcome else outcome.get(key)


_C = C_LIBRARY.name
_CONTESTS = (
    _Contest("warm time", SPEED_SECTIONS, EBBPOOL, _key("warm_ns_per_op"), "warm_ops"),
    _Contest("warm time from C", SPEED_SECTIONS, _C, _key("warm_ns_per_op"), "warm_ops"),
    _Contest("first pass", SPEED_SECTIONS, EBBPOOL, _key("first_pass_ms"), "first_pass_ops"),
    _Contest("memory held", SPEED_SECTIONS, EBBPOOL, most_held_over_live, "first_pass_ops"),
    _Contest("smallest limit", ["smallest-limit"], _C, needed_bytes),
    _Contest(f"first pass at {LIMIT_TEXT}", ["limit-time"], _C, _key("first_pass_ms")),
    _Contest(f"warm pass at {LIMIT_TEXT}", ["limit-time"], _C, _key("warm_ns_per_op")),
    _Contest("memory held with varied sizes", ["varied"], _C, most_held_over_live),
    _Contest("time with varied sizes", ["varied"], _C, _if_whole("mean_pass_ms")),
    _Contest("threads", ["threads"], EBBPOOL, _time_of_one),
    _Contest("threads from C", ["threads"], _C, _time_of_one),
    _Contest("held after a trim", ["release"], f"{EBBPOOL} trim", _key("end_held_bytes")),
)


def losses(results: Results) -> str:
    """Tabulate the rows lost by each measure, and the worst: ebbpool's cost over the peer's."""
    body = []
    for contest in _CONTESTS:
        every = rows_of(results, *contest.sections)
        rows = {
            name: row
            for name, row in every.items()
            if contest.ours in row and any(peer.name in row for peer in PEERS)
        }
        if rows:
            lost = list(_lost(contest, rows))
            _, worst = max(lost, default=(0, ""))
            body.append([contest.title, f"{len(lost)} of {len(rows)}", worst])
    return table(["measure", "rows where a peer is better", "the largest gap"], body)


def _lost(
    contest: _Contest, rows: Mapping[str, Mapping[str, Outcome]]
) -> Iterator[tuple[float, str]]:
    for name, row in rows.items():
        costs = [(contest.cost(row[peer.name]), peer) for peer in PEERS if peer.name in row]
        known = [(cost, peer) for cost, peer in costs if cost is not None]
        if not known:
            continue
        best, peer = min(known, key=lambda pair: pair[0])
        ours = None if "failure" in row[contest.ours] else contest.cost(row[contest.ours])
        if ours is not None and ours <= best:
            continue
        title = case_title(name) if "threads" in contest.sections else name
        mark = " (its pass was cut short)" if was_cut(row[peer.name], contest.counted) else ""
        gap = ratio(ours, best) or math.inf
        yield gap, f"{_margin(ours, best)}: {peer.title} on {title}{mark}"


def _margin(ours: float | None, best: float) -> str:
    if ours is None:
        return "ebbpool failed"
    if best <= 0:
        return "against none"
    # Enough digits that a narrow loss does not read as a tie.
    digits = min(max(1, 1 - math.floor(math.log10(ours / best - 1))), 3)
    return f"{ours / best:.{digits}f}x"
