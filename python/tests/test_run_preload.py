"""`ebbpool run` in front of a stand-in for the driver, for programs in C and in Python."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ebbpool
import standin_driver

RUN = [sys.executable, "-m", "ebbpool", "run"]
OUTPUTS = ["--stats", "--log", "run.csv", "--report", "run.html"]
SOURCE = Path(__file__).with_name("standins") / "preloaded.c"


def compile_program(target, *flags):
    subprocess.run(
        ["cc", f"-I{ebbpool.include_dir()}", SOURCE, *flags, "-ldl", "-o", target], check=True
    )
    return target


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return standin_driver.build(tmp_path_factory.mktemp("a driver")) / "libcuda.so.1"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("program") / "program")


@pytest.fixture
def run(start, driver, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.parent))
    monkeypatch.setenv("EBBPOOL_BACKEND", "cuda")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "runtime"))
    return lambda *arguments, script="": start(script, *RUN, *arguments)


def library_in_front(done, driver):
    """The file that has the functions that we wrap, in the output of the steps `libcuda*`."""
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    [library], [rest] = set(lines[::2]), set(lines[1::2])
    assert rest == str(driver) and Path(library).name.startswith("ebbpool-preload-")
    return Path(library)


def test_both_names_of_the_driver_lead_to_us_also_in_children(run, program, driver):
    done = run("sh", "-c", '"$0" libcuda.so libcuda.so.1; exit', program)
    assert library_in_front(done, driver).parent == Path("cache/ebbpool").resolve()


def test_an_inner_run_replaces_what_an_outer_one_preloads(run, start, driver):
    show = ["sh", "-c", 'echo "$LD_PRELOAD,$EBBPOOL_RUN_DRIVER,$EBBPOOL_CUDA_MALLOC"']
    once = run("--cuda-malloc", *show).stdout
    assert once.endswith(f",{driver},1\n") and run(*RUN, "--cuda-malloc", *show).stdout == once
    assert run(*RUN, "--skip", "driver", *show).stdout == ",,\n"


def test_an_inner_run_does_not_take_the_outputs_of_an_outer_one(run, program):
    done = run(*OUTPUTS, "sh", "-c", '"$@" 2; exec "$0" 3', program, *RUN, program)
    assert done.stderr.count("allocations 1,") == 2, done.stderr
    [log], [page] = Path().glob("run.*.csv"), Path().glob("run.*.html")
    assert f",{2 << 20}," in log.read_text() and "2.00 MiB was live" in page.read_text()
    assert f",{3 << 20}," in Path("run.csv").read_text()


def test_the_users_preloads_stay_and_the_driver_may_be_among_them(
    run, program, driver, monkeypatch
):
    Path("libcuda.so.1").symlink_to(driver)
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6 ./libcuda.so.1")
    assert run("printenv", "LD_PRELOAD").stdout.startswith("libm.so.6:/")
    library_in_front(run(program, "libcuda.so.1"), Path.cwd() / "libcuda.so.1")


def test_a_program_with_address_sanitizer_runs(run, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    done = run("--stats", compile_program("./checked", "-fsanitize=address"), "3")
    assert done.returncode == 0 and "peak live 3.0 MiB" in done.stderr, done.stderr
    assert run("printenv", "ASAN_OPTIONS").stdout.endswith(":detect_leaks=0\n")


def test_a_file_that_is_damaged_or_open_to_others_is_replaced(run, program, driver):
    library = library_in_front(run(program, "libcuda.so.1"), driver)
    stub = next(library.parent.glob("*-stub-*"))
    library.chmod(0o666)
    stub.write_bytes(bytes(stub.stat().st_size))
    assert library_in_front(run(program, "libcuda.so", "libcuda.so.1"), driver) == library
    assert library.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("cache", ["a b", "main.py", "open"])
def test_a_cache_that_will_not_do_is_passed_over(run, program, driver, monkeypatch, cache):
    Path("open").mkdir()
    Path("open").chmod(0o777)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path(cache).absolute()))
    assert library_in_front(run(program, "libcuda.so.1"), driver).parts[-3] == "runtime"


def test_each_process_in_c_has_the_limit_and_its_own_outputs(run, program):
    # A fork could not use CUDA after its parent has.
    done = run("--limit", "8MiB", *OUTPUTS, "sh", "-c", '"$0" fork 2 2; exec "$0" 3 9', program)
    assert (done.returncode, done.stdout) == (0, "refused\n")
    child, first = (line for line in done.stderr.splitlines() if "GPU 0: peak live" in line)
    assert "allocations 2, failed 0" in child and "allocations 1, failed 1" in first
    assert len(done.stderr.splitlines()) == 4, done.stderr
    [log], [page] = Path().glob("run.*.csv"), Path().glob("run.*.html")
    assert log.read_text().count(",allocate,") == 2 and "\0" not in log.read_text()
    assert log.stem == page.stem and "over 2 allocations" in page.read_text()
    assert "a request for 9.00 MiB failed" in Path("run.html").read_text()


def test_the_statistics_suggest_the_flag_that_serves_plain_calls(run, program):
    without = run("--stats", program, "malloc").stderr
    assert "calls 2," in without and "try --cuda-malloc" in without and "GPU 0" not in without
    [line] = run("--stats", "--cuda-malloc", program, "malloc").stderr.splitlines()
    assert "GPU 0: peak live 5.0 MiB" in line


def test_a_pool_that_a_reset_ends_has_its_line_and_its_page(run, program):
    done = run(*OUTPUTS, "--cuda-malloc", program, "malloc", "reset")
    page, line = done.stderr.splitlines()
    assert done.stdout == "" and page.endswith("run.html") and "peak live 5.0 MiB" in line
    assert "5.00 MiB was live" in Path("run.html").read_text()


def test_a_process_that_never_uses_cuda_has_no_thread_and_only_the_first_says_so(run, program):
    done = run(*OUTPUTS, program, "threads", "fork", "threads")
    assert done.stdout == "1\n1\n"
    assert ["nothing was allocated" in line for line in done.stderr.splitlines()] == [True, True]


@pytest.mark.parametrize(
    ("steps", "status", "lines"),
    [
        (["terminate"], -signal.SIGTERM, 1),
        (["handle", "terminate"], 0, 1),
        (["kill"], -signal.SIGKILL, 0),
    ],
)
def test_a_signal_ends_a_program_in_c_as_without_us(run, program, steps, status, lines):
    done = run(*OUTPUTS, program, "3", *steps)
    assert (done.returncode, done.stderr.count("allocations 1,")) == (status, lines)
    assert "3.00 MiB was live" in Path("run.html").read_text()


def test_python_has_one_line_and_one_page_also_for_a_pool_that_it_never_saw(run):
    script = """
        import ctypes, multiprocessing, ebbpool

        def work():
            preloaded, pool, memory = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.c_void_p()
            preloaded.ebbpool_default_pool(0, ctypes.byref(pool))
            preloaded.ebbpool_allocate(pool, ctypes.c_size_t(1000), None, ctypes.byref(memory))

        (worker := multiprocessing.get_context("fork").Process(target=work)).start()
        worker.join()
        work()
        for _ in range(20):
            cycle = [ebbpool.empty(30 << 20, "uint8")]
            cycle.append(cycle)
            del cycle
    """
    done = run("--limit", "64MiB", *OUTPUTS, "main.py", script=script)
    worker, first = (line for line in done.stderr.splitlines() if "peak live" in line)
    assert done.returncode == 0 and "allocations 1," in worker, done.stderr
    assert "allocations 21," in first and "collections 0" not in first
    assert len(list(Path().glob("run*.html"))) == 2
    assert ["\0" in log.read_text() for log in Path().glob("run*.csv")] == [False, False]


def test_the_c_library_does_not_stand_in_for_the_driver():
    if not (library := os.environ.get("EBBPOOL_TEST_LIBRARY")):
        pytest.skip("EBBPOOL_TEST_LIBRARY does not name a libebbpool.so")
    exports = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True).split()
    assert {name.partition("_")[0] for name in exports} == {"ebbpool"}


def test_the_program_still_chooses_its_own_compiler_runtime(run):
    loaded = run("cat", "/proc/self/maps").stdout
    assert "ebbpool-preload" in loaded and "libgcc_s" not in loaded


@pytest.mark.parametrize(
    "linked", [[], ["-Wl,--no-as-needed", "./loader.so"], ["-DLINKED", "./loader.so"]]
)
@pytest.mark.parametrize("relro", ["-Wl,-z,relro,-z,now", "-Wl,-z,norelro"])
def test_a_library_may_keep_the_drivers_functions_in_variables_of_their_names(run, linked, relro):
    def build(target, *flags):
        source = SOURCE.with_name("loader.c")
        subprocess.run(["cc", relro, source, *flags, "-ldl", "-o", target], check=True)

    build("loader.so", "-shared", "-fPIC")
    build("user.so", "-shared", "-fPIC", "-DUSER", "./loader.so")
    build("program", "-DPROGRAM", *linked)
    done = run("./program", "./user.so", "./loader.so")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("used\n") and "/ebbpool-preload-" in done.stdout
