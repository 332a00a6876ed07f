"""Ratios derived from outcomes. Wherever there is a choice, it goes against ebbpool."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .catalog import C_LIBRARY, EBBPOOL, PEERS
from .results import Outcome

# What the driver may take for itself meanwhile, as for page tables and events.
_DRIVERS_OWN_BYTES = 8 << 20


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
    return ratio(least(row, "warm_ns_per_op"), clean(row.get(ours, {}), "warm_ns_per_op"))


def least(row: Mapping[str, Outcome], key: str) -> float | None:
    """Return the lowest figure that any peer has under `key`, even one that failed later."""
    return min((o[key] for o in _peers_of(row) if key in o), default=None)


def pass_speedup(row: Mapping[str, Outcome], key: str) -> float | None:
    """Return the fastest peer's time under `key` over the C library's."""
    return ratio(least(row, key), clean(row.get(C_LIBRARY.name, {}), key))


def throughput_gain(row: Mapping[str, Outcome], ours: str) -> float | None:
    """Return the operations a second of `ours` over those of the fastest peer."""
    most = max((o["ops_per_s"] for o in _peers_of(row) if "ops_per_s" in o), default=None)
    return ratio(clean(row.get(ours, {}), "ops_per_s"), most)


def overran(outcome: Outcome) -> bool:
    """Say whether the driver saw an allocator hold more than its limit."""
    held, limit = outcome.get("driver_held_bytes"), outcome.get("limit_bytes")
    return held is not None and limit is not None and held > limit + _DRIVERS_OWN_BYTES


def needed_bytes(outcome: Outcome) -> float | None:
    """Return the limit under which a pass completed, or what was held if it did not bind."""
    return clean(outcome, "driver_held_bytes" if overran(outcome) else "limit_bytes")


def held_over_live(outcome: Outcome, key: str) -> float | None:
    """Return the held bytes under `key` over peak live bytes."""
    return ratio(clean(outcome, key), outcome.get("peak_live_bytes"))


def most_held_over_live(outcome: Outcome) -> float | None:
    """Return the driver's figure over peak live bytes, or the pool's own peak if that is higher."""
    ratios = (held_over_live(outcome, key) for key in ("driver_held_bytes", "peak_held_bytes"))
    return max((value for value in ratios if value is not None), default=None)


def _peers_of(row: Mapping[str, Outcome]) -> list[Outcome]:
    return [row[peer.name] for peer in PEERS if peer.name in row]
