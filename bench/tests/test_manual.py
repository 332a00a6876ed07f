"""`--write-docs` of both commands, on copies of the README and the performance page."""

import contextlib
import io
import json
import re
import shutil
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from framebench import cli as frameworks
from peerbench import cli as peers
from peerbench import docs, readme, regions
from peerbench.commands import SetupError
from peerbench.results import Outcome, Results, Section, failure, save


def timed(ns: float, held: int) -> Outcome:
    return {"ops": 1, "warm_ns_per_op": ns, "peak_live_bytes": 1000, "driver_held_bytes": held}


def limited(thousandths: int) -> dict[str, Outcome]:
    sizes = {"peak_live_bytes": 1000, "limit_bytes": thousandths, "driver_held_bytes": thousandths}
    return {"ebbpool-c": {"thousandths": thousandths, **sizes}}


def measured() -> Results:
    row = {
        "ebbpool": timed(10, 1110),
        "ebbpool-c": timed(20, 1110),
        "cuda-async": timed(90, 1220),
        "rmm-pool": timed(70, 1330),
        "torch": timed(80, 1440),
    }
    burst = {"burst_bytes": 3 << 30, "nine_tenths_back_s": 7.5, "all_back_s": 9.0}
    burst |= {"neighbour_fitted_at_once": False, "neighbour_fitted_later": True}
    sections: dict[str, dict[str, dict[str, Outcome]]] = {
        "traces": {"gpt2-train": row},
        "held-out": {"graph-train": row | {"ebbpool": timed(14, 1110)}},
        "smallest-limit": {"gpt2-train": limited(1002), "graph-train": limited(1035)},
        "burst": {"burst": {"ebbpool": burst}},
        "switches": {"gpt2-train": {"ebbpool": {"release_total_ratio": 1.024}}},
    }
    return {name: Section("Toy GPU, driver 1; a CPU", 0.5, rows) for name, rows in sections.items()}


def program(ours: Outcome, **others: Outcome) -> dict[str, object]:
    default = {"seconds": [1.0], "peak_bytes": 100 << 20}
    return {"device": "Other GPU", "outcomes": {"ebbpool": ours, "default": default, **others}}


def regions_of(path: Path, command: str) -> dict[str, str]:
    pattern = rf"<!-- {command}:([\w-]+) -->(.*?)<!-- /{command}:\1 -->"
    return dict(re.findall(pattern, path.read_text("utf-8"), re.DOTALL))


class WriteDocsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name in ("README", "PERFORMANCE"):
            copy = Path(shutil.copy(getattr(regions, name), self.folder))
            self.enterContext(mock.patch.object(regions, name, copy))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        self.enterContext(contextlib.redirect_stderr(io.StringIO()))

    def write_peers(self, results: Results) -> int:
        saved = self.folder / "results.json"
        save(results, saved)
        return peers.main(["--out", str(self.folder), "--write-docs", "--from", str(saved)])

    def write_frameworks(self, rows: dict[str, dict[str, object]]) -> int:
        saved = self.folder / "programs.json"
        saved.write_text(json.dumps(rows))
        return frameworks.main(["tables", str(saved), "--write-docs"])

    def test_the_pages_have_a_region_for_all_that_peers_writes(self) -> None:
        self.assertCountEqual(regions_of(regions.PERFORMANCE, "peers"), docs.render({}))
        self.assertCountEqual(regions_of(regions.README, "peers"), readme.render({}))

    def test_peers_writes_the_readme_with_the_tables(self) -> None:
        others = [regions_of(path, "frameworks") for path in (regions.README, regions.PERFORMANCE)]
        self.assertEqual(self.write_peers(measured()), 0)
        written = regions_of(regions.README, "peers")
        self.assertEqual(written["gpu"], "Toy GPU")
        self.assertRegex(written["speed"], r"is 7\.0 times .* C 3\.5 times.* 5\.0 and 3\.5 times")
        self.assertRegex(written["held"], r"holds 1\.11 .* 1\.22 .* 1\.33 and PyTorch 1\.44")
        self.assertIn("All 2 traces complete one pass under a limit of 1.035", written["limit"])
        self.assertIn("3 GiB burst after 7.5 s", written["burst"])
        self.assertIn("under 3%", written["release-cost"])
        self.assertIn("**7.0x** | **3.5x**", regions_of(regions.PERFORMANCE, "peers")["warm"])
        for path, before in zip((regions.README, regions.PERFORMANCE), others, strict=True):
            self.assertEqual(regions_of(path, "frameworks"), before)

    def test_a_run_of_one_section_keeps_the_other_figures(self) -> None:
        before = regions_of(regions.README, "peers")
        self.write_peers({"burst": measured()["burst"]})
        after = regions_of(regions.README, "peers")
        self.assertEqual([name for name in before if before[name] != after[name]], ["burst"])

    def test_a_failure_is_not_averaged_away(self) -> None:
        results = measured()
        results["traces"].rows["llama-lora"] = {"ebbpool": failure("failed", "")}
        results["smallest-limit"].rows["graph-train"]["ebbpool-c"] |= failure("out of memory", "")
        sentences = readme.render(results)
        self.assertEqual((sentences["speed"], sentences["held"]), ("", ""))
        self.assertIn("1 of 2 traces complete one pass under a limit of 1.002", sentences["limit"])

    def test_frameworks_writes_the_readme_with_its_tables(self) -> None:
        others = [regions_of(path, "peers") for path in (regions.README, regions.PERFORMANCE)]
        peer = {"seconds": [1.0], "peak_bytes": 80 << 20}
        rows = {
            "time/a": program({"seconds": [0.9], "peak_bytes": 80 << 20}, expandable=peer),
            "time/b": program({"seconds": [1.05], "peak_bytes": 30 << 20}),
            "time/c": program(failure("error", ""), expandable=peer),
            "time/d": program({"seconds": [1.02], "peak_bytes": 40 << 20}, expandable=peer),
        }
        self.assertEqual(self.write_frameworks(rows), 0)
        written = regions_of(regions.README, "frameworks")
        self.assertRegex(
            written["pytorch"],
            r"2 programs .* Other GPU use 20% to 60% less .* 10% less to 2% more .* 1 more fail",
        )
        self.assertRegex(
            written["programs"], r"use 0% to 50% less .* CuPy.* use 70% less .* 5% more"
        )
        page = regions_of(regions.PERFORMANCE, "frameworks")
        self.assertEqual(page["device"], "Other GPU")
        self.assertIn("| n/a | +5.0% |", page["time"])
        self.assertIn("| b | 30 | 100 | n/a |", page["peak"])
        for path, before in zip((regions.README, regions.PERFORMANCE), others, strict=True):
            self.assertEqual(regions_of(path, "peers"), before)

    def test_a_broken_readme_leaves_the_tables_alone(self) -> None:
        regions.README.write_text("no region")
        before = regions.PERFORMANCE.read_text("utf-8")
        self.assertEqual(self.write_peers(measured()), 2)
        with self.assertRaisesRegex(SystemExit, "README.md: there is no region"):
            self.write_frameworks({"time/a": program({"seconds": [1.0], "peak_bytes": 1})})
        self.assertEqual(regions.PERFORMANCE.read_text("utf-8"), before)


class RegionsTest(unittest.TestCase):
    def test_regions_are_replaced_and_the_rest_is_kept(self) -> None:
        kept = "<!-- x:c -->kept<!-- /x:c --><!-- y:a -->kept<!-- /y:a -->"
        document = f"<!-- x:a -->old<!-- /x:a -->\n- <!-- x:b -->old<!-- /x:b -->\n{kept}"
        texts = {"a": "A", "b": "B", "c": ""}
        filled = regions.fill(document, "x", texts)
        expected = f"<!-- x:a -->\n\nA\n\n<!-- /x:a -->\n- <!-- x:b -->B<!-- /x:b -->\n{kept}"
        self.assertEqual(filled, expected)
        self.assertEqual(regions.fill(filled, "x", texts), filled)

    def test_broken_regions_are_refused(self) -> None:
        for document in (
            "no region",
            "<!-- x:typo --><!-- /x:typo -->",
            "<!-- x:a --> prose",
            "<!-- x:a --> prose <!-- x:a --><!-- /x:a -->",
        ):
            with self.subTest(document), self.assertRaises(SetupError):
                regions.fill(document, "x", {"a": "A"})
