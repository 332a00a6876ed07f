"""Each target beside what was measured. A row whose section was not run is left out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from . import figures
from .catalog import C_LIBRARY, EBBPOOL, LIMIT_TEXT, SPEED_SECTIONS, TRACE_SECTIONS
from .figures import clean, geometric_mean, most_held_over_live, ratio
from .limit_tables import PASS_TIMES
from .load_tables import scale_up, worst_latency
from .markdown import mean, number, table
from .results import Outcome, Results
from .tables import groups_of, peers_in, rows_of, scaling

Rows = Mapping[str, Mapping[str, Outcome]]
Figure = Callable[[Mapping[str, Outcome]], float | None]
Line = tuple[str, str, str]

_WAYS = ((EBBPOOL, "Rust"), (C_LIBRARY.name, "C"))
_NO_TARGET = "none"


def headline(results: Results) -> str:
    """Tabulate the few figures that sum up the other tables."""
    parts = (_speed, _threads, _latency, _held, _limits, _copy, _scale)
    lines = (line for part in parts for line in part(results))
    return table(["ebbpool", "target", "measured"], (line for line in lines if line[2]))


def _speed(results: Results) -> Iterator[Line]:
    groups = {section: rows_of(results, section) for section in SPEED_SECTIONS}
    for (ours, way), target in zip(_WAYS, ("10x", "6x"), strict=True):
        speedup = partial(figures.speedup, ours=ours)
        lowest = _extreme(min, rows_of(results, *SPEED_SECTIONS), speedup, 1)
        measured = _join([_means(groups, speedup, 1), lowest and f"lowest {lowest}"])
        yield f"warm speed-up from {way} over each row's fastest peer", target, measured
    for ours, way in _WAYS:
        measured = _means(groups, partial(figures.over_floor, ours=ours), 2)
        yield f"warm time from {way} over the floor's", "at most 1x", measured
    yield (
        "first-pass speed-up over cudaMallocAsync and PyTorch expandable, lowest trace",
        _NO_TARGET,
        _extreme(min, rows_of(results, *TRACE_SECTIONS), figures.first_pass_speedup, 2),
    )


def _threads(results: Results) -> Iterator[Line]:
    rows = rows_of(results, "threads")
    for case, what in (
        ("raw:1", "one thread on a raw stream"),
        ("raw:8", "8 threads on raw streams"),
        ("shared:16", "16 threads on one stream"),
    ):
        gains = ((way, figures.throughput_gain(rows.get(case, {}), ours)) for ours, way in _WAYS)
        yield f"throughput of {what}, over the fastest peer's", "above 1x", _named(gains)
    scales = [(way, scale_up(results, "attached", ours)) for ours, way in _WAYS]
    scales.append(("a pool for each thread", scale_up(results, "private", EBBPOOL)))
    yield "throughput of 16 threads on attached streams, over one", "12x", _named(scales)


def _latency(results: Results) -> Iterator[Line]:
    rows = rows_of(results, "latency")
    if timed := [row[EBBPOOL] for row in rows.values() if "failure" not in row[EBBPOOL]]:
        clock = worst_latency([outcome["clock"] for outcome in timed])[0]
        yield (
            f"one warm operation, worst of {len(timed)} traces: median, 99%, 99.9%, longest",
            "99.9% under 1,000 ns",
            f"{' / '.join(worst_latency(timed))} ns, with {clock} for the clock",
        )


def _held(results: Results) -> Iterator[Line]:
    plain = {section: rows_of(results, section) for section in TRACE_SECTIONS}
    for what, ours, groups in (
        ("held / peak live", EBBPOOL, plain),
        ("held / peak live, varied sizes", C_LIBRARY.name, groups_of(results, "varied")),
    ):
        own, theirs = (_means(groups, partial(_held_by, who), 3) for who in (ours, "cuda-async"))
        measured = _join([own, own and theirs and f"cudaMallocAsync: {theirs}"])
        yield what, "at most 1.05x, and below cudaMallocAsync", measured


def _limits(results: Results) -> Iterator[Line]:
    if rows := rows_of(results, "smallest-limit"):
        met = sum(_is_tight(row.get(C_LIBRARY.name, {})) for row in rows.values())
        parts = [f"within it on {met} of {len(rows)} traces"]
        if peers_in(results, "smallest-limit"):
            parts.append(f"a peer is lower on {sum(map(figures.peer_needs_less, rows.values()))}")
        target = "1.01x peak live + 32 MiB, and no peer lower"
        yield "smallest limit that completes", target, _join(parts)
    rows = rows_of(results, "limit-time")
    worst = (_extreme(min, rows, partial(figures.pass_speedup, key=key), 2) for key in PASS_TIMES)
    parts = [f"{kind} {text}" for kind, text in zip(("first", "warm"), worst, strict=True) if text]
    if failed := sum("failure" in row.get(C_LIBRARY.name, {}) for row in rows.values()):
        parts.append(f"ebbpool failed on {failed}")
    what = f"speed-up of a pass at {LIMIT_TEXT} over the fastest peer that completes, lowest trace"
    yield what, "3x", _join(parts)
    if rows := rows_of(results, "limit"):
        passed = sum("failure" not in row[EBBPOOL] for row in rows.values())
        what = f"traces that complete, verified, at `--limit {LIMIT_TEXT}`"
        yield what, "all", f"{passed} of {len(rows)}"


def _copy(results: Results) -> Iterator[Line]:
    ours = rows_of(results, "copy").get("copy", {}).get(EBBPOOL, {})
    kinds = (("default pool", "pool_us"), ("in views", "stitched_us"))
    ratios = ((title, ratio(clean(ours, key), clean(ours, "plain_us"))) for title, key in kinds)
    yield "time of a large copy over that in `cuMemAlloc` memory", "at most 1.1x", _named(ratios)


def _scale(results: Results) -> Iterator[Line]:
    if runs := scaling(results, "live_blocks"):
        few, many = runs[0], runs[-1]
        yield (
            f"time per operation with {many['blocks']:,} live blocks over {few['blocks']:,}",
            _NO_TARGET,
            number(ratio(many["ns_per_op"], few["ns_per_op"]), 2, "x"),
        )
        yield (
            f"bookkeeping bytes a block with {many['blocks']:,} live",
            _NO_TARGET,
            number(many["bookkeeping_bytes_per_block"], 1),
        )


def _held_by(who: str, row: Mapping[str, Outcome]) -> float | None:
    return most_held_over_live(row.get(who, {}))


def _is_tight(outcome: Outcome) -> bool:
    needed = figures.needed_bytes(outcome)
    return needed is not None and needed <= 1.01 * outcome["peak_live_bytes"] + (32 << 20)


def _means(groups: Mapping[str, Rows], figure: Figure, digits: int) -> str:
    means = {group: geometric_mean(map(figure, rows.values())) for group, rows in groups.items()}
    return ", ".join(
        f"{group} {mean(value, digits, 'x')}" for group, value in means.items() if value
    )


def _extreme(
    pick: Callable[[list[tuple[float, str]]], tuple[float, str]],
    rows: Rows,
    figure: Figure,
    digits: int,
) -> str:
    known = [(value, name) for name, row in rows.items() if (value := figure(row)) is not None]
    if not known:
        return ""
    value, name = pick(known)
    return f"{number(value, digits, 'x')} on {name}"


def _named(ratios: Iterable[tuple[str, float | None]]) -> str:
    return ", ".join(f"{name} {value:,.2f}x" for name, value in ratios if value is not None)


def _join(parts: Iterable[str]) -> str:
    return "; ".join(filter(None, parts))
