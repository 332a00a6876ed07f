"""What a run measured, and the results.json that holds it.

Figures compare only within one run, so a section carries its own machine and is replaced whole.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .commands import SetupError

# One allocator on one row. For ebbpool it is the command's JSON, and a peer's uses the same keys.
# Where something went wrong, `failure` says what in a word or two, and `detail` says more.
Outcome = dict[str, Any]


@dataclass
class Section:
    """Outcomes by row, and then by allocator."""

    machine: str
    cap_s: float
    rows: dict[str, dict[str, Outcome]] = field(default_factory=dict)


Results = dict[str, Section]


def failure(kind: str, detail: str) -> Outcome:
    """Return the outcome of something that went wrong."""
    return {"failure": kind, "detail": detail}


def save(results: Results, path: Path) -> None:
    """Write `path` in one step, so that a run that is killed leaves a readable file."""
    unfinished = path.with_suffix(".tmp")
    sections = {name: asdict(section) for name, section in results.items()}
    unfinished.write_text(json.dumps(sections, indent=1) + "\n", "utf-8")
    unfinished.replace(path)


def load(paths: Iterable[Path]) -> Results:
    """Read results. A section in a later file replaces the same section of an earlier one."""
    results: Results = {}
    for path in paths:
        try:
            for name, section in json.loads(path.read_text("utf-8")).items():
                results[name] = Section(**section)
        except (ValueError, TypeError, AttributeError) as error:
            raise SetupError(f"{path} is not a results.json from bench/peers: {error}") from error
    return results
