"""Runs the floor: a bare allocator from outside the project, with no streams and no driver.

`PROGRAM FILE` replays a file of the `export` example, in which one pass on one stream frees all
that it allocates. It prints a line for `floor` and one for `floor-by-address`, which frees as C
does. A line starts with that name, and ends with `ns=` and the warm time of an operation.
"""

import re
from pathlib import Path

from .catalog import FLOOR, FLOOR_BY_ADDRESS, Row
from .commands import SetupError, output_of
from .plan import Operations
from .results import Outcome, failure


def operations(row: Row) -> Operations:
    """Return the file that the floor needs for `row`."""
    return Operations(row, ("--passes", "1", "--one-stream"))


def run(program: Path, file: Path, timeout_s: float) -> dict[str, Outcome]:
    """Return the outcome of each of its two ways."""
    names = (FLOOR, FLOOR_BY_ADDRESS)
    try:
        output = output_of([program, file], timeout_s=timeout_s)
    except SetupError as error:
        return {name: failure("failed", " ".join(str(error).split())) for name in names}
    times = dict(re.findall(r"^(\S+) .*\bns=(\d+(?:\.\d+)?)$", output, re.MULTILINE))
    return {
        name: {"warm_ns_per_op": float(times[name])}
        if name in times
        else failure("failed", f"{program} printed no line for {name}")
        for name in names
    }
