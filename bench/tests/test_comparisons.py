"""From outcomes to the tables of limits, the table of losses and the chart."""

import itertools
import unittest
from xml.etree import ElementTree

from peerbench import chart, docs, summary
from peerbench.results import Outcome, Results, Section, failure

MIB = 1 << 20
OOM = failure("out of memory", "")


def section(name: str, rows: dict[str, dict[str, Outcome]]) -> Results:
    return {name: Section("a machine", 0.5, rows)}


def rung(mib: int, held_mib: int | None = None) -> Outcome:
    """Return the outcome of a ladder over a peak of 1,000 MiB."""
    sizes = {"limit_bytes": mib * MIB, "driver_held_bytes": (held_mib or mib) * MIB}
    return {"peak_live_bytes": 1000 * MIB, "thousandths": mib, **sizes}


def timed(ns: float, held: int = 1000, first_ms: float = 1) -> Outcome:
    sizes = {"peak_live_bytes": 1000, "driver_held_bytes": held}
    return {"ops": 10**6, "warm_ns_per_op": ns, "first_pass_ms": first_ms, **sizes}


class LossesTest(unittest.TestCase):
    def test_a_peer_is_lower_only_if_it_kept_to_its_limit(self) -> None:
        rows = {
            "gpt2-train": {"ebbpool-c": rung(1010), "torch": rung(1000, held_mib=1100)},
            "llama-lora": {"ebbpool-c": rung(1010), "torch": rung(1400) | OOM},
            "graph-train": {"ebbpool-c": rung(1050), "torch": rung(1020)},
        }
        tables = docs.render(section("smallest-limit", rows))
        self.assertIn("| gpt2-train | 1.010 | 1.000 ‡ (1.100) |", tables["smallest-limit"])
        self.assertIn("| llama-lora | 1.010 | over 1.400 |", tables["smallest-limit"])
        self.assertIn("held-out, geometric mean** | **1.050** |", tables["smallest-limit"])
        self.assertIn("| 1 of 3 | 1.029x: PyTorch on graph-train |", tables["peer-wins"])

    def test_ebbpool_must_keep_to_its_limit(self) -> None:
        results = section("smallest-limit", {"gpt2-train": {"ebbpool-c": rung(1000, 1100)}})
        self.assertFalse(summary.is_sound(results))
        self.assertIn("held more than its limit", summary.problems(results)[0])

    def test_speed_up_under_a_limit_is_over_the_fastest_that_completes(self) -> None:
        row = {"ebbpool-c": timed(50, first_ms=80), "rmm-pool": OOM, "torch": timed(100, 1000, 20)}
        tables = docs.render(section("limit-time", {"gpt2-train": row}))
        self.assertIn("| 80.0, 50.0 | out of memory | 20.0, 100.0 | 0.25x | 2.00x", tables["limit"])
        self.assertIn("| first pass at 1.03x | 1 of 1 | 4.0x: PyTorch on", tables["peer-wins"])
        self.assertIn("| warm pass at 1.03x | 0 of 1 |  |", tables["peer-wins"])

    def test_less_throughput_and_a_failure_are_losses(self) -> None:
        rows = {
            "raw:8": {"ebbpool": {"ops_per_s": 1e6}, "torch": {"ops_per_s": 4e6}},
            "raw:1": {"ebbpool": {"ops_per_s": 5e6}, "torch": {"ops_per_s": 4e6}},
            "shared:16": {"ebbpool": OOM, "torch": {"ops_per_s": 4e6}},
        }
        text = docs.render(section("threads", rows))["peer-wins"]
        self.assertIn("| 2 of 3 | ebbpool failed: PyTorch on one shared stream, 16 threads |", text)
        del rows["shared:16"]
        text = docs.render(section("threads", rows))["peer-wins"]
        self.assertIn("| 1 of 2 | 4.0x: PyTorch on raw streams, 8 threads |", text)


class ChartTest(unittest.TestCase):
    def test_points_are_means_over_the_traces_that_all_completed(self) -> None:
        rows = {
            "a": {"ebbpool": timed(10), "torch": timed(100, held=1000)},
            "b": {"ebbpool": timed(40), "torch": timed(900, held=4000)},
            "c": {"ebbpool": timed(1), "torch": OOM},
        }
        drawing = ElementTree.fromstring(chart.draw(section("traces", rows)))
        titles = [title.text for title in drawing.findall("{*}circle/{*}title")]
        self.assertEqual(titles, ["ebbpool: 20 ns, 1.000x", "PyTorch: 300 ns, 2.000x"])

    def test_ebbpool_alone_makes_no_chart(self) -> None:
        results = section("traces", {"a": {"ebbpool": timed(10)}})
        self.assertEqual((chart.draw(results), chart.link(results)), ("", ""))

    def test_labels_of_crowded_points_do_not_overlap(self) -> None:
        spots = [(300.0 + 3 * i, 340.0 - i) for i in range(8)]
        boxes = chart.place_labels(["PyTorch expandable"] * 8, spots)
        for one, other in itertools.combinations(boxes, 2):
            self.assertAlmostEqual(one.overlap(other), 0)
