"""The tables about giving memory back. Each is a function of the results, and "" with no data."""

from collections.abc import Callable, Mapping

from .catalog import EBBPOOL, IMMEDIATE, RELEASE_STEPS
from .figures import clean, geometric_mean, was_cut
from .markdown import mean, mebibytes, number, table
from .results import Outcome, Results
from .tables import peers_in, rows_of, titles


def release(results: Results) -> str:
    """Tabulate the MiB still held after each allocator's own release call."""
    peers = peers_in(results, "release")
    steps = [f"{EBBPOOL} {step}" for step in RELEASE_STEPS]
    body = []
    for name, row in rows_of(results, "release").items():
        trimmed = row.get(steps[0], {})
        sizes = [mebibytes(trimmed.get(key)) for key in ("end_live_bytes", "end_touched_bytes")]
        ours = [_our_cell(row.get(step, {})) for step in steps]
        body.append([name, *sizes, *ours, *(_peer_cell(row.get(peer.name, {})) for peer in peers)])
    header = ["MiB held", "live", "pages that live blocks touch", *steps, *titles(peers)]
    has_rmm = any(peer.program == "rmm" for peer in peers)
    return table(header, body, ["RMM has no release call."] if has_rmm else [])


def switches(results: Results) -> str:
    """Tabulate warm time with each setting on, over the time with it off, across all rows."""
    outcomes = [row.get(EBBPOOL, {}) for row in rows_of(results, "switches").values()]
    if not outcomes:
        return ""

    def known(key: str) -> list[float]:
        return [value for each in outcomes if (value := clean(each, key)) is not None]

    settings = {
        "release_median_ratio": "automatic release, median round",
        "release_total_ratio": "automatic release, all rounds",
        "tracking_ratio": "tracking, median round",
    }
    body = [
        [
            title,
            mean(geometric_mean(clean(each, key) for each in outcomes), 3),
            *(number(pick(known(key), default=None), 3) for pick in (min, max)),
        ]
        for key, title in settings.items()
    ]
    released, grown, grown_when_off = (
        mebibytes(max(known(key), default=None))
        for key in ("released_bytes", "grown_bytes", "grown_bytes_when_off")
    )
    note = (
        f"On any of the {len(outcomes)} inputs, the pools released at most {released} MiB "
        f"meanwhile. They grew by at most {grown} MiB with automatic release, and "
        f"{grown_when_off} MiB without."
    )
    return table(["warm time, on / off", "geometric mean", "lowest", "highest"], body, [note])


def thrashing(results: Results) -> str:
    """Tabulate the default policy beside the one that releases at once."""
    body = [
        [
            name,
            number(clean(row.get(EBBPOOL, {}), "warm_ns_per_op")),
            number(clean(row[IMMEDIATE], "warm_ns_per_op")),
            number(clean(row[IMMEDIATE], "driver_calls_warm")),
        ]
        for name, row in rows_of(results, "thrashing").items()
        if IMMEDIATE in row
    ]
    return table(["warm ns per operation", "auto", "immediate", "its driver calls in a pass"], body)


def burst(results: Results) -> str:
    """Tabulate how soon a burst came back."""
    outcome = rows_of(results, "burst").get("burst", {}).get(EBBPOOL)
    if outcome is None or "failure" in outcome:
        return ""
    answer = {True: "yes", False: "no"}
    body = [
        ["90% is back after", number(outcome["nine_tenths_back_s"], 1, " s")],
        ["all is back after", number(outcome["all_back_s"], 1, " s")],
        ["a second process can have it at once", answer[outcome["neighbour_fitted_at_once"]]],
        ["and after that", answer[outcome["neighbour_fitted_later"]]],
    ]
    return table([f"a burst of {outcome['burst_bytes'] >> 30} GiB, then idle", "measured"], body)


RELEASE_TABLES: Mapping[str, Callable[[Results], str]] = {
    "release": release,
    "switches": switches,
    "thrashing": thrashing,
    "burst": burst,
}


def _our_cell(outcome: Outcome) -> str:
    if "failure" in outcome or not outcome:
        return _peer_cell(outcome)
    own, drivers = outcome["end_held_bytes"], outcome["driver_held_bytes"]
    other = "" if own == drivers else f" (driver: {mebibytes(drivers)})"
    return f"{mebibytes(own)}{other} in {outcome['then_ms']:,.0f} ms"


def _peer_cell(outcome: Outcome) -> str:
    if was_cut(outcome, "first_pass_ops"):
        return "hit the time cap"
    return str(outcome.get("failure") or mebibytes(outcome.get("end_held_bytes")))
