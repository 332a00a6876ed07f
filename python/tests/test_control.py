"""`ebbpool top`, `trim` and `limit`, and a process that needs an idle one's free memory."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import standin_driver
from needs import need_cuda

MIB = 1 << 20
COMMAND = [sys.executable, "-m", "ebbpool"]

# It evaluates each line of its input.
PROGRAM = """
import sys, time, ebbpool
pool = ebbpool.Pool()

def device_free():
    try:
        pool.empty(1 << 50, "uint8")
    except ebbpool.OutOfMemoryError as error:
        return error.device_free_bytes

def use(size):
    start = time.perf_counter()
    array = pool.empty(size, "uint8")
    seconds = time.perf_counter() - start
    array.free()
    return seconds

for line in sys.stdin:
    print(eval(line), flush=True)
"""


@pytest.fixture
def program(monkeypatch, tmp_path):
    """Starts programs that see only each other. It gives a process id, and a way to ask."""
    monkeypatch.setenv("EBBPOOL_GROUP", str(tmp_path))
    monkeypatch.setenv("EBBPOOL_BACKEND", "host")
    (tmp_path / "main.py").write_text(PROGRAM)

    def start(*arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, tmp_path / "main.py", *arguments],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        running.enter_context(process)

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return process.pid, ask

    with ExitStack() as running:
        yield start


def command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def test_the_commands_reach_a_pool_unless_control_is_off(program):
    (pid, ask), (hidden, ask_hidden) = program(), program(EBBPOOL_CONTROL="off")
    ask_hidden("use(1)")
    ask("(kept := pool.empty(4 << 20, 'uint8')).nbytes + use(64 << 20)")
    [pool] = json.loads(command("top", "--json").stdout)["pools"]
    assert (pool["pid"], pool["live_bytes"], pool["held_bytes"]) == (pid, 4 * MIB, 68 * MIB)
    assert command("trim", pid).stdout.startswith("host: released 64.00 MiB")
    assert "above the limit" in command("limit", pid, "2MiB").stderr
    assert ask("[pool.limit_bytes, pool.stats().held_bytes]") == [2 * MIB, 4 * MIB]
    assert command("trim", hidden).returncode == 2


def test_top_refreshes_on_a_terminal_and_shows_a_command_line_as_text(program):
    _, ask = program("\x1b[31mred\nline")
    ask("use(1)")
    ours, theirs = pty.openpty()
    top = subprocess.Popen(
        [*COMMAND, "top"],
        stdout=theirs,
        env={**os.environ, "TERM": "xterm"},
        # A test run in the background has inherited an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    with top, os.fdopen(ours, errors="replace") as screen:
        lines = [screen.readline() for _ in range(4)]
        top.send_signal(signal.SIGINT)
        assert top.wait() == -signal.SIGINT
    assert all(line.startswith("\x1b[H\x1b[J") and "HELD" in line for line in lines[::2])
    assert all(line.endswith("main.py \\u{1b}[31mred\\nline\n") for line in lines[1::2])


@pytest.fixture(params=["standin", "gpu"])
def device(request, monkeypatch, tmp_path, program):
    if request.param == "standin":
        monkeypatch.setenv("LD_LIBRARY_PATH", str(standin_driver.build(tmp_path)))
        monkeypatch.setenv("STANDIN_GPU", str(tmp_path / "gpu"))
    else:
        need_cuda()
    monkeypatch.setenv("EBBPOOL_BACKEND", "cuda")


@pytest.mark.usefixtures("device")
def test_a_second_process_gets_an_idle_ones_free_memory_at_its_first_try(program):
    (_, first), (_, second) = program(), program()
    first("use(1)")
    size = second("device_free()") * 6 // 10
    first(f"use({size})")
    assert second("device_free()") < size
    # The first has only just gone idle, which is the slowest case.
    seconds = second(f"use({size})")
    print(f"\nthe second process got {size / 2**30:.1f} GiB in {seconds:.3f} s")
    assert first("pool.stats().held_bytes") == 0


@pytest.mark.usefixtures("device")
def test_a_resume_gets_the_free_memory_of_an_idle_process(program):
    (_, sleeper), (_, other) = program(), program()
    sleeper(f"(kept := pool.empty({128 * MIB}, 'uint8')).nbytes")
    assert sleeper("pool.suspend().held_bytes") == 0
    other(f"use(device_free() - {96 * MIB})")
    assert sleeper("device_free()") < 128 * MIB
    assert sleeper("pool.resume().held_bytes") == 128 * MIB
