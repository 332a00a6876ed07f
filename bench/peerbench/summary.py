"""The headline figures of a run, and what went wrong in it."""

from collections.abc import Iterator
from itertools import product

from . import figures
from .catalog import C_LIBRARY, EBBPOOL, LIMIT
from .figures import clean, geometric_mean
from .markdown import mean, number, table
from .peer_runs import NOT_RUN
from .results import Results
from .tables import SPEED_SECTIONS, rows_of, scaling


def headline(results: Results) -> str:
    """Tabulate the few figures that sum up the other tables."""
    return table(["ebbpool", "measured"], [*_speed(results), *_traces(results), *_scale(results)])


def problems(results: Results) -> list[str]:
    """List every failure, with the rows that failed alike on one line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for section_name, section in results.items():
        for name, row in section.rows.items():
            for who, outcome in row.items():
                if "failure" in outcome:
                    what = f"{outcome['failure']}: {outcome['detail'][:400]}"
                    alike.setdefault((who, what), []).append(f"{section_name} {name}")
    lines = [f"{name}: the allocators disagree on peak live bytes" for name in _mismatched(results)]
    for (who, what), rows in alike.items():
        more = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        lines.append(f"{who} on {rows[0]}{more}: {what}")
    return lines


def is_sound(results: Results) -> bool:
    """Say whether ebbpool passed every row and every peer ran. A peer's failure is a result."""
    return not _mismatched(results) and not any(
        "failure" in outcome and (who.startswith(EBBPOOL) or outcome["failure"] == NOT_RUN)
        for section in results.values()
        for row in section.rows.values()
        for who, outcome in row.items()
    )


def _mismatched(results: Results) -> list[str]:
    """Return the rows on which the allocators cannot have run the same operations."""
    return [
        name
        for name, row in rows_of(results, *SPEED_SECTIONS, "release").items()
        if len({clean(outcome, "peak_live_bytes") for outcome in row.values()} - {None}) > 1
    ]


def _speed(results: Results) -> Iterator[list[str]]:
    ways = ((EBBPOOL, ""), (C_LIBRARY.name, " from C"))
    for (ours, way), section in product(ways, SPEED_SECTIONS):
        speedups = [figures.speedup(row, ours) for row in rows_of(results, section).values()]
        if overall := geometric_mean(speedups):
            lowest = min(value for value in speedups if value is not None)
            yield [
                f"warm speed-up{way} over each row's fastest peer, {section}",
                f"{mean(overall, 1, 'x')} geometric mean, {lowest:.1f}x at least",
            ]


def _traces(results: Results) -> Iterator[list[str]]:
    rows = rows_of(results, "traces")
    firsts = {name: figures.first_pass_speedup(row) for name, row in rows.items()}
    if known := [(value, name) for name, value in firsts.items() if value is not None]:
        value, name = min(known)
        label = "first-pass speed-up over cudaMallocAsync and PyTorch expandable, lowest trace"
        yield [label, f"{value:.2f}x on {name}"]
    for key, whose in (("peak_held_bytes", "the pool's"), ("driver_held_bytes", "the driver's")):
        ratios = (figures.held_over_live(row.get(EBBPOOL, {}), key) for row in rows.values())
        if overall := geometric_mean(ratios):
            yield [f"held / peak live by {whose} figure, mean of the traces", mean(overall, 3)]
    if limited := rows_of(results, "limit"):
        passed = sum("failure" not in row[EBBPOOL] for row in limited.values())
        yield [
            f"traces that complete, verified, at `--limit {LIMIT}`",
            f"{passed} of {len(limited)}",
        ]


def _scale(results: Results) -> Iterator[list[str]]:
    for run in scaling(results, "threads"):
        if run["threads"] == 8:
            yield ["throughput of 8 threads over one", number(run["speedup"], 2, "x")]
    if runs := scaling(results, "live_blocks"):
        few, many = runs[0], runs[-1]
        yield [
            f"time per operation with {many['blocks']:,} live blocks over {few['blocks']:,}",
            number(figures.ratio(many["ns_per_op"], few["ns_per_op"]), 2, "x"),
        ]
        yield [
            f"bookkeeping bytes a block with {many['blocks']:,} live",
            number(many["bookkeeping_bytes_per_block"], 1),
        ]
