"""The command line of bench/peers."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import chart, docs, readme, regions, run, summary
from .catalog import C_LIBRARY, EVERY_TRACE, HARNESS_SECTIONS, PEERS, ROOT, SECTIONS
from .commands import SetupError
from .plan import Plan
from .results import Results, load

WORK = ROOT / "target" / "peers"
_MOST_PROBLEMS_SHOWN = 12


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        return _run(options)
    except (SetupError, OSError) as error:
        print(f"bench/peers: {error}", file=sys.stderr)
        return 2


def _run(options: argparse.Namespace) -> int:
    options.out.mkdir(parents=True, exist_ok=True)
    if options.saved:
        results = load(options.saved)
    else:
        plan = Plan(
            sections=options.sections,
            peer_names=options.peers,
            trace_names=options.traces,
            cap_s=options.cap,
            timeout_s=options.timeout,
            latency_s=options.latency,
        )
        programs = run.prepare(plan, options.bin_dir, options.wheels, WORK)
        if options.build_only:
            return int(any(isinstance(each, SetupError) for each in programs.peers.values()))
        results = run.measure(plan, programs, options.out / "results.json")
    _present(results, options.out, write_docs=options.write_docs)
    return 0 if summary.is_sound(results) else 1


def _present(results: Results, out: Path, *, write_docs: bool) -> None:
    tables, sentences = docs.render(results), readme.render(results)
    (out / "tables.md").write_text(docs.page(tables), "utf-8")
    drawing = chart.draw(results)
    if drawing:
        (out / chart.FILE).write_text(drawing, "utf-8")
    print("\n" + docs.page({name: tables[name] for name in ("machine", "warm", "peer-wins")}))
    print(*filter(None, sentences.values()), sep="\n")
    problems = summary.problems(results)
    for line in problems[:_MOST_PROBLEMS_SHOWN]:
        print(f"! {line}")
    if unshown := problems[_MOST_PROBLEMS_SHOWN:]:
        print(f"! {len(unshown)} more are in the results")
    print(f"All tables: {out / 'tables.md'}")
    if write_docs:
        regions.write("peers", tables, sentences)
        if drawing:
            regions.PERFORMANCE.with_name(chart.FILE).write_text(drawing, "utf-8")


def _parser() -> argparse.ArgumentParser:
    peer_names = [peer.name for peer in (C_LIBRARY, *PEERS)]
    trace_names = [row.name for row in EVERY_TRACE]
    parser = argparse.ArgumentParser(
        prog="bench/peers",
        description="Run ebbpool, RMM, cudaMallocAsync and PyTorch's allocator on the same "
        "operations. Needs an otherwise idle GPU, a C++20 compiler, CUDA 13 and PyTorch.",
        epilog="Exit status: 0 done; 1 ebbpool failed a row, or a peer did not build or start; "
        "2 bad usage, or something is missing.",
    )
    add = parser.add_argument
    add(
        "--sections",
        type=_names_from(SECTIONS),
        default=SECTIONS,
        metavar="A,B",
        help=f"any of {', '.join(SECTIONS)} (default: all)",
    )
    add(
        "--peers",
        type=_names_from([*peer_names, "none"]),
        default=peer_names,
        metavar="A,B",
        help=f"any of {', '.join(peer_names)}, or none (default: all). {C_LIBRARY.name} is "
        f"ebbpool's C library, so that name runs ebbpool alone. {', '.join(HARNESS_SECTIONS)} "
        "always run it",
    )
    add(
        "--traces",
        type=_names_from(trace_names),
        default=trace_names,
        metavar="A,B",
        help="run only these of the recorded traces, in every section (default: all)",
    )
    add(
        "--latency",
        type=_seconds,
        default=1.1,
        metavar="SECONDS",
        help="time single operations for this long on each trace (default: %(default)s)",
    )
    add(
        "--cap",
        type=_seconds,
        default=0.5,
        metavar="SECONDS",
        help="cut a peer's pass after this long, not counting time in which it grows, and after "
        "ten times this in any case (default: %(default)s)",
    )
    add(
        "--timeout",
        type=_seconds,
        default=90,
        metavar="SECONDS",
        help="give up on one run of ebbpool after this long (default: %(default)s)",
    )
    add(
        "--bin-dir",
        type=Path,
        metavar="DIR",
        help="take the Rust programs and libebbpool.so from DIR, not cargo",
    )
    add("--wheels", type=Path, metavar="DIR", help="take RMM's wheels from DIR, not pip")
    add(
        "--out",
        type=Path,
        default=WORK,
        metavar="DIR",
        help="where results.json, tables.md and the chart go (default: target/peers)",
    )
    add(
        "--write-docs",
        action="store_true",
        help="fill the marked regions of docs/performance.md and README.md, and draw the chart",
    )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--build-only", action="store_true", help="build, and measure nothing; needs no GPU")
    instead(
        "--from",
        dest="saved",
        type=Path,
        nargs="+",
        metavar="RESULTS",
        help="render saved results; a later file's sections replace an earlier one's",
    )
    return parser


def _names_from(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def _seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return value
