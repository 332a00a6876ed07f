"""The whole command, with scripts standing in for ebbpool's programs."""

import contextlib
import io
import json
import tempfile
import unittest
from pathlib import Path

from peerbench.cli import main
from peerbench.results import load

REPLAY = {"warm_ns_per_op": 42.0, "peak_live_bytes": 1000, "peak_held_bytes": 1020, "failed": 0}
NULLS = {"limit_bytes": None, "driver_held_bytes": None}
BENCH = {
    "multi_stream": [{"streams": 1, "ms": 2.0}, {"streams": 4, "ms": 3.0}],
    "live_blocks": [
        {"blocks": 10, "ns_per_op": 20.0, "bookkeeping_bytes_per_block": 50.0},
        {"blocks": 1000, "ns_per_op": 25.0, "bookkeeping_bytes_per_block": 40.0},
    ],
}


class CommandTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.output = io.StringIO()
        self.enterContext(contextlib.redirect_stdout(self.output))
        self.enterContext(contextlib.redirect_stderr(self.output))

    def measure(self, out: str, sections: str, cases: str = "", *more: str) -> int:
        """Run with an ebbpool whose answers the shell `cases` can change."""
        script = f"""#!/bin/sh
            case "$*" in {cases}
            bench*) echo '{json.dumps(BENCH)}';;
            *) echo '{json.dumps(REPLAY | NULLS)}';;
            esac"""
        for name in ("ebbpool", "export", "measure"):
            (self.folder / name).write_text(script)
            (self.folder / name).chmod(0o755)
        flags = ["--peers", "none", "--timeout", "2", "--bin-dir", str(self.folder)]
        return main([*flags, *more, "--sections", sections, "--out", str(self.folder / out)])

    def test_scaling_is_tabulated(self) -> None:
        self.assertEqual(self.measure("out", "scaling"), 0)
        page = (self.folder / "out" / "tables.md").read_text()
        for line in ("| 4 | 3.000 | 1.50x |", "| 1,000 | 25.0 | 1.25x |"):
            self.assertIn(line, page)

    def test_each_way_of_failing_is_recorded_for_its_row(self) -> None:
        cases = """
            *gpt2*1.03x*--verify*) echo '{}'; exit 1;;
            *resnet*) echo '{}'; echo 'a mark was overwritten' >&2; exit 3;;
            *generate*) kill -KILL $$;;
            *lora*) exec sleep 60;;"""
        self.assertEqual(self.measure("out", "limit", cases), 1)
        rows = load([self.folder / "out" / "results.json"])["limit"].rows
        self.assertEqual(
            [row["ebbpool"].get("failure") for row in rows.values()],
            ["out of memory", "failed", "failed", "hung", *[None] * 10],
        )
        self.assertIn("a mark was overwritten", self.output.getvalue())
        self.assertIn("| llama-lora | hung |", (self.folder / "out" / "tables.md").read_text())

    def test_a_measurement_that_fails_loses_no_other(self) -> None:
        rates = {"attached:1": {"ops_per_s": 2e6}, "attached:16": {"ops_per_s": 25e6}}
        cases = f"*threads*) echo '{json.dumps(rates)}';; *latency*|*copy*) exit 3;;"
        self.assertEqual(self.measure("out", "threads,latency,copy", cases), 1)
        self.assertIn("16 threads | 25.00 |", (self.folder / "out" / "tables.md").read_text())
        self.assertIn("ebbpool on latency gpt2-train and 14 more", self.output.getvalue())

    def test_only_the_chosen_traces_are_run(self) -> None:
        self.assertEqual(self.measure("out", "held-out", "", "--traces", "graph-train"), 0)
        page = (self.folder / "out" / "tables.md").read_text()
        self.assertIn("| graph-train | 42.0 |", page)
        self.assertNotIn("cupy-solver", page)

    def test_a_later_file_replaces_only_its_own_sections(self) -> None:
        self.assertEqual(self.measure("old", "traces,limit", "*--limit*) exit 3;;"), 1)
        self.measure("new", "limit")
        saved = [str(self.folder / name / "results.json") for name in ("old", "new")]
        self.assertEqual(main(["--out", str(self.folder), "--from", *saved]), 0)
        page = (self.folder / "tables.md").read_text()
        self.assertIn("| gpt2-train | 42.0 |", page)
        self.assertNotIn("failed", page)

    def test_what_is_missing_or_malformed_is_named(self) -> None:
        out = ["--out", str(self.folder)]
        without_cuda = ["--peers", "none", "--sections", "scaling"]
        self.assertEqual(main([*out, *without_cuda, "--bin-dir", str(self.folder)]), 2)
        self.assertIn("ebbpool is missing", self.output.getvalue())
        (self.folder / "other.json").write_text("[]")
        self.assertEqual(main([*out, "--from", str(self.folder / "other.json")]), 2)
        self.assertIn("other.json is not a results.json", self.output.getvalue())
