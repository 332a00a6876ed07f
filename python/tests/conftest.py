import gc
import os
import subprocess
import sys
import textwrap

import pytest

import ebbpool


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
