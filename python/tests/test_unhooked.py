"""A library that cannot be hooked, and one that is skipped."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

RUN = ["-m", "ebbpool", "run"]
STANDINS = Path(__file__).with_name("standins")
CAUSE = "CuPy 9.6.0 is too old"

SWALLOW = """
    print("before")
    try:
        import cupy
    except BaseException:
        pass
    print("after")
"""
IN_A_CHILD = """
    import subprocess, sys
    print(subprocess.run([sys.executable, "-c", "import cupy"]).returncode)
"""


@pytest.fixture
def start(tmp_path):
    """Runs `main.py` beside a CuPy that is too old."""
    (tmp_path / "cupy.py").write_text("__version__ = '9.6.0'")

    def run(program, *options, **variables):
        (tmp_path / "main.py").write_text(textwrap.dedent(program))
        return subprocess.run(
            [sys.executable, *options, "main.py"],
            cwd=tmp_path,
            env={**os.environ, "EBBPOOL_BACKEND": "host", **variables},
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


@pytest.mark.parametrize("filters", ["", "ignore", "always"])
def test_it_is_named_once_whatever_the_warning_filter(start, filters):
    done = start(SWALLOW, *RUN, "--stats", PYTHONWARNINGS=filters)
    assert (done.returncode, done.stdout) == (0, "before\nafter\n")
    assert done.stderr.count(f"cupy is not on ebbpool, and keeps its own allocator: {CAUSE}") == 1
    assert "RuntimeWarning" not in done.stderr


def test_a_program_can_record_the_warning_and_others_are_still_shown(start):
    program = """
        import warnings, ebbpool
        ebbpool.install()
        with warnings.catch_warnings(record=True) as caught:
            import cupy
        print(caught[0].category.__name__, caught[0].message)
        warnings.warn("another")
    """
    done = start(program)
    assert done.stdout.startswith("RuntimeWarning cupy is not on ebbpool")
    assert done.stderr.count(CAUSE) == 1 and "UserWarning: another" in done.stderr


@pytest.mark.parametrize(
    ("options", "variables", "asked"),
    [
        (["--limit", "1GiB"], {}, "limit"),
        (["--log", "run.csv"], {}, "log"),
        (["--report", "run.html"], {}, "report"),
        ([], {"EBBPOOL_LIMIT": "1GiB"}, "limit"),
        ([], {"EBBPOOL_LOG": "run.csv"}, "log"),
        (["--limit", "1GiB", "--skip", "torch"], {}, "limit"),
    ],
)
def test_it_fails_a_run_that_would_not_do_what_was_asked(start, options, variables, asked):
    done = start(SWALLOW, *RUN, *options, **variables)
    assert (done.returncode, done.stdout) == (3, "before\n")
    assert done.stderr.count(CAUSE) == 1
    assert f"The {asked} would not cover cupy" in done.stderr and "--skip cupy" in done.stderr


def test_it_fails_the_run_from_a_thread_and_past_a_redirection(start):
    program = """
        import contextlib, io, threading
        with contextlib.redirect_stderr(io.StringIO()):
            thread = threading.Thread(target=__import__, args=["cupy"])
            thread.start()
            thread.join()
    """
    done = start(program, *RUN, "--limit", "1GiB")
    assert done.returncode == 3 and CAUSE in done.stderr


def test_it_fails_a_child(start):
    done = start(IN_A_CHILD, *RUN, "--limit", "1GiB")
    assert done.stdout == "3\n" and "--skip cupy" in done.stderr


def test_it_fails_the_run_if_it_was_imported_before_the_program_began(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import cupy")
    done = start("print('ran')", *RUN, "--limit", "1GiB", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout) == (3, "") and CAUSE in done.stderr


def test_a_limit_ends_no_program_outside_ebbpool_run(start):
    done = start("import ebbpool; ebbpool.install(); import cupy", EBBPOOL_LIMIT="1GiB")
    assert done.returncode == 0 and CAUSE in done.stderr


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["--skip", "cupy"], {}),
        (["--skip=cupy", "--skip", "torch"], {}),
        (["--skip", "driver"], {"EBBPOOL_SKIP": "rmm, cupy"}),
    ],
)
def test_a_skipped_library_is_left_in_silence_also_in_children(start, options, variables):
    done = start(f"{IN_A_CHILD}\n    import cupy", *RUN, "--limit", "1GiB", *options, **variables)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


@pytest.mark.parametrize(("skipped", "hooked"), [("cupy", False), ("torch,numba", True)])
@pytest.mark.parametrize("steps", ["import cupy; ebbpool.install()", "ebbpool.install()"])
def test_install_skips_what_the_variable_names(python, steps, skipped, hooked):
    program = f"import ebbpool; {steps}; import cupy; print(bool(cupy.cuda.alloc))"
    assert python(program, PYTHONPATH=str(STANDINS), EBBPOOL_SKIP=skipped) == f"{hooked}\n"


def test_an_unknown_name_in_the_variable_is_refused_everywhere(start):
    refusal = "EBBPOOL_SKIP: cannot skip 'jax'"
    done = start("import ebbpool; ebbpool.install()", EBBPOOL_SKIP="jax")
    assert f"ValueError: {refusal}" in done.stderr
    done = start("print('ran')", *RUN, EBBPOOL_SKIP="cupy,jax")
    assert (done.returncode, done.stdout) == (2, "") and refusal in done.stderr
    done = start(f"    import os; os.environ['EBBPOOL_SKIP'] = 'jax'{IN_A_CHILD}", *RUN)
    assert done.stdout == "2\n" and refusal in done.stderr
