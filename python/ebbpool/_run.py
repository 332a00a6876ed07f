"""`ebbpool run`. The process becomes a plain `python`, which finds `_startup` on its path."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from . import _skip
from ._outputs import expansions, is_stream, would_destroy
from ._pages import Pages
from ._pool import Pool
from ._run_variables import DIRECTORY, FIRST_PROCESS, LIMIT, LOG, REPORT, STATS

_STARTUP = str(Path(__file__).absolute().with_name("_startup"))


def main(arguments: list[str]) -> int:
    """Returns only if the program cannot be started."""
    parser = _parser()
    ours, program = _split(arguments)
    options = parser.parse_args(ours)
    if program in ([], ["-m"], ["--"]):
        parser.error("give a script, or -m and a module")
    options.log = options.log or os.environ.get(LOG)
    _check_outputs(parser, options, program)
    if os.pathsep in _STARTUP:
        parser.error(f"PYTHONPATH cannot name {_STARTUP}: call ebbpool.install() in the program")
    try:
        skipped = _skip.skipped().union(*options.skip)
    except ValueError as error:
        parser.error(str(error))

    try:
        variables = _environment(options, skipped)
        if options.log and not is_stream(Path(options.log)):
            # The list in which the C library notes the logs of this run. See its names.rs.
            os.memfd_create(f"ebbpool-logs-{os.getpid()}", 0)
        if options.report:
            variables[DIRECTORY] = tempfile.mkdtemp(prefix="ebbpool-")
            Pages(Path(variables[REPORT]), Path(variables[DIRECTORY]), os.getpid()).watch()
        os.execve(sys.executable, [sys.executable, *program], variables)
    except OSError as error:
        print(f"error: cannot start {sys.executable}: {error}", file=sys.stderr)
        return 3


def _check_outputs(
    parser: argparse.ArgumentParser, options: argparse.Namespace, program: list[str]
) -> None:
    outputs = {what: Path(name) for what in ("log", "report") if (name := getattr(options, what))}
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        parser.error("--report and --log name the same file")
    for what, name in outputs.items():
        for path in expansions(name) if what == "log" else [name]:
            if victim := would_destroy(path, program):
                parser.error(
                    f"the {what} would overwrite {path}, which is {victim}: choose another name"
                )


def _environment(options: argparse.Namespace, skipped: frozenset[str]) -> dict[str, str]:
    variables = dict(os.environ)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.getenv("PYTHONPATH")]))
    variables[FIRST_PROCESS] = str(os.getpid())
    if options.limit is not None:
        variables[LIMIT] = options.limit
    if skipped:
        variables[_skip.VARIABLE] = ",".join(sorted(skipped))
    if options.stats:
        variables[STATS] = "1"
    if options.report is not None:
        variables[REPORT] = str(Path(options.report).absolute())
        variables["EBBPOOL_HISTORY"] = "1"
    if options.log:
        variables[LOG] = str(Path(options.log).absolute())
    return variables


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ebbpool run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]...",
        description="Run a Python program, and the Python processes that it starts, with PyTorch, "
        "CuPy, Numba and RMM on one pool a device. The exit status is the program's, or 3 if a "
        "library that cannot be hooked would escape the limit, the log or the report.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--limit",
        metavar="SIZE",
        type=_size,
        help="the most that each process may hold on a device: 8GiB, or 80%%",
    )
    parser.add_argument(
        "--log",
        metavar="FILE",
        type=_destination,
        help="log every allocation and free. A child process adds its id to the name",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=_destination,
        help="at exit, write a page on where the memory went. A child process adds its id",
    )
    parser.add_argument(
        "--stats",
        action="store_true",
        help="print each pool's statistics on standard error at exit",
    )
    parser.add_argument(
        "--skip",
        metavar="LIBRARY",
        type=_libraries,
        action="append",
        default=[],
        help="leave torch, cupy, numba or rmm on its own allocator, or with `driver` do not stand "
        "in front of the CUDA driver. It may be repeated",
    )
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the rest, which `argparse` would not leave exactly as it is."""
    index = 0
    while index < len(arguments):
        word = arguments[index]
        if word in ("-", "--") or word.startswith("-m") or not word.startswith("-"):
            break
        index += 2 if word in ("--limit", "--log", "--report", "--skip") else 1
    return arguments[:index], arguments[index:]


def _size(text: str) -> str:
    # The pool that reads the size must not act on the program's settings, such as its log.
    hidden = {
        name: os.environ.pop(name) for name in [*os.environ] if name.upper()[:8] == "EBBPOOL_"
    }
    try:
        Pool(backend="host")._parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    finally:
        os.environ.update(hidden)
    return text


def _libraries(text: str) -> frozenset[str]:
    try:
        return _skip.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _destination(text: str) -> str:
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a directory")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no directory {str(path.parent)!r}")
    return text
