"""The command line: measuring rows into a file, and merging files into tables."""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from peerbench import regions
from peerbench.commands import SetupError

from . import catalog, tables
from .catalog import Program
from .gauge import Gauge, Nvml
from .measures import MEASURES, Bench, Row
from .workers import Process, Worker

# By row, its `device` and its `outcomes`. Figures compare only within a row.
Saved = dict[str, dict[str, Any]]


def load(paths: Iterable[Path]) -> Saved:
    """Read results. A row in a later file replaces the same row of an earlier one."""
    saved: Saved = {}
    for path in paths:
        try:
            for name, row in json.loads(path.read_text("utf-8")).items():
                saved[name] = {"device": row["device"], "outcomes": row["outcomes"]}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise SystemExit(f"error: {path} has no results of this command: {error!r}") from None
    return saved


def report(saved: Saved) -> str:
    return f"On {_devices(saved)}.\n\n{tables.render(_outcomes(saved))}"


def write_docs(saved: Saved) -> None:
    """Put the measured rows on the performance page, and their summary in the README."""
    measured = {name: row for name, row in saved.items() if not name.startswith("results/")}
    if not any(name.startswith("time/") for name in measured):
        raise SystemExit("error: --write-docs needs rows of the measure `time`, and there are none")
    rows, devices = _outcomes(measured), _devices(measured)
    drawn = {name: tables.draw(name, rows) for name in ("time", "peak", "batch")}
    page = {"device": devices, **drawn}
    try:
        regions.write("frameworks", page, tables.summary(rows, devices))
    except (SetupError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


def _devices(saved: Saved) -> str:
    return ", ".join(sorted({row["device"] for row in saved.values()}))


def _outcomes(saved: Saved) -> dict[str, Row]:
    return {name: row["outcomes"] for name, row in saved.items()}


def measure(options: argparse.Namespace, gauge: Gauge, device: str) -> int:
    """Measure the chosen rows that the file lacks, and save it after each."""
    deadline, path = time.monotonic() + options.budget, options.json
    saved = load([path] if path.exists() else [])
    rows = catalog.rows(options.programs.absolute(), options.only)
    left = [name for name in rows if name not in saved]
    path.parent.mkdir(parents=True, exist_ok=True)
    while left:
        name, began = left[0], time.monotonic()
        try:
            row = _measure_row(name, rows[name], options, gauge, deadline)
        except TimeoutError:
            print(f"out of time. Go on with --only {' '.join(left)}", file=sys.stderr)
            break
        saved[left.pop(0)] = {"device": device, "outcomes": row}
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(saved, indent=1) + "\n", "utf-8")
        unfinished.replace(path)
        print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
        for allocator, outcome in row.items():
            if outcome.get("failure", catalog.OUT_OF_MEMORY) != catalog.OUT_OF_MEMORY:
                print(f"{allocator}: {outcome['failure']}\n{outcome['detail']}", file=sys.stderr)
    if saved:
        print(report(saved))
    return 1 if left else 0


def _measure_row(
    name: str, program: Program, options: argparse.Namespace, gauge: Gauge, deadline: float
) -> Row:
    with ExitStack() as workers:

        def start(program: Program, allocator: str, variables: Mapping[str, str]) -> Worker:
            worker = Process(program, allocator, variables, deadline)
            workers.callback(worker.close)
            return worker

        bench = Bench(start, gauge, options.rounds, side_by_side=options.side_by_side)
        return MEASURES[name.partition("/")[0]](bench, program)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Run PyTorch and CuPy programs on ebbpool and on their own allocators."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="measure, on a GPU that nothing else is using")
    run.add_argument(
        "--programs",
        type=Path,
        default=catalog.PROGRAMS,
        help="another file that runs the same programs, as: FILE NAME",
    )
    run.add_argument("--json", type=Path, required=True, help="rows that it has are skipped")
    run.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help=f"a measure ({', '.join(MEASURES)}), a program, or MEASURE/PROGRAM, with wildcards",
    )
    run.add_argument("--budget", type=float, default=230, help="seconds in all (%(default)s)")
    run.add_argument("--rounds", type=int, default=3, help="timed runs of each (%(default)s)")
    run.add_argument(
        "--side-by-side",
        action="store_true",
        help="do a row's untimed runs at once. The device must have room for them all",
    )
    merge = commands.add_parser("tables", help="merge saved results into Markdown")
    merge.add_argument("files", type=Path, nargs="+")
    merge.add_argument(
        "--write-docs",
        action="store_true",
        help="fill the marked regions of docs/performance.md and README.md",
    )
    options = parser.parse_args(arguments)
    if options.command == "run":
        if not options.programs.is_file():
            parser.error(f"there is no file {options.programs}")
        if options.rounds < 1:
            parser.error("--rounds must be at least 1")
        for pattern in options.only:
            if not catalog.rows(options.programs, [pattern]):
                names = ", ".join(catalog.rows(options.programs, ["*"]))
                parser.error(f"{pattern!r} matches none of the rows: {names}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.command == "tables":
        saved = load(options.files)
        print(report(saved))
        if options.write_docs:
            write_docs(saved)
        return 0
    try:
        gauge = Nvml()
    except Exception as error:
        raise SystemExit(f"error: this needs a GPU and nvidia-ml-py: {error!r}") from None
    return measure(options, gauge, gauge.name)
