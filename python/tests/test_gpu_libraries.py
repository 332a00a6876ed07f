"""CuPy, Numba, RMM and cuda.core on the pool. Each of `gpu_programs` has a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ebbpool
from needs import missing, need_cuda

PROGRAMS = Path(__file__).with_name("gpu_programs")


def run(program, name, needs, limit="256MiB", **variables):
    need_cuda()
    for library in needs:
        if not importlib.util.find_spec(library):
            missing(f"{library} is not installed")
    options = ["--limit", limit] if limit else []
    command = ["-m", "ebbpool", "run", *options, "--stats", PROGRAMS / program, name]
    done = subprocess.run(
        [sys.executable, *command],
        env={**os.environ, "EBBPOOL_BACKEND": "cuda", "PYTHONFAULTHANDLER": "1", **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )
    report = f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, report
    assert "peak live" in done.stderr and "keeps its own allocator" not in done.stderr, report


@pytest.mark.parametrize(
    "name",
    [
        "catch_and_retry",
        "dead_cycles",
        "stream_order",
        "unrecorded_reader",
        "textures",
        "foreign_stream_is_closed_first",
        "default_stream_covers_blocking_ones",
        "arrays_from_a_scope",
        "capture_beside_housekeeping",
        "capture_that_forks",
        "memory_hooks",
        "a_handle_opens_at_its_array",
    ],
)
def test_cupy(name):
    run("with_cupy.py", name, ["cupy"])


def test_cupy_keeps_its_own_limit():
    run("with_cupy.py", "its_own_limit", ["cupy"], CUPY_GPU_MEMORY_LIMIT=str(64 << 20))


def test_cupy_ipc_in_legacy_mode():
    run("with_cupy.py", "ipc_works", ["cupy"], EBBPOOL_LEGACY_IPC="1")


@pytest.mark.parametrize(
    "name",
    [
        "catch_and_retry",
        "frees_are_ordered",
        "frees_spare_a_capture",
        "ipc_works",
        "goes_on_after_a_close",
    ],
)
def test_numba(name):
    run("with_numba.py", name, ["numba_cuda", "cupy"])


@pytest.mark.parametrize("program", ["with_cupy.py", "with_numba.py"])
def test_ipc_names_the_setting_if_the_driver_is_skipped(program):
    run(program, "ipc_names_the_setting", ["numba_cuda", "cupy"], EBBPOOL_SKIP="driver")


def test_tensors_are_shared_as_by_vllm():
    run("without_hooks.py", "tensors_are_shared_as_by_vllm", ["torch", "cupy"])


def test_jax_and_torch_each_get_most_of_the_whole_device():
    run("without_hooks.py", "jax_and_torch_take_turns", ["jax", "torch"], limit=None)


def test_numba_ipc_in_legacy_mode():
    run("with_numba.py", "ipc_works", ["numba_cuda", "cupy"], EBBPOOL_LEGACY_IPC="1")


@pytest.mark.parametrize("name", ["catch_and_retry", "a_free_covers_every_stream", "cpp_sees_it"])
def test_rmm(name):
    run("with_rmm.py", name, ["rmm", "cupy"])


def test_rmm_can_be_taken_off_a_pool_with_no_limit():
    run("with_rmm.py", "reinitialize_warns", ["rmm"], limit=None)


@pytest.mark.parametrize(
    "name",
    [
        "catch_and_retry",
        "a_free_waits_for_the_stream_that_it_names",
        "another_stream_waits_for_a_free",
        "cupy_shares_a_buffer_and_the_pool",
        "a_capture_survives_and_keeps_its_buffers",
    ],
)
def test_cuda_core(name):
    run("with_cuda_core.py", name, ["cuda", "cuda.core", "cupy"])


def test_each_library_reuses_what_another_freed():
    run("with_all.py", "in_turn", ["cupy", "numba_cuda", "rmm", "torch"])


def test_it_is_too_late_once_numba_has_a_context(python):
    if ebbpool.Pool(backend="auto").backend != "cuda" or not importlib.util.find_spec("numba_cuda"):
        missing("there is no GPU, or no numba-cuda")
    assert "too late" in python("""
        import ebbpool
        from numba import cuda
        cuda.current_context()
        try:
            ebbpool.install()
        except ebbpool.Error as error:
            print(error)
    """)
