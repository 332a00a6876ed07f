"""The framework harness: its logic on scripted workers, and its processes on stand-in libraries."""

import contextlib
import io
import os
import tempfile
import threading
import unittest
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from framebench import catalog, cli, measures, tables
from framebench.catalog import DEFAULT, EXPANDABLE, OURS, OUT_OF_MEMORY, Program
from framebench.measures import Row
from framebench.workers import Outcome

PROGRAM = Program("toy", Path("toy.py"), ("torch",))
CRASH = {"failure": "error", "detail": ""}
MIB = 1 << 20


class Scripted:
    def __init__(self, device: "Device", allocator: str) -> None:
        self.device, self.allocator = device, allocator

    def run(self, **request: object) -> Outcome:
        self.device.order.append(self.allocator)
        return self.device.script(self, request)

    def close(self) -> None:
        self.device.held.pop(self, None)


class Device:
    """A gauge, whose workers all answer through `script`."""

    def __init__(self, script: Callable[[Scripted, dict[str, Any]], Outcome]) -> None:
        self.script = script
        self.held: dict[Scripted, int] = {}
        self.order: list[str] = []
        self.passing = 0
        self.bench = measures.Bench(self.start, self, rounds=3)

    def start(self, _program: Program, allocator: str, _variables: Mapping[str, str]) -> Scripted:
        return Scripted(self, allocator)

    def swell(self, size: int) -> None:
        """Use `size` more, until a poller has seen it."""
        self.passing = size if threading.active_count() > 1 else 0

    def used_bytes(self) -> int:
        passing, self.passing = self.passing, 0
        return 7 + passing + sum(list(self.held.values()))


def lines(measure: str, row: Row) -> list[str]:
    text = tables.render({f"{measure}/toy": row})
    return [line for line in text.splitlines() if line.startswith("| toy")]


class Measures(unittest.TestCase):
    def test_timed_runs_take_turns_after_a_first_that_is_not_timed(self) -> None:
        def script(worker: Scripted, _: object) -> Outcome:
            is_first = worker not in device.held
            # The first run leaves a context, which the peak includes.
            device.held[worker] = MIB
            if not is_first:
                device.swell({OURS: 9, DEFAULT: 29, EXPANDABLE: 19}[worker.allocator] * MIB)
            return {
                "seconds": 99 if is_first else {OURS: 2.04, DEFAULT: 3}.get(worker.allocator, 2)
            }

        device = Device(script)
        row = measures.wall_time(device.bench, PROGRAM)
        self.assertEqual(device.order[3::3], [OURS, DEFAULT, EXPANDABLE])
        self.assertEqual(row[DEFAULT]["seconds"], [3, 3, 3])
        time, peak = lines("time", row)
        self.assertTrue(time.endswith("| +2.0% |"), time)
        self.assertEqual(peak, "| toy | 10 | 30 | 20 |")

    def test_side_by_side_the_untimed_runs_overlap(self) -> None:
        together = threading.Barrier(4, timeout=30)
        device = Device(lambda *_: {"digests": {"a": together.wait() >= 0}})
        device.bench.side_by_side = True
        line = lines("results", measures.results(device.bench, PROGRAM))[0]
        self.assertIn("| same | same | same |", line)

    def test_a_crash_is_named_and_not_compared(self) -> None:
        def script(worker: Scripted, _: object) -> Outcome:
            return CRASH if worker.allocator == EXPANDABLE else {"seconds": 1}

        line = lines("time", measures.wall_time(Device(script).bench, PROGRAM))[0]
        self.assertTrue(line.endswith("| error | n/a |"), line)

    def test_results_are_compared_where_the_default_allocator_repeats_them(self) -> None:
        def verdict(ours: str, default: str, again: str) -> str:
            given = {OURS: ours, DEFAULT: default, measures.REPEAT: again}
            row = {name: {"digests": dict(zip("ab", given[name], strict=False))} for name in given}
            return lines("results", row)[0].removeprefix("| toy ")

        self.assertEqual(verdict("11", "12", "13"), "| same | same | n/a | a | b |")
        self.assertEqual(verdict("1", "12", "12"), "| differs: b | same | n/a | a, b |  |")
        self.assertEqual(verdict("", "", ""), "| n/a | n/a | n/a |  |  |")

    def test_a_pattern_names_a_measure_a_program_or_a_row(self) -> None:
        self.assertEqual(
            list(catalog.rows(Path(), ["three_*", "small_*ate", "results/*lora"])),
            [
                "time/small_batch_generate",
                "time/three_stream_inference",
                "results/llama_lora",
                "results/small_batch_generate",
            ],
        )


STAND_INS = {
    "torchvision.py": "",
    "torch.py": """
class OutOfMemoryError(RuntimeError): ...
class cuda:
    synchronize = empty_cache = lambda: None
""",
    "ebbpool/__init__.py": """
import types
trim = lambda: None
stats = lambda: types.SimpleNamespace(allocations=1)
""",
    "ebbpool/__main__.py": """
import runpy, sys
assert sys.argv[1:3] == ["run", "-m"]
del sys.argv[:3]
runpy.run_module(sys.argv[0], run_name="__main__")
""",
    "programs.py": """
import os, sys, torch
assert sys.argv[1:] == ["resnet_train"]
print("not a reply")
assert "EBBPOOL_LIMIT" not in os.environ
if os.getenv("PYTORCH_ALLOC_CONF"):
    raise torch.OutOfMemoryError
if "ebbpool" in sys.modules and os.path.exists(__file__ + ".fail"):
    raise ValueError
""",
}


class Processes(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "ebbpool").mkdir()
        for name, text in STAND_INS.items():
            (self.folder / name).write_text(text)
        strays = {"PYTORCH_ALLOC_CONF": "x", "EBBPOOL_LIMIT": "1"}
        self.enterContext(mock.patch.dict(os.environ, strays, PYTHONPATH=str(self.folder)))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        self.errors = self.enterContext(contextlib.redirect_stderr(io.StringIO()))

    def measure(self, file: str, *arguments: str) -> int:
        paths = ["--programs", str(self.folder / "programs.py"), "--json", str(self.folder / file)]
        return cli.measure(cli.parse(["run", *paths, *arguments]), Device(lambda *_: {}), "a toy")

    def test_each_allocator_gets_its_own_settings(self) -> None:
        (self.folder / "programs.py.fail").touch()
        self.assertEqual(self.measure("a.json", "--only", "time/resnet*"), 0)
        row = cli.load([self.folder / "a.json"])["time/resnet_train"]["outcomes"]
        found = {name: outcome.get("failure") for name, outcome in row.items()}
        self.assertEqual(found, {OURS: "error", DEFAULT: None, EXPANDABLE: OUT_OF_MEMORY})

    def test_saved_rows_are_skipped_and_outlast_the_budget_and_later_files_win(self) -> None:
        self.assertEqual(self.measure("a.json", "--only", "time/resnet*"), 0)
        self.assertEqual(self.measure("a.json", "--only", "resnet*", "--budget", "0"), 1)
        self.assertIn("--only results/resnet_train", self.errors.getvalue())
        (self.folder / "torchvision.py").write_text("raise ImportError('no such wheel')")
        self.measure("b.json", "--only", "time/resnet*")
        self.assertIn("no such wheel", self.errors.getvalue())
        first, second = self.folder / "a.json", self.folder / "b.json"
        self.assertIn("exit status 1", cli.report(cli.load([first, second])))
        self.assertNotIn("exit status", cli.report(cli.load([second, first])))
