"""`ebbpool run COMMAND`."""

import os
import shutil
import signal
import sys
import venv
import zipapp
from pathlib import Path

import pytest

import ebbpool

RUN = [sys.executable, "-m", "ebbpool", "run"]
LIMITED = [*RUN, "--limit", "8MiB"]
SHOW = "import cupy; print(cupy.cuda.alloc and cupy.get_default_memory_pool().get_limit())\n"
HOOKED = f"{8 << 20}\n"
NOT_PYTHON = "is not a Python program, so only the Python processes that it starts"


@pytest.fixture(autouse=True)
def commands(start, tmp_path, monkeypatch):
    """On the PATH are `bin`, this Python's directory and the system's commands."""
    Path("bin").mkdir()
    path = [str(tmp_path / "bin"), str(Path(sys.executable).parent), os.defpath]
    monkeypatch.setenv("PATH", os.pathsep.join(path))


def executable(name, text):
    Path(name).write_text(text)
    Path(name).chmod(0o755)


@pytest.fixture
def other_python(start, monkeypatch):
    """One with no ebbpool. It gives the directory of its packages."""
    venv.create("other", symlinks=True)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("standins")))
    return next(Path("other").glob("lib/*/site-packages"))


@pytest.mark.parametrize(
    "first_lines",
    [
        f"#!{sys.executable}",
        "#!/usr/bin/env python3",
        "#!/usr/bin/env -S python3 -u",
        f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''",
    ],
)
@pytest.mark.parametrize("name", [["tool"], ["bin/tool"], ["--", "tool"]])
def test_a_command_is_hooked_and_sees_what_it_would_without_us(start, first_lines, name):
    describe = "import sys; print(sys.argv, sys.path, input()); sys.exit(7)"
    executable("bin/tool", f"{first_lines}\n{SHOW}{describe}")
    arguments = ["--stats", "--", "-I", "a b", "$(echo);*", ""]
    plain, ours = start("", name[-1], *arguments), start("", *LIMITED, *name, *arguments)
    expected = plain.stdout.replace("None\n", HOOKED)
    assert "typed" in expected and (ours.returncode, ours.stdout, ours.stderr) == (7, expected, "")


@pytest.mark.parametrize(
    "command",
    [
        ["python", "main.py", "-I"],
        [sys.executable, "-uW", "ignore", "-Xutf8", "main.py"],
        ["python3", "-Wignore::ImportWarning", "-m", "main", "-E"],
        ["python", "-c", "import main", "-S"],
    ],
)
def test_python_is_a_command(start, command):
    done = start(SHOW, *LIMITED, *command)
    assert (done.returncode, done.stdout, done.stderr) == (0, HOOKED, "")


def test_the_first_process_of_a_command_has_the_outputs(start):
    options = "--log", "run.csv", "--report", "run.html", "--stats"
    done = start("import cupy; cupy.cuda.alloc(3 << 20)", *RUN, *options, "python", "main.py")
    assert done.returncode == 0 and "peak live 3.0 MiB" in done.stderr
    assert ",allocate," in Path("run.csv").read_text()
    assert "over 1 allocation" in Path("run.html").read_text()


def test_a_wrapper_called_python_counts_as_python(start):
    executable("bin/python", f'#!/bin/sh\nexec {sys.executable} "$@"')
    done = start(SHOW, *LIMITED, "python", "main.py")
    assert (done.returncode, done.stdout, done.stderr) == (0, HOOKED, "")


def test_the_statistics_get_past_a_program_that_has_taken_over_standard_error(start):
    program = """
        import io, os, sys, ebbpool
        original, sys.stderr = os.dup(2), io.StringIO()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        ebbpool.empty(3 << 20, "uint8")
    """
    assert "peak live 3.0 MiB" in start(program, *RUN, "--stats", "main.py").stderr


def test_pytest_runs_also_from_an_environment_that_is_not_active(start, monkeypatch):
    if not Path(sys.executable).with_name("pytest").exists():
        pytest.skip("this environment has no pytest command")
    monkeypatch.setenv("PATH", "")
    Path("pytest").mkdir()
    program = "def test_it(): import cupy; cupy.cuda.alloc(3 << 20)"
    done = start(program, *RUN, "--stats", "pytest", "main.py")
    assert done.returncode == 0 and "1 passed" in done.stdout and "peak live 3.0 MiB" in done.stderr


def test_the_reason_for_ending_a_run_gets_past_the_capture_of_pytest(start):
    Path("cupy.py").write_text("__version__ = '9.6.0'")
    done = start("def test_it(): import cupy", *LIMITED, "-m", "pytest", "main.py")
    assert done.returncode == 3 and "CuPy 9.6.0 is too old" in done.stderr


@pytest.mark.parametrize("script", ["a.py", "./a.py", "tool", "./plain", "./any", "app", "app.zip"])
def test_a_script_runs_in_our_python_whatever_its_first_line_and_the_path_have(start, script):
    for name in ("a.py", "tool"):
        executable(name, f"#!/nowhere/python\n{SHOW}")
    executable("plain", SHOW)
    executable("any", f"#!/usr/bin/env python2\n{SHOW}")
    executable("bin/tool", "#!/bin/sh\nexit 9")
    Path("app").mkdir()
    Path("app/__main__.py").write_text(SHOW)
    zipapp.create_archive("app", "app.zip")
    done = start("", *LIMITED, script)
    assert (done.returncode, done.stdout, done.stderr) == (0, HOOKED, "")


@pytest.mark.parametrize("script", ["-", "/dev/stdin"])
def test_a_script_in_a_pipe_is_read_only_by_python(start, script):
    done = start(SHOW, "sh", "-c", 'cat main.py | "$@"', "sh", *LIMITED, script)
    assert (done.returncode, done.stdout) == (0, HOOKED)


@pytest.mark.parametrize(
    "command", [["./job.sh"], ["job.sh"], ["sh", "job.sh"], ["env", "A=1", "python", "main.py"]]
)
def test_another_program_is_called_that_and_its_pythons_are_hooked(start, command):
    executable("job.sh", "#!/bin/sh\npython main.py\nexit $?")
    program = f"{SHOW}cupy.cuda.alloc(3 << 20); raise SystemExit(7)"
    options = "--skip", "driver", "--stats", "--log", "a.csv", "--report", "a.html"
    done = start(program, *LIMITED, *options, *command)
    assert (done.returncode, done.stdout) == (7, HOOKED)
    assert f"{command[0]} {NOT_PYTHON}" in done.stderr and "peak live 3.0 MiB" in done.stderr
    [log], [page] = Path().glob("a*.csv"), Path().glob("a*.html")
    assert ",allocate," in log.read_text() and "over 1 allocation" in page.read_text()


def test_another_program_has_the_signals_that_it_would_without_us(start):
    show = ["grep", "^Sig[IB]", "/proc/self/status"]
    assert start("", *RUN, *show).stdout == start("", *show).stdout != ""
    assert start("", *RUN, "sh", "-c", "kill $$").returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["python", "-I", "main.py"], "option -I hides ebbpool"),
        (["python", "-W", "ignore", "-uSc", "print(1)"], "option -S hides ebbpool"),
        (["env", "A=1", "python3", "-E", "main.py"], "option -E hides ebbpool"),
        (["isolated"], f"use `ebbpool run {sys.executable} "),
        (["absent"], "there is no script or command 'absent'"),
        ([""], "there is no script or command ''"),
        (["long" * 100], "there is no script or command"),
        (["bin"], "'bin' is a directory with no __main__.py"),
        (["job.sh"], "'job.sh' is not a Python script, and is not executable"),
    ],
)
def test_what_cannot_run_on_the_pool_is_refused(start, command, reason):
    executable("bin/isolated", f"#!{sys.executable} -sE\nprint('ran')")
    Path("job.sh").write_text("#!/bin/sh\necho ran")
    done = start("print('ran')", *RUN, *command)
    assert (done.returncode, done.stdout) == (2, "") and reason in done.stderr


def test_a_command_whose_interpreter_is_gone_says_so(start):
    executable("bin/tool", "#!/nowhere/python")
    done = start("", *RUN, "tool")
    assert done.returncode == 3 and "tool: its interpreter does not exist" in done.stderr


@pytest.mark.parametrize("command", [["other/bin/python", "main.py"], ["tool"]])
def test_a_python_without_ebbpool_does_not_run_the_program(start, other_python, command):
    executable("bin/tool", f"#!{Path.cwd()}/other/bin/python\nprint('ran')")
    done = start("print('ran')", *RUN, *command)
    assert (done.returncode, done.stdout) == (3, "")
    assert "other/bin/python cannot import ebbpool" in done.stderr


def test_another_python_needs_the_same_version(start, other_python):
    package = shutil.copytree(Path(ebbpool.__file__).parent, other_python / "ebbpool")
    assert start(SHOW, *LIMITED, "other/bin/python", "main.py").stdout == HOOKED
    with (package / "__init__.py").open("a") as source:
        source.write("__version__ = '99.0'")
    done = start(SHOW, *LIMITED, "other/bin/python", "main.py")
    assert (done.returncode, done.stdout) == (3, "") and "has another version" in done.stderr


@pytest.mark.parametrize(
    ("options", "child", "is_told"),
    [
        ([], "import cupy", True),
        (["--skip", "cupy"], "import cupy", False),
        ([], "import importlib.util; importlib.util.find_spec('torch')", False),
    ],
)
def test_a_child_without_ebbpool_says_so_only_if_it_has_a_library_to_hook(
    start, other_python, options, child, is_told
):
    program = f"import subprocess; subprocess.check_call(['other/bin/python', '-c', {child!r}])"
    done = start(program, *LIMITED, *options, "main.py")
    assert (done.returncode, len(done.stderr.splitlines())) == (0, is_told)
    assert ("cupy keeps its own allocator" in done.stderr) == is_told


@pytest.mark.parametrize("option", ["--log", "--report"])
@pytest.mark.parametrize(
    ("output", "victim", "command"),
    [
        ("bin/tool", "bin/tool", ["tool"]),
        ("in.html", "in.html", ["tool", "-iin.html"]),
        ("in.html", "in.html", ["tool", "--inputs=main.py,in.html"]),
        ("in.html", "in.html", ["sh", "-c", "tool <in.html"]),
        ("in.html", "in.2.html", ["tool", "in.2.html"]),
    ],
)
def test_no_output_overwrites_a_command_or_its_input(start, option, output, victim, command):
    text = f"#!{sys.executable}\nimport ebbpool; ebbpool.empty(1)"
    for name in ("bin/tool", victim):
        executable(name, text)
    done = start("", *RUN, option, output, *command)
    assert done.returncode == 2 and f"would overwrite {victim}" in done.stderr
    assert Path(victim).read_text() == text


def test_a_report_replaces_only_a_page_as_a_command_need_not_name_its_inputs(start):
    Path("tool.toml").write_text("kept")
    done = start("", *RUN, "--report", "tool.toml", "main.py")
    assert done.returncode == 2 and "tool.toml, which is not a report" in done.stderr
    for count in (2, 3):
        program = f"import ebbpool; [ebbpool.empty(1) for _ in range({count})]"
        start(program, *RUN, "--report", "page", "main.py")
        assert f"over {count} allocations" in Path("page").read_text()
