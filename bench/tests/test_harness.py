"""The real C++ harness and its Python caller, around the toy peer in standins/."""

import shutil
import struct
import tempfile
import time
import unittest
from collections.abc import Sequence
from pathlib import Path

from peerbench.build import SOURCES, compile_program
from peerbench.figures import needed_bytes, overran
from peerbench.libraries import Library
from peerbench.peer_runs import NOT_RUN, run_peer
from peerbench.results import Outcome

STANDINS = Path(__file__).parent / "standins"
OUT_OF_MEMORY, CRASH, HANG, LEAK, SLOW, SLOW_TO_GROW, SLOW_TO_FREE = range(1, 8)
IGNORE_LIMIT, SPIKE = 8, 9
MIB = 1 << 20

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
        self, *rows: Ops, mode: str = "speed:", cap_s: float = 0.1, patience_s: float = 20
    ) -> list[Outcome]:
        files = [self.folder / f"{index}.ops" for index in range(len(rows))]
        for file, ops in zip(files, rows, strict=True):
            file.write_bytes(b"".join(struct.pack("<QII", *op) for op in ops))
        tasks = [f"{mode}:{file}" for file in files]
        return list(run_peer([str(self.toy), "toy", str(cap_s)], {}, tasks, patience_s))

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
        rows = self.run_rows(PLAIN, PLAIN, mode="speed:no number")
        self.assertEqual([row["failure"] for row in rows], [NOT_RUN, NOT_RUN])

    def test_release_is_measured_with_the_survivors_live(self) -> None:
        (row,) = self.run_rows(PLAIN, mode="release:")
        self.assertEqual((row["driver_held_bytes"], row["end_held_bytes"]), (1500, 500))

    def test_a_mode_that_keeps_hanging_is_given_up(self) -> None:
        rows = self.run_rows(*[left_live(HANG)] * 3, patience_s=0.5)
        self.assertEqual([row["failure"] for row in rows], ["hung", "hung", NOT_RUN])

    def test_the_ladder_stops_at_the_first_limit_that_completes(self) -> None:
        def with_second_stream(mib: int) -> Ops:
            return [(1000 * MIB - 5, 0, 0), (0, 0, 0), (mib * MIB, 0, 1)]

        rows = left_live(1000 * MIB - 5), with_second_stream(15), with_second_stream(60)
        exact, spread, never = self.run_rows(*rows, mode="ladder:1000,1010,1020,1050")
        self.assertEqual((exact["thousandths"], needed_bytes(exact)), (1000, 1000 * MIB))
        self.assertEqual((spread["thousandths"], needed_bytes(spread)), (1020, 1020 * MIB))
        self.assertEqual((never["failure"], needed_bytes(never)), ("out of memory", None))

    def test_a_limit_that_does_not_bind_is_noticed(self) -> None:
        ignored = [(IGNORE_LIMIT, 0, 0), (0, 0, 0), (100 * MIB, 0, 0), (0, 0, 0), (50 * MIB, 0, 1)]
        ignoring, spiking = self.run_rows(ignored, left_live(SPIKE), mode="ladder:1000", cap_s=1)
        self.assertEqual(needed_bytes(ignoring), 150 * MIB)
        self.assertTrue(overran(spiking))

    def test_only_whole_passes_count_under_a_limit(self) -> None:
        spread = [(100 * MIB, 0, 0), (0, 0, 0), (50 * MIB, 0, 1)]
        (fits,) = self.run_rows(left_live(100 * MIB), mode="limited:1030", cap_s=5)
        self.assertEqual((fits["limit_bytes"], fits["warm_passes"]), (104 * MIB, 4))
        rows = self.run_rows(spread, left_live(SLOW, 600), mode="limited:1030", cap_s=0.02)
        self.assertEqual([row["failure"] for row in rows], ["out of memory", "hit the time cap"])
        self.assertFalse(any("first_pass_ms" in row for row in rows))

    def test_large_blocks_are_set_up_to_the_cap_in_each_pass(self) -> None:
        sizes = (MIB - 1, 10 * MIB, 2 * MIB, 20 * MIB)
        ops = [op for size in sizes for op in ((size, 0, 0), (0, 0, 0))]
        (capped,), (whole,) = (self.run_rows(ops, mode=f"busy:2,{mib}") for mib in (4, 0))
        self.assertEqual((capped["set_bytes"], whole["set_bytes"]), (10 * MIB, 32 * MIB))
        self.assertEqual((whole["first_pass_ops"], whole["driver_held_bytes"]), (4, 20 * MIB))

    def test_threads_need_an_input_that_can_be_repeated(self) -> None:
        closed, leaky = self.run_rows([*PLAIN, (0, 1, 0)], PLAIN, mode="shared:3")
        self.assertGreater(closed["ops_per_s"], 0)
        self.assertIn("leaves nothing live", leaky["detail"])

    def test_a_build_is_reused_until_a_header_changes(self) -> None:
        source, header = self.folder / "main.cpp", self.folder / "status.hpp"
        source.write_text('#include "status.hpp"\nint main() { return STATUS; }\n')
        header.write_text("#define STATUS 0\n")
        program = compile_program(source, [], self.folder)
        built_at = program.stat().st_mtime_ns
        self.assertEqual(compile_program(source, [], self.folder).stat().st_mtime_ns, built_at)
        header.write_text("#define STATUS 1\n")
        self.assertNotEqual(compile_program(source, [], self.folder), program)
