"""What each Python process under `ebbpool run` does at its start and at its exit."""

import atexit
import functools
import os
import sys

from . import _native, _unhooked
from ._install import try_install
from ._run_variables import REPORT, SITES
from ._stderr import die

_SWITCH = dict.fromkeys(("1", "on", "true", "yes"), True) | dict.fromkeys(
    ("0", "off", "false", "no"), False
)


def start() -> None:
    _native.start_run()
    os.register_at_fork(after_in_child=_after_fork)
    # The C library would wait for `exit`, by when Python has dropped the program's own pools.
    atexit.register(_finish)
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


def _after_fork() -> None:
    # A forked worker runs no `atexit` function. It runs the finalizers that it gets after the fork.
    if util := sys.modules.get("multiprocessing.util"):
        last = functools.partial(util.Finalize, None, exitpriority=-99)
        util.register_after_fork(_finish, last)


def _finish() -> None:
    _native.finish_run()
