"""The tables about threads, single operations and copies. Each is "" with no data."""

from collections.abc import Callable, Mapping

from . import figures
from .catalog import C_LIBRARY, EBBPOOL
from .figures import ratio
from .markdown import number, table
from .results import Outcome, Results
from .tables import cell, peers_in, rows_of, titles

_PERCENTILES = ("median_ns", "p99_ns", "p999_ns", "max_ns")
_KINDS = {
    "raw": "raw streams",
    "attached": "attached streams",
    "shared": "one shared stream",
    "private": "control: a pool each",
}


def case_title(case: str) -> str:
    """Put a case such as `raw:8` into words."""
    kind, _, threads = case.partition(":")
    return f"{_KINDS[kind]}, {threads} thread{'' if threads == '1' else 's'}"


def _worst_latency(outcomes: list[Outcome]) -> list[str]:
    """Return the highest of each percentile."""
    columns = ([o[key] for o in outcomes if key in o] for key in _PERCENTILES)
    return [number(max(column, default=None)) for column in columns]


def threads(results: Results) -> str:
    """Tabulate throughput by kind of stream and number of threads."""
    rows = rows_of(results, "threads")
    peers = peers_in(results, "threads")
    ours = [EBBPOOL, C_LIBRARY.name]
    body = [
        [
            case_title(case),
            *(_rate_cell(row.get(who, {})) for who in (*ours, *(peer.name for peer in peers))),
            *(number(figures.throughput_gain(row, who), 2, "x") for who in ours),
        ]
        for case, row in rows.items()
    ]
    header = ["million operations a second", EBBPOOL, *titles([C_LIBRARY, *peers])]
    return table([*header, "over the fastest", "from C"], body)


def latency(results: Results) -> str:
    """Tabulate the time of single warm operations, and of none."""
    ours = {name: row[EBBPOOL] for name, row in rows_of(results, "latency").items()}
    body = [
        [name, *(cell(outcome, key) for key in (*_PERCENTILES, "timed", "driver_calls"))]
        for name, outcome in ours.items()
    ]
    if clocks := [outcome["clock"] for outcome in ours.values() if "clock" in outcome]:
        timed = number(sum(clock["timed"] for clock in clocks))
        body.append(["**the clock alone, at worst**", *_worst_latency(clocks), timed, ""])
    header = ["ns, with the clock", "median", "99%", "99.9%", "longest"]
    return table([*header, "operations timed", "driver calls in them"], body)


def copy(results: Results) -> str:
    """Tabulate a large copy in each kind of memory."""
    outcome = rows_of(results, "copy").get("copy", {}).get(EBBPOOL)
    if outcome is None or "failure" in outcome:
        return ""
    kinds = {
        "plain_us": "`cuMemAlloc` memory",
        "pool_us": "a default pool",
        "stitched_us": f"a pool with holes, {outcome['stitched_share']:.0%} in alias mappings",
    }
    body = [
        [title, number(outcome[key]), number(ratio(outcome[key], outcome["plain_us"]), 3, "x")]
        for key, title in kinds.items()
    ]
    return table([f"a copy of {outcome['bytes'] / 2**30:g} GiB", "µs", "over the first row"], body)


LOAD_TABLES: Mapping[str, Callable[[Results], str]] = {
    "threads": threads,
    "latency": latency,
    "copy": copy,
}


def _rate_cell(outcome: Outcome) -> str:
    return str(outcome.get("failure") or number(ratio(outcome.get("ops_per_s"), 1e6), 2))
