"""The logs, pages and figures of `ebbpool run` survive, and destroy nothing."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ebbpool

COMMAND = [sys.executable, "-m", "ebbpool"]
RUN = [*COMMAND, "run"]
ALLOCATE = "import ebbpool, os, sys\nkept = [ebbpool.empty(1000, 'uint8') for _ in range({})]\n"


def allocations(log):
    return Path(log).read_text().count(",allocate,")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), 9)", -9),
        ("os.kill(os.getpid(), 15); __import__('time').sleep(60)", -15),
        ("os.killpg(0, 9)", -9),
        ("os.abort()", -signal.SIGABRT),
        ("os._exit(0)", 0),
    ],
)
@pytest.mark.parametrize("log", [["--log", "run.csv"], []])
def test_a_process_that_dies_leaves_every_row_and_gets_its_page(start, ending, status, log):
    program = "import os; os.setpgid(0, 0)\n" + ALLOCATE.format(3000) + ending
    done = start(program, *RUN, *log, "--report", "run.html", "main.py")
    assert done.returncode == status and "left a log" in done.stderr
    assert "The log did not end normally. 2.86 MiB was live" in Path("run.html").read_text()
    if log:
        assert allocations("run.csv") == 3000
        verdict = start("", *COMMAND, "report", "run.csv").stdout
        assert verdict.startswith("The log did not end normally") and "fits" not in verdict


def test_a_normal_end_leaves_plain_csv_and_one_page(start):
    done = start(ALLOCATE.format(3000), *RUN, "--log", "run.csv", "--report", "a.html", "main.py")
    assert done.returncode == 0 and "left a log" not in done.stderr
    assert allocations("run.csv") == 3000 and "\0" not in Path("run.csv").read_text()
    assert [page.name for page in Path().glob("*.html")] == ["a.html"]
    assert "did not end normally" not in Path("a.html").read_text()


def test_the_program_has_no_child_that_it_did_not_start(start):
    done = start("import os; os.wait()", *RUN, "--report", "run.html", "main.py")
    assert "ChildProcessError" in done.stderr


WORKERS = """
import multiprocessing, sys
import ebbpool

def work():
    return len([ebbpool.empty(1000, "uint8") for _ in range(77)])

def work_and_hang(ready):
    work()
    ready.set()
    # In a native call that keeps the GIL, and that no signal interrupts.
    sum(range(1 << 60))

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    if sys.argv[2] == "Pool":
        with context.Pool(1) as pool:
            pool.apply(work)
    elif sys.argv[2] == "Process":
        (worker := context.Process(target=work)).start()
        worker.join()
    else:
        (worker := context.Process(target=work_and_hang, args=[ready := context.Event()])).start()
        ready.wait()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -15
"""


@pytest.mark.parametrize("kind", ["Process", "Pool"])
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_keeps_its_log_its_page_and_its_figures(start, method, kind):
    options = "--log", "run.csv", "--report", "run.html", "--stats"
    done = start(WORKERS, *RUN, *options, "main.py", method, kind)
    assert done.returncode == 0 and done.stderr.count("allocations 77,") == 1, done.stderr
    [log], [page] = Path().glob("run*.csv"), Path().glob("run*.html")
    assert allocations(log) == 77 and log.stem == page.stem
    assert "over 77 allocations" in page.read_text()
    assert kind == "Pool" or "\0" not in log.read_text()


@pytest.mark.parametrize("kept", ["pool, arrays", "arrays"])
@pytest.mark.parametrize("log", [["--log", "run.csv"], []])
def test_a_forked_worker_finishes_the_log_of_a_pool_of_its_own(start, kept, log):
    program = f"""
        import ebbpool, multiprocessing

        def work():
            global kept
            pool = ebbpool.Pool()
            arrays = [pool.empty(10) for _ in range(7)]
            kept = {kept}

        (worker := multiprocessing.get_context("fork").Process(target=work)).start()
        worker.join()
    """
    done = start(program, *RUN, *log, "--report", "run.html", "--stats", "main.py")
    assert done.returncode == 0 and "left a log" not in done.stderr, done.stderr
    [page] = (page.read_text() for page in Path().glob("run*.html"))
    assert "over 7 allocations" in page and "did not end normally" not in page
    logs = [(allocations(log), "\0" in log.read_text()) for log in Path().glob("run*.csv")]
    assert logs == ([(7, False)] if log else [])


def test_a_terminated_worker_gives_its_figures_with_no_log(start):
    assert "allocations 77," in start(WORKERS, *RUN, "--stats", "main.py", "fork", "Pool").stderr


def test_a_worker_that_is_stuck_can_still_be_terminated(start):
    done = start(WORKERS, *RUN, "--stats", "--report", "run.html", "main.py", "spawn", "stuck")
    assert done.returncode == 0, done.stderr
    assert "over 77 allocations" in next(Path().glob("run.*.html")).read_text()


def test_a_terminated_worker_that_reaches_its_end_still_ends_by_the_signal(start):
    program = """
        import ebbpool, multiprocessing, os

        def work():
            ebbpool.empty(1)
            os.kill(os.getpid(), 15)

        for _ in range(10):
            (worker := multiprocessing.get_context("fork").Process(target=work)).start()
            worker.join()
            assert worker.exitcode == -15
    """
    done = start(program, *RUN, "--stats", "main.py")
    assert (done.returncode, done.stderr.count("allocations 1,")) == (0, 10), done.stderr


def test_sigterm_ends_a_program_that_has_closed_its_descriptors(start):
    program = """
        import ebbpool, os, time
        ebbpool.empty(1)
        os.closerange(3, 100)
        files = [open("data", "a") for _ in range(20)]
        os.kill(os.getpid(), 15)
        time.sleep(10)
    """
    done = start(program, *RUN, "--stats", "main.py")
    assert (done.returncode, Path("data").read_text()) == (-15, "")


@pytest.mark.parametrize("when", ["{}; ebbpool.empty(1)", "ebbpool.empty(1); {}"])
def test_the_programs_own_handler_gets_sigterm(start, when):
    handle = "signal.signal(15, lambda *_: sys.exit(42))"
    program = f"import ebbpool, os, signal, sys, time; {when.format(handle)}\n"
    done = start(program + "os.kill(os.getpid(), 15); time.sleep(60)", *RUN, "--stats", "main.py")
    assert (done.returncode, done.stderr.count("allocations 1,")) == (42, 1)


@pytest.mark.parametrize("under_run", [True, False])
def test_no_pool_and_no_exec_empties_an_earlier_log_of_the_run(start, monkeypatch, under_run):
    program = """
        import ebbpool, os, sys
        for count in (5, 0, 4) if len(sys.argv) == 1 else (3,):
            pool = ebbpool.Pool()
            [pool.empty(10) for _ in range(count)]
            del pool
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, "main.py", "again"])
    """
    monkeypatch.setenv("EBBPOOL_LOG", "run.csv")
    Path("run.3.csv").write_text("not a log")
    # The second run starts afresh.
    for _ in range(2):
        assert start(program, *(RUN if under_run else [sys.executable]), "main.py").returncode == 0
        counts = {log.name: allocations(log) for log in Path().glob("run*.csv")}
        assert counts == {"run.csv": 5, "run.2.csv": 4, "run.3.csv": 0, "run.4.csv": 3}
    assert Path("run.3.csv").read_text() == "not a log"


def test_children_that_are_not_reached_do_not_empty_each_others_logs(start):
    program = f"""
        import subprocess, sys
        for count in (5, 4):
            subprocess.run([sys.executable, "-I", "-c", {ALLOCATE!r}.format(count)], check=True)
    """
    assert start(program, *RUN, "--skip", "driver", "--log", "run.csv", "main.py").returncode == 0
    assert (allocations("run.csv"), allocations("run.2.csv")) == (5, 4)


def test_the_program_before_an_exec_gets_a_page_too(start):
    again = f"os.execv(sys.executable, [sys.executable, '-c', {ALLOCATE.format(4)!r}])"
    assert start(ALLOCATE.format(5) + again, *RUN, "--report", "a.html", "main.py").returncode == 0
    assert "over 4 allocations" in Path("a.html").read_text()
    assert "over 5 allocations" in Path("a.2.html").read_text()


@pytest.mark.parametrize("option", ["--log", "--report"])
@pytest.mark.parametrize(
    ("victim", "program"),
    [
        ("main.py", ["main.py"]),
        ("main.py", ["-m", "main"]),
        ("data", ["data"]),
        ("link", ["main.py"]),
        ("data", ["main.py", "./data"]),
        ("data", ["main.py", "--input=data"]),
    ],
)
def test_no_output_overwrites_the_script_or_an_input(start, option, victim, program):
    Path("data").write_text(ALLOCATE.format(1))
    Path("link").symlink_to("main.py")
    done = start(ALLOCATE.format(1), *RUN, option, victim, *program)
    assert done.returncode == 2 and f"would overwrite {victim}" in done.stderr
    assert Path(victim).read_text() == ALLOCATE.format(1)


@pytest.mark.parametrize("command", [["run", "--log", "data", "-"], ["report", "-", "-o", "data"]])
def test_nor_standard_input(start, command):
    text = "Action,Pointer,Size\nallocate,0x100,64\n"
    Path("data").write_text(text)
    with Path("data").open() as data:
        done = subprocess.run([*COMMAND, *command], stdin=data, capture_output=True)
    assert (done.returncode, Path("data").read_text()) == (2, text)


@pytest.mark.parametrize("log", ["s0.py", "s{device}.py"])
@pytest.mark.parametrize(("command", "status"), [(RUN, 2), ([sys.executable], 1)])
def test_nor_does_a_log_that_a_variable_names(start, monkeypatch, log, command, status):
    Path("s0.py").write_text(ALLOCATE.format(1))
    monkeypatch.setenv("EBBPOOL_LOG", log)
    done = start("", *command, "s0.py")
    assert done.returncode == status and "would overwrite s0.py, which is" in done.stderr
    assert Path("s0.py").read_text() == ALLOCATE.format(1)


def test_a_log_replaces_only_an_empty_file_or_a_log(start):
    Path("notes").write_text("kept")
    with pytest.raises(ValueError, match="would overwrite notes, which is not a log"):
        ebbpool.Pool(log="notes")
    assert Path("notes").read_text() == "kept"
    Path("notes").write_text("")
    for count in (3, 2):
        assert start(ALLOCATE.format(count), *RUN, "--log", "notes", "main.py").returncode == 0
        assert allocations("notes") == count


@pytest.mark.parametrize(
    "command",
    [[*RUN, "--log", "out"], [*RUN, "--report", "out"], ["env", "EBBPOOL_LOG=out", sys.executable]],
)
def test_no_output_shares_a_file_with_what_the_program_prints(start, command):
    done = start(ALLOCATE.format(1), "sh", "-c", '"$@" >out', "sh", *command, "main.py")
    assert done.returncode and "out, which is the program's standard output" in done.stderr
    assert Path("out").read_text() == ""


def test_a_log_on_standard_output_makes_no_file_and_overwrites_nothing(start):
    child = f"subprocess.check_output([sys.executable, '-c', {ALLOCATE.format(9)!r}])"
    Path("main.py").write_text(
        f"print('first', flush=True)\n{ALLOCATE.format(3)}import subprocess\n"
        f"assert {child} == b''\nprint('last', flush=True); os._exit(0)"
    )
    with Path("out").open("w") as out:
        command = [*RUN, "--log", "/dev/stdout", "main.py"]
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True)
    lines = Path("out").read_text().splitlines()
    assert (done.returncode, lines[0], lines[-1], len(lines)) == (0, "first", "last", 6)
    assert "this process has no log" in done.stderr and not list(Path("/dev").glob("stdout?*"))


@pytest.mark.parametrize("spell", [bytes, os.fsdecode, lambda name: Path(os.fsdecode(name))])
def test_a_path_may_be_bytes_and_need_not_be_utf8(start, spell):
    pool = ebbpool.Pool(backend="host", log=spell(b"caf\xe9.csv"))
    pool.empty(1)
    assert "over 1 allocation" in pool.report(spell(b"caf\xe9.html")).html
    del pool
    assert {b"caf\xe9.csv", b"caf\xe9.html"} <= set(map(bytes, Path().iterdir()))
    assert start("", *COMMAND, "report", b"caf\xe9.csv", "--json").returncode == 0


def test_nor_need_those_of_a_run(start):
    command = [*RUN, "--log", b"caf\xe9.csv", "--report", b"caf\xe9.html", "main.py"]
    start(ALLOCATE.format(2) + "os._exit(0)", *command)
    assert {b"caf\xe9.csv", b"caf\xe9.html"} <= set(map(bytes, Path().iterdir()))


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("EBBPOOL_LIMT", "EBBPOOL_LIMIT"),
        ("ebbpool_limit", "EBBPOOL_LIMIT"),
        ("EBBPOOL_SOFTLIMIT", "EBBPOOL_SOFT_LIMIT"),
        ("EBBPOOL_LOG_FILE", "EBBPOOL_LOG"),
    ],
)
def test_an_unknown_variable_is_named_once_with_the_nearest(start, monkeypatch, typed, nearest):
    monkeypatch.setenv(typed, "1GiB")
    done = start(ALLOCATE.format(1) + "ebbpool.Pool()", *RUN, "--limit", "1GiB", "main.py")
    said = f'ebbpool: the variable "{typed}" is unknown, and is ignored. The nearest is {nearest}\n'
    assert (done.returncode, done.stderr) == (0, said)
