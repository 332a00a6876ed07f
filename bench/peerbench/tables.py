"""The tables about speed and memory. Each is a function of the results, and "" with no data."""

from collections.abc import Callable, Iterator, Mapping

from . import figures
from .catalog import (
    C_LIBRARY,
    EBBPOOL,
    EVERY_TRACE,
    PEERS,
    SPEED_SECTIONS,
    TRACE_SECTIONS,
    Peer,
)
from .figures import clean, geometric_mean, most_held_over_live, was_cut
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
    from_c = any(C_LIBRARY.name in row for row in rows_of(results, *SPEED_SECTIONS).values())
    ours = [EBBPOOL, C_LIBRARY.name] if from_c else [EBBPOOL]
    blank = [""] * (len(peers) + len(ours))
    body = []
    for section in SPEED_SECTIONS:
        for name, row in _traces_of(results, section).items():
            cells = [_our_warm_cell(row.get(who, {})) for who in ours]
            cells += [_warm_cell(row.get(peer.name, {})) for peer in peers]
            cells += [number(figures.speedup(row, who), 1, "x") for who in ours]
            body.append([name, *cells])
        if rows := rows_of(results, section).values():
            means = (geometric_mean(figures.speedup(row, who) for row in rows) for who in ours)
            body.append(mean_row(section, [*blank, *(mean(each, 1, "x") for each in means)]))
    header = ["warm ns per operation", EBBPOOL, *titles([C_LIBRARY, *peers] if from_c else peers)]
    header += ["speed-up over the fastest", "speed-up from C"][: len(ours)]
    return table(header, body, _cut_note(results, body))


def first_pass(results: Results) -> str:
    """Tabulate the first pass, growth included."""
    peers = peers_in(results, *SPEED_SECTIONS)
    columns = (EBBPOOL, *(peer.name for peer in peers))
    body = []
    for section in SPEED_SECTIONS:
        for name, row in _traces_of(results, section).items():
            cells = (_first_pass_cell(row.get(peer.name, {})) for peer in peers)
            body.append([name, cell(row.get(EBBPOOL, {}), "first_pass_ms", 1), *cells])
        if rows := rows_of(results, section).values():
            means = (_first_pass_mean([row.get(who, {}) for row in rows]) for who in columns)
            body.append(mean_row(section, means))
    notes = [*_cut_note(results, body), *_setup_notes(results, peers)]
    return table(["first pass, ms", EBBPOOL, *titles(peers)], body, notes)


def held(results: Results) -> str:
    """Tabulate peak held over peak live bytes."""
    peers = peers_in(results, *SPEED_SECTIONS)
    columns = (EBBPOOL, *(peer.name for peer in peers))
    body = []
    for section in SPEED_SECTIONS:
        for name, row in _traces_of(results, section).items():
            live = next(
                (o["peak_live_bytes"] for o in row.values() if "peak_live_bytes" in o), None
            )
            body.append([name, mebibytes(live), *(_held_cell(row.get(who, {})) for who in columns)])
        if rows := rows_of(results, section).values():
            means = (
                geometric_mean(most_held_over_live(row.get(who, {})) for row in rows)
                for who in columns
            )
            body.append(mean_row(section, ["", *(mean(value, 3) for value in means)]))
    header = ["held / peak live", "peak live, MiB", EBBPOOL, *titles(peers)]
    return table(header, body, _cut_note(results, body))


def grid(results: Results) -> str:
    """Tabulate each workload of the grid, beside the peer that does best by each measure."""
    body = []
    for name, row in rows_of(results, "grid").items():
        ours = row.get(EBBPOOL, {})
        peers = [row[peer.name] for peer in PEERS if peer.name in row]
        body.append(
            [
                name,
                _our_warm_cell(ours),
                _our_warm_cell(row.get(C_LIBRARY.name, {})),
                _warm_cell(_best(peers, lambda each: each.get("warm_ns_per_op"))),
                cell(ours, "first_pass_ms", 1),
                _first_pass_cell(_best(peers, lambda each: each.get("first_pass_ms"))),
                _held_cell(ours),
                _held_cell(_best(peers, most_held_over_live)),
            ]
        )
    header = ["workload", "warm ns: ebbpool", "from C", "best peer"]
    header += ["first pass, ms: ebbpool", "best peer", "held / peak live: ebbpool", "best peer"]
    return table(header, body, _cut_note(results, body))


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
    "first-pass": first_pass,
    "held": held,
    "grid": grid,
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


def _traces_of(results: Results, section: str) -> dict[str, dict[str, Outcome]]:
    """Return the rows to list one by one. The grid's have a table of their own."""
    return rows_of(results, section) if section in TRACE_SECTIONS else {}


def _best(outcomes: list[Outcome], cost: Callable[[Outcome], float | None]) -> Outcome:
    known = [(value, each) for each in outcomes if (value := cost(each)) is not None]
    return min(known, key=lambda pair: pair[0])[1] if known else {}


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


def _held_cell(outcome: Outcome) -> str:
    mark = f" {_CUT}" if was_cut(outcome, "first_pass_ops") else ""
    return str(outcome.get("failure") or number(most_held_over_live(outcome), 3) + mark)


def _over_first(run: Outcome, first: Outcome, key: str) -> str:
    return number(figures.ratio(run[key], first[key]), 2, "x")


def _cut_note(results: Results, body: list[list[str]]) -> Iterator[str]:
    if any(_CUT in text for cells in body for text in cells):
        caps = {f"{results[name].cap_s:g} s" for name in SPEED_SECTIONS if name in results}
        yield (
            f"{_CUT} A pass was cut short by the cap of {' or '.join(sorted(caps))}, so the figure "
            "covers only its first operations."
        )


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
