"""`ebbpool run`. The process becomes the program, and each Python finds `_startup` on its path."""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from . import _native, _program, _skip
from ._libraries import LIBRARIES
from ._outputs import conflict, is_stream
from ._pages import Pages
from ._pool import Pool
from ._run_variables import DIRECTORY, FIRST_PROCESS, LIMIT, LOG, MODULES, REPORT, STATS, VERSION
from ._stderr import say

_STARTUP = str(Path(__file__).absolute().with_name("_startup"))


def main(arguments: list[str]) -> int:
    """Returns only if the program cannot be started."""
    parser = _parser()
    ours, words = _split(arguments)
    options = parser.parse_args(ours)
    options.log = options.log or os.environ.get(LOG)
    if os.pathsep in _STARTUP:
        parser.error(f"PYTHONPATH cannot name {_STARTUP}: call ebbpool.install() in the program")
    try:
        program = _program.find(words)
        _check_outputs(options, program)
        skipped = _skip.skipped(*options.skip)
    except ValueError as error:
        parser.error(str(error))
    if not program.is_python:
        say(
            f"{program.file} is not a Python program, so only the Python processes that it starts "
            "with this environment are on the pool"
        )

    try:
        variables = _environment(options, skipped)
        if options.log and not is_stream(Path(options.log)):
            # The list in which the C library notes the logs of this run. See its names.rs.
            os.memfd_create(f"ebbpool-logs-{os.getpid()}", 0)
        if options.report:
            variables[DIRECTORY] = tempfile.mkdtemp(prefix="ebbpool-")
            Pages(Path(variables[REPORT]), Path(variables[DIRECTORY]), os.getpid()).watch()
        # Python ignores these, and the program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(program.file, program.arguments, variables)
    except OSError as error:
        is_orphan = isinstance(error, FileNotFoundError) and error.filename == program.file
        cause = "its interpreter does not exist" if is_orphan else error
        print(f"error: cannot start {program.file}: {cause}", file=sys.stderr)
        return 3


def _check_outputs(options: argparse.Namespace, program: _program.Program) -> None:
    outputs = {what: Path(name) for what in ("log", "report") if (name := getattr(options, what))}
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        raise ValueError("--report and --log name the same file")
    for what, name in outputs.items():
        if found := conflict(what, name, [program.file, *program.arguments[1:]]):
            raise ValueError(f"the {what} would overwrite {found}: choose another name")


def _environment(options: argparse.Namespace, skipped: frozenset[str]) -> dict[str, str]:
    variables = dict(os.environ)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.getenv("PYTHONPATH")]))
    variables[FIRST_PROCESS] = str(os.getpid())
    variables[VERSION] = _native.version()
    variables[MODULES] = ",".join(each.module for each in LIBRARIES if each.name not in skipped)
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
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | COMMAND) [ARGS]...",
        description="Run a Python script, a module, or a command such as torchrun or pytest, with "
        "PyTorch, CuPy, Numba, RMM and cuda.core on one pool a device in each Python process. The "
        "exit status is the program's, or 3 if its Python lacks this ebbpool, or if a library that "
        "cannot be hooked would escape the limit, the log or the report.",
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
    _skip.add_option(parser)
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


def _destination(text: str) -> str:
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a directory")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no directory {str(path.parent)!r}")
    return text
