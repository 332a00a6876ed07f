"""`ebbpool run`."""

import signal
import sys
import venv
from pathlib import Path

import pytest

RUN = [sys.executable, "-m", "ebbpool", "run"]

DESCRIBE = """
import sys
print(__name__, __file__, sys.argv, sys.path, repr(sys.stdin.read()))
sys.exit(7)
"""


def output(done):
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"], ["-mmain"], ["--", "main.py"]])
def test_a_program_sees_what_it_would_under_python(start, target):
    arguments = [*target, "--stats", "--", "-h", "a b", "$(echo);*", ""]
    plain, ours = start(DESCRIBE, sys.executable, *arguments), start(DESCRIBE, *RUN, *arguments)
    assert "'typed'" in plain.stdout
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_as_it_would_python(start, number):
    program = f"import signal; signal.raise_signal({int(number)})"
    plain, ours = start(program, sys.executable, "main.py"), start(program, *RUN, "main.py")
    assert (ours.returncode, ours.stderr) == (plain.returncode, plain.stderr)


def test_children_are_hooked_and_limited(start):
    program = """
        import multiprocessing, subprocess, sys
        import cupy

        def show():
            print(bool(cupy.cuda.alloc), cupy.get_default_memory_pool().get_limit(), flush=True)

        if __name__ == "__main__":
            show()
            child = multiprocessing.get_context("spawn").Process(target=show)
            child.start()
            child.join()
            subprocess.run([sys.executable, "-c", "import main; main.show()"])
    """
    assert output(start(program, *RUN, "--limit", "8MiB", "main.py")) == f"True {8 << 20}\n" * 3


def test_the_users_sitecustomize_still_runs(start):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("mark = 5")
    program = "import cupy, sys; print(sys.modules['sitecustomize'].mark, bool(cupy.cuda.alloc))"
    assert output(start(program, *RUN, "main.py")) == "5 True\n"


def test_a_python_without_ebbpool_is_left_alone(start):
    venv.create("bare", symlinks=True)
    program = """
        import os, subprocess, sys
        path = os.environ["PYTHONPATH"].split(os.pathsep)[0]
        check = "import sys; print('sitecustomize' in sys.modules, 'ebbpool' in sys.modules)"
        subprocess.run(["bare/bin/python", "-c", check], env={**os.environ, "PYTHONPATH": path})
    """
    assert output(start(program, *RUN, "main.py")) == "True False\n"


def test_the_log_of_an_unused_pool_is_a_log_however_the_process_ends(start):
    program = "import os, ebbpool; ebbpool.stats(); os._exit(0)"
    output(start(program, *RUN, "--log", "run.csv", "main.py"))
    assert Path("run.csv").read_text().rstrip("\0") == "Thread,Time,Action,Pointer,Size,Stream\n"


def test_each_process_has_a_log_of_its_own(start):
    program = """
        import os, subprocess, sys
        import ebbpool

        os.chdir("/")
        subprocess.run([sys.executable, "-c", "import ebbpool; ebbpool.empty(222, 'uint8')"])
        if os.fork() == 0:
            ebbpool.empty(333, "uint8")
            sys.exit()
        os.wait()
        ebbpool.empty(111, "uint8")
    """
    output(start(program, *RUN, "--log", "my log.csv", "main.py"))
    sizes = {
        log.name: {line.split(",")[4] for line in log.read_text().splitlines()[1:]}
        for log in Path().glob("my log*.csv")
    }
    assert sizes.pop("my log.csv", None) == {"111"}
    assert sorted(map(list, sizes.values())) == [["222"], ["333"]]


def test_a_report_is_written_after_an_out_of_memory_error_by_each_process_that_allocated(start):
    program = """
        import subprocess, sys
        import cupy

        for child in ("import ebbpool; ebbpool.empty(222, 'uint8')", "pass"):
            subprocess.run([sys.executable, "-c", child])
        kept = cupy.cuda.alloc(40 << 20)
        cupy.cuda.alloc(30 << 20)
    """
    done = start(program, *RUN, "--limit", "64MiB", "--report", "my report.html", "main.py")
    assert done.returncode == 1
    assert "my report.html" in done.stderr.partition("OutOfMemoryError")[2]
    first = Path("my report.html").read_text()
    assert "a request for 30.00 MiB failed with 40.00 MiB live. That is exhaustion" in first
    [child] = Path().glob("my report.*.html")
    assert "222 B was live" in child.read_text()
    assert not list(Path().glob("*.csv"))


def test_stats_follow_an_error_on_standard_error(start):
    done = start("import cupy; cupy.cuda.alloc(3 << 20); 1 / 0", *RUN, "--stats", "main.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert "peak live 3.0 MiB" in done.stderr.partition("ZeroDivisionError")[2]


def test_stats_say_when_nothing_used_the_pool(start):
    assert "nothing was allocated" in start("", *RUN, "--stats", "main.py").stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "give a script"),
        (["-m"], "give a script"),
        (["--limit"], "expected one argument"),
        (["--limit", "lots", "main.py"], "lots"),
        (["--log", "nowhere/log.csv", "main.py"], "no directory 'nowhere'"),
        (["--report", ".", "main.py"], "is a directory"),
        (["--report", "a", "--log", "./a", "main.py"], "the same file"),
        (["--skip", "jax", "main.py"], "cannot skip 'jax': choose from torch, cupy, numba, rmm"),
        (["--fast", "main.py"], "--fast"),
        (["absent.py"], "absent.py"),
    ],
)
def test_bad_usage_names_its_cause_and_runs_nothing(start, arguments, reason):
    done = start("print('ran')", *RUN, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert reason in done.stderr
