"""The call sites of `ebbpool run --report`, with a stand-in for CuPy."""

import csv
import sys
from pathlib import Path

import pytest

EBBPOOL = (sys.executable, "-m", "ebbpool")
REPORT = (*EBBPOOL, "run", "--report", "page.html")
PROGRAM = """\
    import cupy, ebbpool
    small = cupy.empty(1 << 20)
    def layer():
        return cupy.empty(8 << 20)
    large, own = [layer(), layer()], ebbpool.empty(4 << 20, "uint8")
"""


def rows():
    with Path("log.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_page_and_the_log_name_the_programs_own_lines(start):
    for _ in range(2):
        assert start(PROGRAM, *REPORT, "--log", "log.csv", "main.py").returncode == 0
    assert "main.py:4" in Path("page.html").read_text() and not Path("log.2.csv").exists()
    sites = [Path(row["Location"]).name for row in rows() if row["Action"] == "allocate"]
    assert sites == ["main.py:2", "main.py:4", "main.py:4", ""]


def test_a_page_has_them_with_no_log(start):
    assert start(PROGRAM, *REPORT, "main.py").returncode == 0
    assert "main.py:4" in Path("page.html").read_text()


def test_a_files_name_stays_text(start):
    program = """
        import cupy
        exec(compile("cupy.empty(1)", '=a,"b"\\n</script><b>.py', "exec"))
    """
    assert start(program, *REPORT, "--log", "log.csv", "main.py").returncode == 0
    assert [row["Location"] for row in rows()] == ['\'=a,"b"?</script><b>.py:1', ""]
    assert "<b>.py" not in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("command", "variable", "has_sites"),
    [(REPORT, "off", False), ((*EBBPOOL, "run"), "", False), ((*EBBPOOL, "run"), "1", True)],
)
def test_the_variable_decides(start, monkeypatch, command, variable, has_sites):
    monkeypatch.setenv("EBBPOOL_SITES", variable)
    done = start(PROGRAM, *command, "--log", "log.csv", "main.py")
    assert "EBBPOOL_SITES" not in done.stderr and ("Location" in rows()[0]) == has_sites


def test_a_bad_value_is_refused(start, monkeypatch):
    monkeypatch.setenv("EBBPOOL_SITES", "deep")
    done = start(PROGRAM, *REPORT, "main.py")
    assert done.returncode == 2 and "EBBPOOL_SITES must be on or off" in done.stderr
