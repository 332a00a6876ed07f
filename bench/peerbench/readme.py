"""The README's figures, as sentences. One is "" unless all that it needs was measured."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from . import figures
from .catalog import C_LIBRARY, EBBPOOL, TRACE_SECTIONS
from .figures import clean, geometric_mean, most_held_over_live, needed_bytes
from .results import Outcome, Results
from .tables import rows_of

Row = Mapping[str, Outcome]


def render(results: Results) -> dict[str, str]:
    """Return every sentence by the name of its region."""
    return {
        "gpu": _gpu(results),
        "speed": _speed(results),
        "held": _held(results),
        "limit": _limit(results),
        "burst": _burst(results),
        "release-cost": _release_cost(results),
    }


def _gpu(results: Results) -> str:
    return results["traces"].machine.partition(", driver")[0] if "traces" in results else ""


def _speed(results: Results) -> str:
    rust, c, held_out_rust, held_out_c = (
        _mean(results, section, partial(figures.speedup, ours=who))
        for section in TRACE_SECTIONS
        for who in (EBBPOOL, C_LIBRARY.name)
    )
    if not (rust and c and held_out_rust and held_out_c):
        return ""
    traces, held_out = (len(rows_of(results, section)) for section in TRACE_SECTIONS)
    return (
        f"Once the pool has grown, an allocation or free is {rust:.1f} times faster than in the "
        "fastest of RMM, PyTorch's allocator and cudaMallocAsync, and from C "
        f"{c:.1f} times, over {traces} traces. On {held_out} held-out traces, it is "
        f"{held_out_rust:.1f} and {held_out_c:.1f} times faster."
    )


def _held(results: Results) -> str:
    ours, cuda_async, rmm, torch = (
        _mean(results, "traces", partial(_held_by, who))
        for who in (EBBPOOL, "cuda-async", "rmm-pool", "torch")
    )
    if not (ours and cuda_async and rmm and torch):
        return ""
    return (
        f"The pool holds {ours:.2f} times peak live memory. cudaMallocAsync holds "
        f"{cuda_async:.2f} times, RMM's pool {rmm:.2f} and PyTorch {torch:.2f}."
    )


def _limit(results: Results) -> str:
    outcomes = [row.get(C_LIBRARY.name, {}) for row in rows_of(results, "smallest-limit").values()]
    if not outcomes:
        return ""
    kept = [each for each in outcomes if needed_bytes(each) and not figures.overran(each)]
    if not kept:
        return "No trace completes under any limit that was tried."
    which = "All" if len(kept) == len(outcomes) else f"{len(kept)} of"
    limit = max(each["thousandths"] for each in kept) / 1000
    return (
        f"{which} {len(outcomes)} traces complete one pass under a limit of {limit:g} times "
        "peak live memory or less."
    )


def _burst(results: Results) -> str:
    outcome = rows_of(results, "burst").get("burst", {}).get(EBBPOOL, {})
    if (seconds := clean(outcome, "nine_tenths_back_s")) is None:
        return ""
    size = outcome["burst_bytes"] >> 30
    return f"An idle pool has given back 90% of a {size} GiB burst after {seconds:.1f} s."


def _release_cost(results: Results) -> str:
    key = "release_total_ratio"
    if (ratio := _mean(results, "switches", lambda row: clean(row.get(EBBPOOL, {}), key))) is None:
        return ""
    percent = math.floor(100 * max(ratio - 1, 0)) + 1
    return f"Automatic release slows allocations and frees by under {percent}% on average."


def _held_by(who: str, row: Row) -> float | None:
    return most_held_over_live(row.get(who, {}))


def _mean(results: Results, section: str, figure: Callable[[Row], float | None]) -> float | None:
    """Return the geometric mean only if it leaves out no row: a sentence has no room to say so."""
    mean = geometric_mean(map(figure, rows_of(results, section).values()))
    return mean.value if mean and mean.counted == mean.rows else None
