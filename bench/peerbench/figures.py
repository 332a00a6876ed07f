"""Ratios derived from outcomes. Wherever there is a choice, it goes against ebbpool."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .catalog import C_LIBRARY, EBBPOOL
from .results import Outcome

# The peers that grow page by page, as ebbpool does.
PAGED_PEERS = ("cuda-async", "torch-expandable")


@dataclass(frozen=True)
class Mean:
    """A geometric mean, over the `counted` rows out of `rows` that had a figure."""

    value: float
    counted: int
    rows: int


def geometric_mean(values: Iterable[float | None]) -> Mean | None:
    """Return the mean of the figures that are there, or None if there are none."""
    every = list(values)
    present = [value for value in every if value is not None and value > 0]
    return Mean(statistics.geometric_mean(present), len(present), len(every)) if present else None


def clean(outcome: Outcome, key: str) -> float | None:
    """Return a figure only if nothing went wrong in the run that gave it."""
    value = None if "failure" in outcome else outcome.get(key)
    return None if value is None else float(value)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    """Divide, if both figures are there."""
    return numerator / denominator if numerator is not None and denominator else None


def was_cut(outcome: Outcome, key: str) -> bool:
    """Say whether the count of operations under `key` falls short of the whole row."""
    return key in outcome and outcome[key] < outcome["ops"]


def speedup(row: Mapping[str, Outcome], ours: str = EBBPOOL) -> float | None:
    """Return the fastest peer's warm time over that of `ours`: ebbpool, or its C library.

    A peer counts with any warm figure that it has, even if it was cut short or failed later.
    Ours counts only with the whole row.
    """
    if was_cut(row.get(ours, {}), "warm_ops"):
        return None
    peers = (outcome for name, outcome in row.items() if name not in (EBBPOOL, C_LIBRARY.name))
    fastest = min((o["warm_ns_per_op"] for o in peers if "warm_ns_per_op" in o), default=None)
    return ratio(fastest, clean(row.get(ours, {}), "warm_ns_per_op"))


def first_pass_speedup(row: Mapping[str, Outcome]) -> float | None:
    """Return the faster paged peer's first pass over ebbpool's. A cut pass counts as it stands."""
    peers = (row.get(name, {}) for name in PAGED_PEERS)
    fastest = min((o["first_pass_ms"] for o in peers if "first_pass_ms" in o), default=None)
    return ratio(fastest, clean(row.get(EBBPOOL, {}), "first_pass_ms"))


def held_over_live(outcome: Outcome, key: str) -> float | None:
    """Return the held bytes under `key` over peak live bytes."""
    return ratio(clean(outcome, key), outcome.get("peak_live_bytes"))
