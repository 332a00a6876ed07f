"""What happens when a library is off the pool: the user is told, or the run fails."""

import functools
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ._run_variables import FIRST_PROCESS, LIMIT, LOG, REPORT
from ._stderr import die, say

_REQUESTS = {LIMIT: "limit", LOG: "log", REPORT: "report"}


def tell(library: str, problem: str, stacklevel: int = 1) -> None:
    """`library` is the name that `--skip` takes, and `stacklevel` is as for `warnings.warn`."""
    asked = [request for variable, request in _REQUESTS.items() if os.environ.get(variable)]
    if asked and FIRST_PROCESS in os.environ:
        die(
            3,
            f"{problem}\nThe {' and the '.join(asked)} would not cover {library}. "
            f"To run without it on the pool, add --skip {library}",
        )
    say(problem)
    _warn_without_printing(problem, stacklevel + 1)


def _warn_without_printing(text: str, stacklevel: int) -> None:
    """For programs that record warnings or make them errors. The user has seen the text already."""
    usual = warnings.formatwarning

    def format_others(message: Warning | str, *rest: Any, **named: Any) -> str:
        return "" if str(message) == text else usual(message, *rest, **named)

    warnings.formatwarning = format_others
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=stacklevel + 1)
    finally:
        warnings.formatwarning = usual


def watch_replacement(
    owner: ModuleType, setter: str, library: str, is_ours: Callable[[object], bool]
) -> None:
    """Says so when the program gives `library` another allocator through that function of `owner`.

    That is no failure, as the new one may draw on another library that is on the pool.
    """
    original = getattr(owner, setter)

    @functools.wraps(original)
    def replace(allocator: object = None) -> None:
        original(allocator)
        if not is_ours(allocator):
            say(f"{setter} gives {library} another allocator, which ebbpool does not limit or log")

    setattr(owner, setter, replace)
