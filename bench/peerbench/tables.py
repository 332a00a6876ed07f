"""The tables about speed and memory. Each is a function of the results, and "" with no data."""

from collections.abc import Callable, Iterator, Mapping

from . import figures
from .catalog import (
    C_LIBRARY,
    EBBPOOL,
    EVERY_TRACE,
    FLOOR,
    PEERS,
    SPEED_SECTIONS,
    TRACE_SECTIONS,
    Peer,
)
from .figures import clean, geometric_mean, held_over_live, was_cut
from .markdown import ABSENT, mean, mean_row, mebibytes, number, table
from .results import Outcome, Results

_CUT = "†"


def rows_of(results: Results, *sections: str) -> dict[str, dict[str, Outcome]]:
    """Return the rows of those of `sections` that were run."""
    present = (results[name] for name in sections if name in results)
    return {name: row for section in present for name, row in section.rows.items()}


def groups_of(results: Results, section: str) -> dict[str, dict[str, dict[str, Outcome]]]:
    """Split a section that runs every trace into the tuning ones and the held-out ones."""
    rows = rows_of(results, section)
    groups = {
        group: {t.name: rows[t.name] for t in EVERY_TRACE if t.section == group and t.name in rows}
        for group in TRACE_SECTIONS
    }
    return {group: members for group, members in groups.items() if members}


def scaling(results: Results, key: str) -> list[Outcome]:
    """Return one of the lists that `ebbpool bench` reports."""
    return list(rows_of(results, "scaling").get("bench", {}).get(EBBPOOL, {}).get(key, []))


def machine(results: Results) -> str:
    """Say where the figures were measured, by section if they come from several runs."""
    sections: dict[str, list[str]] = {}
    for name, section in results.items():
        sections.setdefault(section.machine, []).append(name)
    if len(sections) == 1:
        return f"{next(iter(sections))}."
    return "\n".join(f"- {', '.join(names)}: {line}." for line, names in sections.items())


def warm(results: Results) -> str:
    """Tabulate warm ns per operation, and the speed-up over each row's fastest peer."""
    peers = peers_in(results, *SPEED_SECTIONS)
    every = rows_of(results, *SPEED_SECTIONS)
    from_c = any(C_LIBRARY.name in row for row in every.values())
    ours = [EBBPOOL, C_LIBRARY.name] if from_c else [EBBPOOL]
    speedups = [{name: figures.speedup(row, who) for name, row in every.items()} for who in ours]
    blank = [""] * (len(peers) + len(ours))
    body = []
    for section in SPEED_SECTIONS:
        rows = rows_of(results, section)
        for name, row in rows.items():
            cells = [_our_warm_cell(row.get(who, {})) for who in ours]
            cells += [_warm_cell(row.get(peer.name, {})) for peer in peers]
            body.append([name, *cells, *(number(each[name], 1, "x") for each in speedups)])
        if rows:
            means = (mean(geometric_mean(each[name] for name in rows), 1, "x") for each in speedups)
            body.append(mean_row(section, [*blank, *means]))
    for column, each in enumerate(speedups):
        if known := [(value, name) for name, value in each.items() if value is not None]:
            value, name = min(known)
            cells = [f"**{value:.1f}x**" if other == column else "" for other in range(len(ours))]
            body.append([f"**lowest row{' from C' if column else ''}, {name}**", *blank, *cells])
    header = ["warm ns per operation", EBBPOOL, *titles([C_LIBRARY, *peers] if from_c else peers)]
    header += ["speed-up over the fastest", "speed-up from C"][: len(ours)]
    meaning = "the figure is for the share of the operations in brackets, from the start"
    return table(header, body, _cut_note(results, "warm_ops", meaning))


def floor(results: Results) -> str:
    """Tabulate warm time beside that of the bare allocator, if one was run."""
    body = []
    for section in SPEED_SECTIONS:
        rows = {name: row for name, row in rows_of(results, section).items() if FLOOR in row}
        for name, row in rows.items():
            body.append([name])
            for ours, bare in figures.FLOOR_OF.items():
                body[-1] += [_our_warm_cell(row.get(ours, {})), _warm_cell(row[bare])]
                body[-1].append(number(figures.over_floor(row, ours), 2, "x"))
        if rows:
            means = []
            for ours, bare in figures.FLOOR_OF.items():
                for who in (ours, bare):
                    times = (clean(row.get(who, {}), "warm_ns_per_op") for row in rows.values())
                    means.append(mean(geometric_mean(times), 1))
                ratios = (figures.over_floor(row, ours) for row in rows.values())
                means.append(mean(geometric_mean(ratios), 2, "x"))
            body.append(mean_row(section, means))
    from_c = [C_LIBRARY.title, "floor, by address", "over it"]
    return table(["warm ns per operation", EBBPOOL, "floor", "over it", *from_c], body)


def first_pass(results: Results) -> str:
    """Tabulate the first pass, growth included."""
    peers = peers_in(results, *SPEED_SECTIONS)
    body = []
    for section in SPEED_SECTIONS:
        rows = rows_of(results, section)
        for name, row in rows.items():
            cells = (_first_pass_cell(row.get(peer.name, {})) for peer in peers)
            body.append([name, cell(row.get(EBBPOOL, {}), "first_pass_ms", 1), *cells])
        if rows:
            columns = (EBBPOOL, *(peer.name for peer in peers))
            means = (_first_pass_mean([r.get(who, {}) for r in rows.values()]) for who in columns)
            body.append(mean_row(section, means))
    meaning = "the time is for the share of the operations in brackets"
    notes = [*_cut_note(results, "first_pass_ops", meaning), *_setup_notes(results, peers)]
    return table(["first pass, ms", EBBPOOL, *titles(peers)], body, notes)


def held(results: Results) -> str:
    """Tabulate peak held over peak live bytes. A peer's is the driver's figure."""
    peers = peers_in(results, *SPEED_SECTIONS)
    columns = [(EBBPOOL, "peak_held_bytes"), (EBBPOOL, "driver_held_bytes")]
    columns += [(peer.name, "driver_held_bytes") for peer in peers]
    body = []
    for section in SPEED_SECTIONS:
        rows = rows_of(results, section)
        for name, row in rows.items():
            live = next(
                (o["peak_live_bytes"] for o in row.values() if "peak_live_bytes" in o), None
            )
            cells = [_held_cell(row.get(who, {}), key) for who, key in columns]
            body.append([name, mebibytes(live), *cells])
        if rows:
            means = (
                geometric_mean(held_over_live(row.get(who, {}), key) for row in rows.values())
                for who, key in columns
            )
            body.append(mean_row(section, ["", *(mean(value, 3) for value in means)]))
    header = ["held / peak live", "peak live, MiB", "ebbpool, own figure", "ebbpool, driver's"]
    notes = _cut_note(results, "first_pass_ops", "the peer may hold more by the end of a pass")
    return table([*header, *titles(peers)], body, [*notes, *_setup_notes(results, peers)])


def driver_calls(results: Results) -> str:
    """Tabulate ebbpool's driver calls in a warm pass. Rows that make none share a line."""
    ours = {name: row.get(EBBPOOL, {}) for name, row in rows_of(results, *SPEED_SECTIONS).items()}
    quiet = [name for name in ours if clean(ours[name], "driver_calls_warm") == 0]
    body = [
        [name, cell(outcome, "driver_calls_warm"), cell(outcome, "fence_calls_warm")]
        for name, outcome in ours.items()
        if name not in quiet
    ]
    if quiet:
        body.append([f"{len(quiet)} of the {len(ours)} rows", "0", "0"])
    return table(["ebbpool, one warm pass", "driver calls", "for fences"], body)


def multi_stream(results: Results) -> str:
    """Tabulate the time of the same kernel on each of several streams."""
    runs = scaling(results, "multi_stream")
    body = [
        [str(run["streams"]), number(run["ms"], 3), _over_first(run, runs[0], "ms")] for run in runs
    ]
    return table(["streams", "ms", "over the first row"], body)


def live_blocks(results: Results) -> str:
    """Tabulate time and bookkeeping against the number of live blocks."""
    runs = scaling(results, "live_blocks")
    body = [
        [
            number(run["blocks"]),
            number(run["ns_per_op"], 1),
            _over_first(run, runs[0], "ns_per_op"),
            number(run["bookkeeping_bytes_per_block"], 1),
        ]
        for run in runs
    ]
    header = ["live blocks", "ns per operation", "over the first row", "bookkeeping bytes a block"]
    return table(header, body)


TABLES: Mapping[str, Callable[[Results], str]] = {
    "machine": machine,
    "warm": warm,
    "floor": floor,
    "first-pass": first_pass,
    "held": held,
    "driver-calls": driver_calls,
    "multi-stream": multi_stream,
    "live-blocks": live_blocks,
}


def peers_in(results: Results, *sections: str) -> list[Peer]:
    """Return the peers that ran any of `sections`."""
    rows = rows_of(results, *sections).values()
    return [peer for peer in PEERS if any(peer.name in row for row in rows)]


def titles(peers: list[Peer]) -> list[str]:
    """Return the peers' column headings."""
    return [peer.title for peer in peers]


def cell(outcome: Outcome, key: str, digits: int = 0) -> str:
    """Format a figure, or name the failure of the run that should have given it."""
    return str(outcome.get("failure") or number(outcome.get(key), digits))


def _share(outcome: Outcome, key: str) -> str:
    if not was_cut(outcome, key):
        return ""
    percent = 100 * outcome[key] // outcome["ops"]
    return f" {_CUT} ({percent or 'under 1'}%)"


def _our_warm_cell(outcome: Outcome) -> str:
    return cell(outcome, "warm_ns_per_op", 1) + _share(outcome, "warm_ops")


def _warm_cell(outcome: Outcome) -> str:
    if "warm_ns_per_op" not in outcome:
        return str(outcome.get("failure", "no warm pass" if outcome else ABSENT))
    later = f", then {outcome['failure']}" if "failure" in outcome else ""
    return number(outcome["warm_ns_per_op"]) + _share(outcome, "warm_ops") + later


def _first_pass_cell(outcome: Outcome) -> str:
    if "first_pass_ms" not in outcome:
        return str(outcome.get("failure", ABSENT))
    return number(outcome["first_pass_ms"], 1) + _share(outcome, "first_pass_ops")


def _first_pass_mean(outcomes: list[Outcome]) -> str:
    mark = f" {_CUT}" if any(was_cut(outcome, "first_pass_ops") for outcome in outcomes) else ""
    return mean(geometric_mean(clean(outcome, "first_pass_ms") for outcome in outcomes), 1) + mark


def _held_cell(outcome: Outcome, key: str) -> str:
    mark = f" {_CUT}" if was_cut(outcome, "first_pass_ops") else ""
    return str(outcome.get("failure") or number(held_over_live(outcome, key), 3) + mark)


def _over_first(run: Outcome, first: Outcome, key: str) -> str:
    return number(figures.ratio(run[key], first[key]), 2, "x")


def _cut_note(results: Results, key: str, meaning: str) -> Iterator[str]:
    caps = {
        f"{results[section].cap_s:g} s"
        for section in SPEED_SECTIONS
        for row in rows_of(results, section).values()
        if any(was_cut(outcome, key) for outcome in row.values())
    }
    if caps:
        cap = " or ".join(sorted(caps))
        yield f"{_CUT} Cut by the cap of {cap} a pass, not counting growth: {meaning}."


def _setup_notes(results: Results, peers: list[Peer]) -> Iterator[str]:
    rows = rows_of(results, *SPEED_SECTIONS).values()
    for peer in peers:
        outcomes = [row[peer.name] for row in rows if "setup_bytes" in row.get(peer.name, {})]
        size = min((outcome["setup_bytes"] for outcome in outcomes), default=0)
        if size >= 2**20:
            ms = min(outcome["setup_ms"] for outcome in outcomes)
            yield (
                f"{peer.title} takes {mebibytes(size)} MiB when it is made, in {ms:,.1f} ms. "
                "That counts as held, but not towards its first pass."
            )
