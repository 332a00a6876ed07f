"""The real C++ harness and its Python caller, around the toy peer in standins/."""

import shutil
import struct
import tempfile
import time
import unittest
from collections.abc import Sequence
from pathlib import Path

from peerbench.build import SOURCES, compile_program
from peerbench.libraries import Library
from peerbench.peer_runs import NOT_RUN, run_peer
from peerbench.results import Outcome

STANDINS = Path(__file__).parent / "standins"
OUT_OF_MEMORY, CRASH, HANG, LEAK, SLOW, SLOW_TO_GROW, SLOW_TO_FREE = range(1, 8)

Ops = Sequence[tuple[int, int, int]]  # size, slot, stream
PLAIN: Ops = [(1000, 0, 0), (500, 1, 0), (0, 0, 0)]


def left_live(size: int, count: int = 1) -> Ops:
    return [(size, slot, 0) for slot in range(count)]


@unittest.skipUnless(shutil.which("g++"), "needs g++")
class HarnessTest(unittest.TestCase):
    folder: Path
    toy: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        headers = Library("stand-in", (STANDINS, SOURCES), ())
        cls.toy = compile_program(STANDINS / "toy.cpp", [headers], cls.folder)

    def run_rows(
        self, *rows: Ops, mode: str = "speed", cap_s: float = 0.1, patience_s: float = 20
    ) -> list[Outcome]:
        files = [self.folder / f"{index}.ops" for index in range(len(rows))]
        for file, ops in zip(files, rows, strict=True):
            file.write_bytes(b"".join(struct.pack("<QII", *op) for op in ops))
        return list(run_peer([str(self.toy), "toy", mode, str(cap_s)], {}, files, patience_s))

    def test_each_row_gets_a_fresh_peer_and_leftovers_are_freed_between_passes(self) -> None:
        first, second = self.run_rows(PLAIN, left_live(100), cap_s=5)
        self.assertEqual((first["peak_live_bytes"], first["driver_held_bytes"]), (1500, 1500))
        self.assertEqual((first["warm_ops"], first["warm_passes"]), (3, 4))
        self.assertEqual(second["driver_held_bytes"], 100)

    def test_streams_are_kept_apart(self) -> None:
        (row,) = self.run_rows([(100, 0, 0), (0, 0, 0), (100, 0, 1), (0, 0, 1)])
        self.assertEqual((row["peak_live_bytes"], row["driver_held_bytes"]), (100, 200))

    def test_a_slow_peer_is_cut_and_still_gets_a_warm_figure(self) -> None:
        (row,) = self.run_rows([(SLOW, 0, 0), (0, 0, 0)] * 600)
        self.assertLess(row["first_pass_ops"], row["ops"])
        self.assertLessEqual(row["warm_ops"], row["first_pass_ops"])
        self.assertGreaterEqual(row["warm_ns_per_op"], 500_000)

    def test_growth_does_not_count_against_the_cap(self) -> None:
        (row,) = self.run_rows(left_live(SLOW_TO_GROW, 600), cap_s=0.4)
        self.assertGreater(row["first_pass_ms"], 600)
        self.assertEqual((row["first_pass_ops"], row["warm_ops"]), (600, 600))

    def test_endless_growth_is_cut_and_only_the_grown_part_counts_as_warm(self) -> None:
        (row,) = self.run_rows(left_live(SLOW_TO_GROW, 5000), cap_s=0.05)
        self.assertLess(row["first_pass_ops"], 5000)
        self.assertEqual(row["warm_ops"], row["first_pass_ops"])
        self.assertLess(row["warm_ns_per_op"], 500_000)

    def test_slow_teardown_is_abandoned(self) -> None:
        start = time.monotonic()
        slow, after = self.run_rows(left_live(SLOW_TO_FREE, 1000), PLAIN, cap_s=0.02)
        self.assertLess(time.monotonic() - start, 10)
        self.assertIn("first_pass_ms", slow)
        self.assertNotIn("warm_ns_per_op", slow)
        self.assertIn("warm_ns_per_op", after)

    def test_a_failure_loses_only_its_own_row(self) -> None:
        sizes = (OUT_OF_MEMORY, 100, CRASH, HANG, LEAK, 100)
        rows = self.run_rows(*map(left_live, sizes), patience_s=2)
        self.assertEqual(
            [row.get("failure") for row in rows],
            ["out of memory", None, "crashed", "hung", None, None],
        )
        self.assertIn("the toy broke", rows[2]["detail"])
        self.assertEqual(rows[-1]["driver_held_bytes"], 100)

    def test_operations_that_make_no_sense_are_refused(self) -> None:
        (row,) = self.run_rows([(0, 0, 0)])
        self.assertIn("frees an empty slot", row["detail"])

    def test_a_program_that_cannot_start_marks_every_row(self) -> None:
        rows = self.run_rows(PLAIN, PLAIN, mode="unknown")
        self.assertEqual([row["failure"] for row in rows], [NOT_RUN, NOT_RUN])

    def test_release_is_measured_with_the_survivors_live(self) -> None:
        (row,) = self.run_rows(PLAIN, mode="release")
        self.assertEqual((row["driver_held_bytes"], row["end_held_bytes"]), (1500, 500))

    def test_a_build_is_reused_until_a_header_changes(self) -> None:
        source, header = self.folder / "main.cpp", self.folder / "status.hpp"
        source.write_text('#include "status.hpp"\nint main() { return STATUS; }\n')
        header.write_text("#define STATUS 0\n")
        program = compile_program(source, [], self.folder)
        built_at = program.stat().st_mtime_ns
        self.assertEqual(compile_program(source, [], self.folder).stat().st_mtime_ns, built_at)
        header.write_text("#define STATUS 1\n")
        self.assertNotEqual(compile_program(source, [], self.folder), program)
