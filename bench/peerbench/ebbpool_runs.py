"""Runs the `ebbpool` command, as a user would, and takes its JSON as the outcome."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .catalog import COPY_MIB, Row
from .commands import ending, last_words
from .results import Outcome, failure

_OUT_OF_MEMORY = 1


@dataclass(frozen=True)
class Ebbpool:
    """The command, its companion example, and how long one run of either may take."""

    program: Path
    example: Path
    timeout_s: float

    def replay(self, row: Row, *flags: str) -> Outcome:
        """Replay one row."""
        source = [str(row.log)] if row.log else ["--workload", row.name]
        return self._run("replay", *source, *flags)

    def bench(self) -> Outcome:
        """Run the grid and the scaling benchmarks."""
        return self._run("bench")

    def switches(self, row: Row) -> Outcome:
        """Time one row with automatic release and tracking on and off."""
        return self._measure("switches", row.source)

    def burst(self) -> Outcome:
        """Time the return of a burst."""
        return self._measure("burst")

    def threads(self, cases: Sequence[str]) -> list[Outcome]:
        """Measure the throughput of each case."""
        return _each(self._measure("threads", *cases), cases)

    def latency(self, rows: Sequence[Row], seconds: float) -> list[Outcome]:
        """Time single warm operations, for `seconds` on each row."""
        sources = [row.source for row in rows]
        patient = replace(self, timeout_s=self.timeout_s + seconds * len(rows))
        return _each(patient._measure("latency", str(round(seconds * 1000)), *sources), sources)

    def copy(self) -> Outcome:
        """Time a large copy in each kind of memory."""
        return self._measure("copy", str(COPY_MIB))

    def _measure(self, *arguments: str) -> Outcome:
        return self._outcome_of([str(self.example), "--backend", "cuda", *arguments])

    def _run(self, *arguments: str) -> Outcome:
        return self._outcome_of([str(self.program), *arguments, "--backend", "cuda", "--json"])

    def _outcome_of(self, command: list[str]) -> Outcome:
        try:
            done = subprocess.run(
                command,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout_s,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return failure("hung", f"not done after {self.timeout_s:g} s")
        detail = f"{ending(done.returncode)}. {last_words(done.stderr)}".strip()
        try:
            outcome: Outcome = json.loads(done.stdout)
        except json.JSONDecodeError:
            return failure("failed", f"printed no JSON; {detail}")
        if done.returncode == _OUT_OF_MEMORY:
            return outcome | failure("out of memory", detail)
        if done.returncode != 0:
            return outcome | failure("failed", detail)
        return outcome


def _each(outcome: Outcome, names: Sequence[str]) -> list[Outcome]:
    """Split the outcome of a run over several names. If the run failed, each of them did."""
    whole = outcome if "failure" in outcome else failure("failed", "it was not reported")
    return [outcome.get(name, whole) for name in names]


def grid_cell(bench: Outcome, row: Row) -> Outcome:
    """Pick one cell out of the outcome of `ebbpool bench`."""
    if "failure" in bench:
        return failure(bench["failure"], bench["detail"])
    cells: list[Outcome] = [cell for cell in bench.get("grid", []) if cell["workload"] == row.name]
    return cells[0] if cells else failure("failed", f"ebbpool bench did not report {row.name}")
