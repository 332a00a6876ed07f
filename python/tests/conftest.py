import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ebbpool

# So that the tests see only the pools of this process, and of those that it starts.
os.environ["EBBPOOL_GROUP"] = f"test {os.getpid()}"


@pytest.fixture
def pool():
    return ebbpool.Pool("64MiB", backend="host")


@pytest.fixture
def no_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def python():
    """Runs a program on the host backend, which must end well and in silence on standard error."""

    def run(program, *arguments, **variables):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)],
            env={**os.environ, "EBBPOOL_BACKEND": "host", **variables},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    return run


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Writes `main.py` in a new directory, and runs a command there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EBBPOOL_BACKEND", "host")
    for directory in (Path(__file__).with_name("standins"), tmp_path / "site"):
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)

    def run(program, *command):
        Path("main.py").write_text(textwrap.dedent(program))
        return subprocess.run(command, input="typed", capture_output=True, text=True, timeout=120)

    return run
