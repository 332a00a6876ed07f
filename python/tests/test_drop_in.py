"""Programs with no hook under `ebbpool run`, on the stand-in driver and on a GPU."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ebbpool
import standin_driver
from needs import missing, need_cuda

HERE = Path(__file__).parent
SOURCES = HERE / "drop_in"
RUN = [sys.executable, "-m", "ebbpool", "run"]

# On a GPU these pass on the driver alone too, which shows them to be fair.
LIKE_THE_DRIVER = [
    "every_way_to_the_driver_is_served",
    "streams_get_the_fast_path_and_may_end_at_any_time",
    "memory_goes_to_another_stream_only_after_its_work",
    "figures_trims_and_thresholds_are_true",
    "cuda_jl_keeps_its_limit_and_climbs_its_ladder",
    "special_pools_and_other_contexts_stay_with_the_driver",
    "a_capture_gets_the_drivers_nodes",
    "plain_memory_is_ready_everywhere_and_its_free_waits",
    "addresses_belong_to_their_blocks",
    "legacy_handles_open_in_other_processes",
    "threads_free_each_others_blocks",
    "a_forked_child_leaves_the_parents_memory_alone",
    "frees_may_come_after_the_drivers_end",
]
ON_THE_POOL = [
    "a_trim_that_queued_work_hinders_is_made_good_by_the_next",
    "a_stream_outlives_its_destruction_while_a_buffer_needs_it",
    "blocks_stay_aligned_beside_other_callers_and_follow_the_default_pool",
]


@functools.cache
def toolkit():
    """The folder with CUDA 13's `include`, and the runtimes in its `lib` or `lib64`."""
    wheels = (Path(entry, "nvidia/cu13") for entry in sys.path)
    roots = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")), *wheels]
    found = (root for root in roots if (root / "include/cuda.h").exists())
    return next(found, None) or missing("there is no cuda.h: pip install nvidia-cuda-runtime")


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    called = re.findall(r"\b(cu[A-Z]\w+)\(", (SOURCES / "programs.cpp").read_text())
    folder = tmp_path_factory.mktemp("driver")
    return standin_driver.build(
        folder, HERE / "standins/programs.c", more_calls=[*called, "cuIpcOpenMemHandle_v2"]
    )


def compile_program(output, *arguments):
    includes = [f"-isystem{toolkit()}/include", f"-I{ebbpool.include_dir()}"]
    subprocess.run([*arguments, *includes, "-pthread", "-ldl", "-o", output], check=True)
    return output


@pytest.fixture(scope="module")
def programs(standin):
    source = SOURCES / "programs.cpp"
    return compile_program(
        standin / "programs", "c++", "-std=c++17", source, f"-L{standin}", "-lcuda"
    )


@pytest.fixture(params=["standin", "gpu"])
def run(request, standin):
    variables = {**os.environ, "EBBPOOL_BACKEND": "cuda"}
    if request.param == "standin":
        variables["LD_LIBRARY_PATH"] = str(standin)
    else:
        need_cuda()

    def run(*command, quiet=True, **more):
        done = subprocess.run(
            command, env=variables | more, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0 and not (quiet and done.stderr), (
            command,
            done.stdout,
            done.stderr,
        )
        return done

    run.on_gpu = request.param == "gpu"
    return run


only_on_the_standin = pytest.mark.parametrize("run", ["standin"], indirect=True)


@pytest.mark.parametrize("case", LIKE_THE_DRIVER + ON_THE_POOL)
def test_a_program(run, programs, case):
    if run.on_gpu and case in LIKE_THE_DRIVER:
        run(programs, case)
    run(*RUN, "--cuda-malloc", programs, case)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("other_calls_get_the_free_memory", []),
        ("the_program_goes_on_after_a_reset", ["--cuda-malloc"]),
    ],
)
def test_a_program_that_needs_the_whole_device(run, programs, case, options):
    if run.on_gpu:
        run(programs, case)
    run(*RUN, *options, programs, case)


def test_the_limit_the_log_and_the_statistics_cover_it(run, programs, tmp_path):
    log = tmp_path / "log.csv"
    options = ["--limit", "256MiB", "--log", log, "--stats"]
    done = run(*RUN, *options, programs, "a_limit_of_256_mib_holds_and_shows", quiet=False)
    assert "peak live 250.0 MiB" in done.stderr and "allocations 2, failed 1" in done.stderr
    actions = [row.split(",")[2] for row in log.read_text().splitlines()[1:]]
    assert actions == ["allocate", "allocate failure", "free", "allocate"]


@pytest.mark.parametrize("kind", ["libcudart_static.a", "libcudart.so.13"])
def test_a_real_runtime_is_served(run, tmp_path, kind):
    runtime = next(toolkit().glob(f"lib*/{kind}"))
    link = [runtime, f"-Wl,-rpath,{runtime.parent}", "-lrt", "-lstdc++"]
    program = compile_program(tmp_path / "program", "cc", SOURCES / "runtime.c", *link)
    assert run(*RUN, program).stdout == "4096\n"


@only_on_the_standin
def test_every_driver_call_fails_in_turn(run, programs):
    run(*RUN, "--cuda-malloc", programs, "every_driver_call_fails_in_turn", quiet=False)


@only_on_the_standin
@pytest.mark.parametrize(
    "case",
    [
        "access_to_a_memory_pool_covers_ours",
        "the_pool_records_nothing_on_a_busy_legacy_stream",
        "a_free_works_in_a_capture_on_a_full_device",
        "a_capture_ends_with_its_context",
    ],
)
def test_a_program_that_needs_the_standin(run, programs, case):
    run(*RUN, "--cuda-malloc", programs, case, STANDIN_DEVICES="3")


@only_on_the_standin
def test_a_pool_that_cannot_be_made_leaves_the_program_on_the_driver_and_says_why(run, programs):
    case = "frees_may_come_after_the_drivers_end"
    said = run(*RUN, programs, case, quiet=False, STANDIN_VERSION="11080").stderr
    assert (
        said.count("the driver serves the allocations on GPU 0 itself") == 1 and "too old" in said
    )
