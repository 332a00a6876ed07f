"""`Pool.report`."""

import json
import re
import threading
from html.parser import HTMLParser

import pytest

import ebbpool

MIB = 1 << 20


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page, re.DOTALL)[1])


def test_with_no_history_it_shows_the_memory_as_it_stands(pool, tmp_path):
    arrays = [pool.empty(3 * MIB, "uint8") for _ in range(3)]
    arrays[1].free()
    report = pool.report(tmp_path / "now.html")
    assert report.path.read_text() == report.html
    assert "6.00 MiB is live" in report.html and "present moment" in report.html
    data = data_of(report.html)
    assert (data["peak"]["bytes"], data["peak"]["blocks"]) == (6 * MIB, 2)
    runs = data["maps"][0]["runs"]
    assert sum(runs["bytes"]) == pool.stats().held_bytes
    assert [size for size in runs["live"] if size] == [3 * MIB] * 2


@pytest.mark.parametrize("setting", ["history", "log"])
def test_with_a_history_it_has_the_peak_and_judges_failures_by_the_limit(setting, tmp_path):
    kept = {"history": True, "log": tmp_path / "run.csv"}
    pool = ebbpool.Pool("64MiB", backend="host", **{setting: kept[setting]})
    pool.empty(40 * MIB, "uint8").free()
    small = [pool.empty(MIB, "uint8") for _ in range(64)]
    for array in small[::2]:
        array.free()
    for size in (8 * MIB, 33 * MIB):
        with pytest.raises(ebbpool.OutOfMemoryError):
            pool.empty(size, "uint8")
    report = pool.report()
    data = data_of(report.html)
    assert report.path is None
    assert (data["figures"]["allocations"], data["figures"]["peak_live_bytes"]) == (65, 64 * MIB)
    assert [failure["cause"] for failure in data["failures"]] == ["fragmentation", "exhaustion"]
    small.clear()
    assert data_of(pool.report().html)["figures"]["end_live_bytes"] == 0


def test_other_threads_go_on_allocating():
    pool, done = ebbpool.Pool(backend="host", history=True), threading.Event()

    def churn():
        for _ in range(100_000):
            if not done.is_set():
                pool.empty(1000, "uint8").free()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        figures = [data_of(pool.report().html)["figures"] for _ in range(3)]
    finally:
        done.set()
        thread.join()
    assert all(one["unmatched_frees"] == 0 and one["peak_live_bytes"] <= 1000 for one in figures)


def test_a_notebook_gets_the_page_in_a_frame_of_its_own(pool):
    report, tags = pool.report(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(report._repr_html_())
    [(tag, attributes)] = tags
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    assert attributes["srcdoc"] == report.html


def test_a_bad_path_is_named_and_the_log_is_safe(tmp_path):
    pool = ebbpool.Pool(backend="host", log=tmp_path / "run.csv")
    pool.empty(111, "uint8")
    for path, cause in ((tmp_path / "absent" / "a.html", "absent"), (tmp_path / "run.csv", "log")):
        with pytest.raises(ValueError, match=cause):
            pool.report(path)
    assert ",111," in (tmp_path / "run.csv").read_text()
