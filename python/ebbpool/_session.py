"""What each Python process under `ebbpool run` does at its start and at its exit."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from pathlib import Path

from . import _native, _unhooked
from ._default import default_pool
from ._errors import Error
from ._install import try_install
from ._outputs import is_stream, tagged
from ._pages import Pages
from ._pool import Pool
from ._run_variables import FIRST_PROCESS, LOG, REPORT, SITES, STATS
from ._stderr import die, say_at_exit

_UNUSED = "nothing was allocated from a default pool in this process"
_SWITCH = dict.fromkeys(("1", "on", "true", "yes"), True) | dict.fromkeys(
    ("0", "off", "false", "no"), False
)

# The logs of the program that this process ran before an `exec`.
_earlier: set[Path] = set()
# Where the log went, if this process could not have one.
_denied_log: str | None = None
_finished = _printed = False
_printing = threading.Lock()


def start() -> None:
    _begin()
    os.register_at_fork(after_in_child=_after_fork)
    atexit.register(_finish)
    if os.environ.get(STATS):
        _native.before_termination(_print_stats)
    try:
        if _wants_sites():
            _native.name_sites()
        problems = try_install()
    except ValueError as error:
        # Python would go on after an exception here, with nothing hooked.
        die(2, str(error))
    for library, problem in problems.items():
        _unhooked.tell(library, problem)


def _wants_sites() -> bool:
    text = os.environ.get(SITES, "").strip().lower()
    if text and text not in _SWITCH:
        raise ValueError(f"{SITES} must be on or off, not {text!r}")
    return _SWITCH.get(text, bool(os.environ.get(REPORT)))


def _begin() -> None:
    global _earlier, _denied_log, _finished, _printed, _printing
    _finished, _printed, _printing = False, False, threading.Lock()
    _earlier = pages.entries(os.getpid()) if (pages := Pages.of_this_run()) else set()
    if not _is_first() and (name := os.environ.get(LOG)) and "{pid}" not in name:
        if is_stream(Path(name)):
            # Rows of two processes in one stream are no log, and this one's may be another pipe.
            _denied_log = os.environ.pop(LOG)
        else:
            os.environ[LOG] = str(tagged(Path(name), "{pid}"))


def _after_fork() -> None:
    _begin()
    # A forked worker runs no `atexit` function. It runs the finalizers that it gets after the fork.
    if util := sys.modules.get("multiprocessing.util"):
        last = functools.partial(util.Finalize, None, exitpriority=-99)
        util.register_after_fork(_finish, last)


def _finish() -> None:
    global _finished
    if _finished:
        return
    _finished, pools = True, _used_pools()
    _native.finish_logs()
    for device in _native.default_devices():
        # In case another copy of the C library has the pools.
        with contextlib.suppress(Error):
            default_pool(device).flush_log()
    if pages := Pages.of_this_run():
        has_page = pages.write(pools, pages.entries(os.getpid()) - _earlier)
        if _is_first():
            if not has_page:
                say_at_exit(f"{_UNUSED}, so it has no report")
            pages.write_for_the_dead(_earlier)
    if os.environ.get(STATS):
        _print_stats()
    if pools and _denied_log:
        say_at_exit(f"this process has no log, as {_denied_log} is the first process's")
    _native.end_if_terminated()


def _is_first() -> bool:
    return os.environ.get(FIRST_PROCESS) == str(os.getpid())


def _used_pools() -> list[Pool]:
    pools = [(pool := default_pool(device), pool.stats()) for device in _native.default_devices()]
    return [pool for pool, stats in pools if stats.allocations or stats.failed_allocations]


def _print_stats() -> None:
    """Once, though a worker of a pool is often terminated just as it exits."""
    global _printed
    with _printing:
        if not _printed:
            _printed, lines = True, [_describe(pool) for pool in _used_pools()]
            say_at_exit(*(lines or ([_UNUSED] if _is_first() else [])))


def _describe(pool: Pool) -> str:
    stats = pool.stats()
    spilled = f", peak spilled {_mib(stats.peak_spilled_bytes)}" if stats.peak_spilled_bytes else ""
    return (
        f"{f'GPU {pool.device}' if pool.backend == 'cuda' else 'host'}: "
        f"peak live {_mib(stats.peak_live_bytes)}, peak held {_mib(stats.peak_held_bytes)}, "
        f"given back {_mib(stats.released_bytes)}, allocations {stats.allocations}, "
        f"failed {stats.failed_allocations}, collections {stats.collections}{spilled}"
    )


def _mib(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"
