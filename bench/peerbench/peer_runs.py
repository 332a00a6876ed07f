"""Runs one peer over many rows, and turns the events of cpp/harness.hpp into outcomes.

Starting CUDA is slow, so one process takes as many rows as it can. When it dies or hangs, only the
row in hand is marked, and a new process takes the rest.
"""

import contextlib
import json
import os
import select
import statistics
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from .commands import ending, last_words
from .results import Outcome, failure

Event = dict[str, Any]
NOT_RUN = "not run"
# Each hang costs all the patience, so after this many in one mode its other rows are given up.
_MOST_HANGS = 2


def run_peer(
    command: Sequence[str], environment: Mapping[str, str], tasks: Sequence[str], patience_s: float
) -> Iterator[Outcome]:
    """Yield one outcome for each task, in order. Silence for `patience_s` counts as a hang."""
    # The user's own settings would make it another allocator than the one named.
    settings = ("PYTORCH_", "EBBPOOL_")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(settings)}
    modes = [task.partition(":")[0] for task in tasks]
    hangs: Counter[str] = Counter()
    done = 0
    while done < len(tasks):
        outcomes: Iterable[Outcome]
        if hangs[modes[done]] >= _MOST_HANGS:
            outcomes = [failure(NOT_RUN, f"{_MOST_HANGS} rows like it have hung")]
        else:
            outcomes = _run_process(command, {**inherited, **environment}, tasks[done:], patience_s)
        for outcome in outcomes:
            hangs[modes[done]] += outcome.get("failure") == "hung"
            done += 1
            yield outcome


def outcome_of(events: Sequence[Event]) -> Outcome:
    """Reduce the events of one row to its figures, keeping all that came before any failure."""
    outcome: Outcome = {}
    for event in events:
        if event["event"] == "figures":
            outcome |= {key: value for key, value in event.items() if key != "event"}
        elif event["event"] == "setup":
            outcome["setup_ms"] = event["ns"] / 1e6
            outcome["setup_bytes"] = event["held"]
        elif event["event"] == "failure":
            outcome |= failure(event["kind"], event["detail"])
    if rounds := [event for event in events if event["event"] == "round"]:
        outcome["ops_per_s"] = statistics.median_high(r["ops"] * 1e9 / r["ns"] for r in rounds)
    passes = [event for event in events if event["event"] == "pass"]
    if passes:
        outcome["first_pass_ms"] = passes[0]["ns"] / 1e6
        outcome["first_pass_ops"] = passes[0]["ops"]
        outcome["mean_pass_ms"] = statistics.mean(each["ns"] for each in passes) / 1e6
        outcome["driver_held_bytes"] = max(each["held"] for each in passes)
    if warm := passes[1:]:
        # Passes of different lengths do not compare, and the longest say most about the row.
        ops = max(each["ops"] for each in warm)
        times = [each["ns"] for each in warm if each["ops"] == ops]
        # Of two middle passes, the peer gets the faster.
        outcome["warm_ns_per_op"] = statistics.median_low(times) / ops
        outcome["warm_ops"] = ops
        outcome["warm_passes"] = len(times)
    return outcome


def _run_process(
    command: Sequence[str], environment: Mapping[str, str], tasks: Sequence[str], patience_s: float
) -> Iterator[Outcome]:
    """Yield the outcomes of one process: always at least one, so that the caller advances."""
    row: list[Event] | None = None
    began = hung = False
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
        subprocess.Popen(
            [*command, *tasks], env=environment, stdout=subprocess.PIPE, stderr=stderr
        ) as process,
    ):
        try:
            assert process.stdout is not None
            for event in _events(process.stdout, patience_s):
                if event["event"] == "begin":
                    row, began = [], True
                elif row is not None and event["event"] == "end":
                    yield outcome_of(row)
                    row = None
                elif row is not None:
                    row.append(event)
            process.wait(patience_s)
        except (TimeoutError, subprocess.TimeoutExpired):
            hung = True
        finally:
            process.kill()
        status = process.wait()
        stderr.seek(0)
        how = f"silent for {patience_s:g} s" if hung else ending(status)
        detail = f"{how}. {last_words(stderr.read())}".strip()
    if row is not None:
        yield outcome_of(row) | failure("hung" if hung else "crashed", detail)
    elif not began:
        yield from (failure(NOT_RUN, detail) for _ in tasks)


def _events(pipe: IO[bytes], patience_s: float) -> Iterator[Event]:
    pending = b""
    while True:
        if not select.select([pipe], [], [], patience_s)[0]:
            raise TimeoutError
        chunk = os.read(pipe.fileno(), 1 << 16)
        if not chunk:
            return
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            # The libraries may print lines of their own.
            if line.startswith(b'{"event":'):
                with contextlib.suppress(json.JSONDecodeError):
                    yield json.loads(line)
