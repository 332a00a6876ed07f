"""From a peer's events to the figures and tables."""

import unittest

from peerbench import figures, release_tables, summary, tables
from peerbench.peer_runs import NOT_RUN, outcome_of
from peerbench.results import Outcome, Results, Section, failure


def peer(*passes: tuple[int, int], held: int = 3000) -> Outcome:
    """Return the outcome of passes, each (operations, ns), over a row of 100 operations."""
    setup = {"event": "figures", "ops": 100, "peak_live_bytes": 1000}
    return outcome_of(
        [setup, *({"event": "pass", "ops": ops, "ns": ns, "held": held} for ops, ns in passes)]
    )


def ours(ns: float) -> Outcome:
    return {"warm_ns_per_op": ns, "peak_live_bytes": 1000, "peak_held_bytes": 1100}


def traces(**rows: dict[str, Outcome]) -> Results:
    return {"traces": Section("a machine", 0.5, rows)}


class FiguresTest(unittest.TestCase):
    def test_warm_is_the_lower_median_of_the_later_passes(self) -> None:
        outcome = peer((100, 1), (100, 9000), (100, 1000), (100, 3000), (100, 2000))
        self.assertEqual(outcome["warm_ns_per_op"], 20)

    def test_a_whole_warm_pass_outranks_a_cut_one(self) -> None:
        self.assertEqual(peer((100, 1), (10, 9000), (100, 500))["warm_ns_per_op"], 5)

    def test_a_peer_that_was_cut_or_failed_later_can_be_the_fastest(self) -> None:
        row = {"ebbpool": ours(10), "torch": peer((100, 1), (100, 90_000))}
        self.assertEqual(figures.speedup(row), 90)
        row["rmm-pool"] = peer((50, 1), (50, 2000)) | failure("out of memory", "")
        self.assertEqual(figures.speedup(row), 4)

    def test_a_row_that_ebbpool_failed_has_no_speedup(self) -> None:
        failed = ours(10) | failure("out of memory", "")
        self.assertIsNone(figures.speedup({"ebbpool": failed, "torch": peer((100, 1), (100, 1))}))

    def test_only_ebbpools_failures_and_peers_that_did_not_run_are_unsound(self) -> None:
        self.assertTrue(summary.is_sound(traces(a={"torch": failure("crashed", "")})))
        self.assertFalse(summary.is_sound(traces(a={"torch": failure(NOT_RUN, "")})))
        self.assertFalse(summary.is_sound(traces(a={"ebbpool": failure("failed", "")})))

    def test_different_operations_are_noticed(self) -> None:
        results = traces(a={"ebbpool": ours(10) | {"peak_live_bytes": 999}, "torch": peer()})
        self.assertFalse(summary.is_sound(results))
        self.assertIn("disagree", summary.problems(results)[0])


class TablesTest(unittest.TestCase):
    def setUp(self) -> None:
        self.results = traces(
            a={"ebbpool": ours(10), "torch": peer((100, 1), (100, 4000))},
            b={"ebbpool": ours(10), "torch": peer((25, 1), (25, 4000), held=12_000)},
            c={"ebbpool": ours(10), "torch": peer((100, 1), held=6000)},
        )

    def test_warm_marks_cuts_and_gaps(self) -> None:
        text = tables.warm(self.results)
        self.assertIn("| a | 10.0 | 40 | 4.0x |", text)
        self.assertIn("| b | 10.0 | 160 † (25%) | 16.0x |", text)
        self.assertIn("| c | 10.0 | no warm pass | n/a |", text)
        self.assertIn("**8.0x (2 of 3 rows)**", text)
        self.assertIn("cap of 0.5 s", text)

    def test_the_c_library_has_its_own_columns_and_is_no_peer(self) -> None:
        rows = self.results["traces"].rows
        rows["a"]["ebbpool-c"] = peer((100, 1), (100, 2000))
        rows["b"]["ebbpool-c"] = peer((50, 1), (50, 50))
        text = tables.warm(self.results)
        self.assertIn("| a | 10.0 | 20.0 | 40 | 4.0x | 2.0x |", text)
        self.assertIn("| b | 10.0 | 1.0 † (50%) | 160 † (25%) | 16.0x | n/a |", text)
        self.assertFalse(summary.is_sound(traces(a={"ebbpool-c": failure("crashed", "")})))

    def test_held_is_over_peak_live(self) -> None:
        text = tables.held(self.results)
        self.assertIn("| 1.100 | 12.000 † |", text)
        self.assertIn("| **1.100** | **6.000** |", text)

    def test_the_grid_is_a_mean_beside_the_traces_and_has_a_table_of_its_own(self) -> None:
        row = {
            "ebbpool": ours(10) | {"first_pass_ms": 5.0},
            "torch": peer((100, 3_000_000), (100, 4000)),
            "rmm-pool": peer((50, 2_000_000), (100, 9000), held=2000),
            "rmm-arena": failure("crashed", ""),
        }
        results = {"grid": Section("a machine", 0.5, {"random": row})}
        self.assertIn("geometric mean** |  |  |  |  | **4.0x** |", tables.warm(results))
        self.assertNotIn("random", tables.warm(results))
        line = "| random | 10.0 | n/a | 40 | 5.0 | 2.0 † (50%) | 1.100 | 2.000 † |"
        self.assertIn(line, tables.grid(results))

    def test_switches_are_summed_up_over_their_rows(self) -> None:
        rows = {
            "a": {"ebbpool": {"tracking_ratio": 2.0, "released_bytes": 0}},
            "b": {"ebbpool": {"tracking_ratio": 8.0, "released_bytes": 4 << 20}},
        }
        text = release_tables.switches({"switches": Section("a machine", 0.5, rows)})
        self.assertIn("| tracking, median round | 4.000 | 2.000 | 8.000 |", text)
        self.assertIn("released at most 4 MiB", text)
