"""`install`, and CuPy's allocator, over a stand-in for CuPy."""

import textwrap
from pathlib import Path

import pytest

STANDINS = Path(__file__).with_name("standins")


@pytest.fixture
def program(python):
    def run(text, first=STANDINS, start="import ebbpool", **variables):
        start = f"import gc, sys, warnings; sys.path.insert(0, sys.argv[1]); {start}\n"
        return python(start + textwrap.dedent(text), first, EBBPOOL_LIMIT="64MiB", **variables)

    return run


@pytest.fixture
def with_cupy(program):
    start = "import ebbpool; ebbpool.install(); import cupy; from cupy import cuda"
    return lambda text, **variables: program(text, start=start, **variables)


@pytest.fixture
def old_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("__version__ = '9.6.0'")
    return tmp_path


def test_a_library_is_hooked_at_its_import_and_nothing_is_started(program):
    program("""
        ebbpool.install()
        assert not {"cupy", "numba", "rmm", "torch", "numpy"} & set(sys.modules)
        import cupy
        assert cupy.cuda.alloc and cupy.log == [] and ebbpool._native.default_devices() == []
        assert type(cupy.__loader__).__name__ == "SourceFileLoader"
        assert cupy.__spec__.loader is cupy.__loader__
    """)


def test_an_imported_library_is_hooked_once(program):
    program("""
        import cupy
        ebbpool.install()
        allocator, finders = cupy.cuda.alloc, len(sys.meta_path)
        ebbpool.install()
        assert allocator and cupy.cuda.alloc is allocator and len(sys.meta_path) == finders
    """)


def test_looking_for_a_library_does_not_use_up_its_hook(program):
    program("""
        import importlib.util
        ebbpool.install()
        assert importlib.util.find_spec("cupy").loader.get_filename().endswith("cupy.py")
        import cupy
        assert cupy.cuda.alloc
    """)


def test_an_unsupported_version_is_an_error_once_imported(program, old_cupy):
    text = """
        import cupy
        try:
            ebbpool.install()
        except ebbpool.Error as error:
            print(error)
    """
    assert "CuPy 9.6.0 is too old: upgrade it to 13.0" in program(text, old_cupy)


def test_cupy_memory_returns_with_its_owner(with_cupy):
    with_cupy("""
        memory, nothing = cuda.alloc(1000), cuda.alloc(0)
        assert (memory.size, nothing.ptr, ebbpool.stats().live_bytes) == (1024, 0, 1024)
        del memory, nothing
        assert ebbpool.stats().live_bytes == 0
    """)


def test_cupy_memory_goes_back_to_a_pool_that_has_been_replaced(with_cupy):
    with_cupy("""
        first, memory = ebbpool.default_pool(), cuda.alloc(1000)
        ebbpool.set_default_pool(ebbpool.Pool())
        other = cuda.alloc(24)
        del memory
        assert (first.stats().live_bytes, ebbpool.stats().live_bytes) == (0, 512)
    """)


def test_cupy_memory_is_aligned_to_512_beside_arrays_that_are_not(with_cupy):
    with_cupy("""
        sizes = [1 + 997 * count**2 for count in range(40)]
        kept = [(ebbpool.empty(size, "uint8"), cuda.alloc(size)) for size in sizes]
        assert any(ours.ptr % 512 for ours, _ in kept)
        assert not any(theirs.ptr % 512 or theirs.size % 512 for _, theirs in kept)
    """)


def test_cupy_gets_its_own_error_and_goes_on(with_cupy):
    with_cupy("""
        try:
            cuda.alloc(65 << 20)
        except cupy.OutOfMemoryError as error:
            assert error.args == (65 << 20, 0, 64 << 20), error.args
            assert isinstance(error.__cause__, ebbpool.OutOfMemoryError)
        else:
            sys.exit("it fitted")
        cuda.alloc(32 << 20)
    """)


def test_cupy_memory_in_dead_cycles_is_collected(with_cupy):
    with_cupy("""
        gc.disable()
        for _ in range(160):
            cycle = [cuda.alloc(8 << 20)]
            cycle.append(cycle)
    """)


def test_cupys_default_pool_speaks_for_ours(with_cupy):
    with_cupy("""
        pool = cupy.get_default_memory_pool()
        memory = pool.malloc(4 << 20)
        assert (pool.used_bytes(), pool.get_limit()) == (4 << 20, 64 << 20)
        del memory
        assert pool.free_bytes() == pool.total_bytes() >= 4 << 20
        pool.free_all_blocks()
        assert pool.total_bytes() == 0 and "freed its own blocks" in cupy.log
    """)


def test_cupys_default_pool_lowers_our_limit_and_never_raises_it(with_cupy):
    with_cupy("""
        pool = cupy.get_default_memory_pool()
        for asked, given in ((32 << 20, 32 << 20), (128 << 20, 64 << 20), (0, 64 << 20)):
            pool.set_limit(asked)
            assert pool.get_limit() == given
        cuda.alloc(50 << 20)
    """)


def test_cupys_own_limit_stays_in_force_and_binds_nobody_else(with_cupy):
    text = """
        pool = cupy.get_default_memory_pool()
        others = ebbpool.empty(30 << 20, "uint8")
        kept = cuda.alloc(10 << 20)
        assert (pool.get_limit(), pool.used_bytes()) == (16 << 20, 10 << 20)
        assert pool.total_bytes() <= 16 << 20
        try:
            cuda.alloc(10 << 20)
        except cupy.OutOfMemoryError as error:
            assert error.args == (10 << 20, 10 << 20, 16 << 20), error.args
        else:
            sys.exit("it fitted")
        ebbpool.empty(18 << 20, "uint8")
    """
    with_cupy(text, CUPY_GPU_MEMORY_LIMIT=str(16 << 20))


def test_another_allocator_for_cupy_is_told_of_and_ours_is_not(with_cupy):
    with_cupy("""
        import contextlib, io
        with contextlib.redirect_stderr(io.StringIO()) as said:
            cuda.set_allocator(cuda.alloc)
            cuda.set_allocator(cupy.get_default_memory_pool().malloc)
            assert not said.getvalue()
            cuda.set_allocator(None)
        assert cuda.alloc is None and "gives CuPy another allocator" in said.getvalue()
    """)
