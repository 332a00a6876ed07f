"""What each Python process under `ebbpool run` does at its start and at its exit."""

import atexit
import os
from pathlib import Path

from . import _native, _unhooked
from ._default import default_pool
from ._errors import Error
from ._install import try_install
from ._pool import Pool
from ._run_variables import FIRST_PROCESS, LOG, REPORT, STATS
from ._stderr import die, say

_UNUSED = "nothing was allocated from a default pool"


def start() -> None:
    if not _is_first():
        _take_own_log()
    os.register_at_fork(after_in_child=_take_own_log)
    if os.environ.get(STATS):
        atexit.register(_print_stats)
    if report := os.environ.get(REPORT):
        atexit.register(_write_reports, Path(report))
    try:
        problems = try_install()
    except ValueError as error:
        # Python would go on after an exception here, with nothing hooked.
        die(2, str(error))
    for library, problem in problems.items():
        _unhooked.tell(library, problem)


def _is_first() -> bool:
    return os.environ.get(FIRST_PROCESS) == str(os.getpid())


def _take_own_log() -> None:
    if (name := os.environ.get(LOG)) and "{pid}" not in name:
        os.environ[LOG] = str(_tagged(Path(name), "{pid}"))


def _tagged(path: Path, tag: object) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def _used_pools() -> list[Pool]:
    pools = [(pool := default_pool(device), pool.stats()) for device in _native.devices_in_use()]
    return [pool for pool, stats in pools if stats.allocations or stats.failed_allocations]


def _write_reports(path: Path) -> None:
    pools = _used_pools()
    if not pools and _is_first():
        say(f"{_UNUSED}, so there is no report")
    path = path if _is_first() else _tagged(path, os.getpid())
    for pool in pools:
        file = path if pool is pools[0] else _tagged(path, f"gpu{pool.device}")
        try:
            pool.report(file)
            say(f"the report is {file}")
        except (Error, OSError, ValueError) as error:
            say(str(error))


def _print_stats() -> None:
    lines = [_describe(pool) for pool in _used_pools()]
    say(*(lines or ([_UNUSED] if _is_first() else [])))


def _describe(pool: Pool) -> str:
    stats = pool.stats()
    return (
        f"{f'GPU {pool.device}' if pool.backend == 'cuda' else 'host'}: "
        f"peak live {_mib(stats.peak_live_bytes)}, peak held {_mib(stats.peak_held_bytes)}, "
        f"given back {_mib(stats.released_bytes)}, allocations {stats.allocations}, "
        f"failed {stats.failed_allocations}, collections {stats.collections}"
    )


def _mib(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"
