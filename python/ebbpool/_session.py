"""What each Python process under `ebbpool run` does at its start and at its exit."""

import atexit
import os
import sys
import warnings
from pathlib import Path

from . import _native
from ._default import default_pool
from ._errors import Error
from ._install import install

FIRST_PROCESS = "EBBPOOL_RUN_PID"
STATS = "EBBPOOL_RUN_STATS"
LOG = "EBBPOOL_LOG"


def start() -> None:
    if not _is_first():
        _take_own_log()
    os.register_at_fork(after_in_child=_take_own_log)
    if os.environ.get(STATS):
        atexit.register(_print_stats)
    try:
        install()
    except Error as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _is_first() -> bool:
    return os.environ.get(FIRST_PROCESS) == str(os.getpid())


def _take_own_log() -> None:
    if (name := os.environ.get(LOG)) and "{pid}" not in name:
        log = Path(name)
        os.environ[LOG] = str(log.with_name(f"{log.stem}.{{pid}}{log.suffix}"))


def _print_stats() -> None:
    lines = [line for device in _native.devices_in_use() if (line := _describe(device))]
    if not lines and _is_first():
        lines = ["nothing was allocated from a default pool"]
    if lines and sys.stderr:
        # One write, as other processes share the stream.
        sys.stderr.write("".join(f"ebbpool: process {os.getpid()}: {line}\n" for line in lines))


def _describe(device: int) -> str | None:
    pool = default_pool(device)
    stats = pool.stats()
    if not (stats.allocations or stats.failed_allocations):
        return None
    return (
        f"{f'GPU {device}' if pool.backend == 'cuda' else 'host'}: "
        f"peak live {_mib(stats.peak_live_bytes)}, peak held {_mib(stats.peak_held_bytes)}, "
        f"given back {_mib(stats.released_bytes)}, allocations {stats.allocations}, "
        f"failed {stats.failed_allocations}, collections {stats.collections}"
    )


def _mib(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"
