"""Every row of every table in which some peer does better than ebbpool."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .catalog import C_LIBRARY, EBBPOOL, LIMIT_TEXT, PEERS, SPEED_SECTIONS
from .figures import most_held_over_live, needed_bytes, ratio, was_cut
from .load_tables import case_title
from .results import Outcome, Results
from .tables import peers_in, rows_of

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
    _Contest("Warm time", SPEED_SECTIONS, EBBPOOL, _key("warm_ns_per_op"), "warm_ops"),
    _Contest("Warm time from C", SPEED_SECTIONS, _C, _key("warm_ns_per_op"), "warm_ops"),
    _Contest("First pass", SPEED_SECTIONS, EBBPOOL, _key("first_pass_ms"), "first_pass_ops"),
    _Contest("Memory held", SPEED_SECTIONS, EBBPOOL, most_held_over_live, "first_pass_ops"),
    _Contest("Smallest limit", ["smallest-limit"], _C, needed_bytes),
    _Contest(f"First pass at {LIMIT_TEXT}", ["limit-time"], _C, _key("first_pass_ms")),
    _Contest(f"Warm pass at {LIMIT_TEXT}", ["limit-time"], _C, _key("warm_ns_per_op")),
    _Contest("Memory held with varied sizes", ["varied"], _C, most_held_over_live),
    _Contest("Time with varied sizes", ["varied"], _C, _if_whole("mean_pass_ms")),
    _Contest("Threads", ["threads"], EBBPOOL, _time_of_one),
    _Contest("Threads from C", ["threads"], _C, _time_of_one),
    _Contest("Held after a trim", ["release"], f"{EBBPOOL} trim", _key("end_held_bytes")),
)


def losses(results: Results) -> str:
    """List them by table, each under its best peer, with ebbpool's cost over that peer's."""
    lines, unbeaten = [], []
    for contest in _CONTESTS:
        every = rows_of(results, *contest.sections)
        rows = {name: row for name, row in every.items() if contest.ours in row}
        if not rows or not peers_in(results, *contest.sections):
            continue
        by_peer: dict[str, list[str]] = {}
        for peer, text in _lost(contest, rows):
            by_peer.setdefault(peer, []).append(text)
        if by_peer:
            listed = " ".join(f"{peer}: {'; '.join(texts)}." for peer, texts in by_peer.items())
            lines.append(f"- **{contest.title}.** {listed}")
        else:
            unbeaten.append(contest.title[0].lower() + contest.title[1:])
    if unbeaten:
        lines.append(f"- **No peer wins** in: {'; '.join(unbeaten)}.")
    return "\n".join(lines)


def _lost(
    contest: _Contest, rows: Mapping[str, Mapping[str, Outcome]]
) -> Iterator[tuple[str, str]]:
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
        mark = " †" if was_cut(row[peer.name], contest.counted) else ""
        yield peer.title, f"{title} {_margin(ours, best)}{mark}"


def _margin(ours: float | None, best: float) -> str:
    if ours is None:
        return "(ebbpool failed)"
    if best <= 0:
        return "(against none)"
    # Enough digits that a narrow loss does not read as a tie.
    digits = min(max(1, 1 - math.floor(math.log10(ours / best - 1))), 3)
    return f"{ours / best:.{digits}f}x"
