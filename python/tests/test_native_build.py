"""Building C++ pieces on first use."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import ebbpool
from ebbpool import _native_cache
from ebbpool._native_build import build, cuda_includes

SOURCE = """
#include <ebbpool.h>
extern "C" const char* version() { return ebbpool_version(); }
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.delenv("CXX", raising=False)
    path = tmp_path / "a piece.cpp"
    path.write_text(SOURCE)
    return path


def test_a_piece_is_built_once_for_each_key(source, monkeypatch):
    with ThreadPoolExecutor() as threads:
        paths = list(threads.map(lambda _: build("piece", [source], [], "1"), range(3)))
    (built,) = {path.resolve() for path in paths}
    version = ctypes.CDLL(str(paths[0])).version
    version.restype = ctypes.c_char_p
    assert version().decode() == ebbpool.__version__
    monkeypatch.setenv("PATH", "")
    assert build("piece", [source], [], "1").resolve() == built
    with pytest.raises(ebbpool.Error, match=r"needs a C\+\+ compiler"):
        build("piece", [source], [], "2")


def test_a_piece_that_cannot_be_cached_loads_all_the_same(source, tmp_path, capsys):
    (tmp_path / "a cache").touch()
    assert ctypes.CDLL(str(build("piece", [source], [], "1"))).version
    assert "XDG_CACHE_HOME chooses another" in capsys.readouterr().err


def get(key, contents):
    """The file that would be loaded, without its digest."""
    return _native_cache.get(key, lambda: contents).read_bytes()[:-32]


def give_away(file):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(file, 12345, -1)


def link_to_a_copy(file):
    file.symlink_to(file.rename(file.with_name("elsewhere")))


def put_another_piece_there(file):
    shutil.copy(_native_cache.get("other", lambda: b"other"), file)


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:-1]),
        lambda file: file.write_bytes(b"F" + file.read_bytes()[1:]),
        lambda file: file.chmod(0o620),
        lambda file: file.chmod(0o602),
        lambda file: (file.unlink(), os.mkfifo(file, 0o600)),
        give_away,
        link_to_a_copy,
        put_another_piece_there,
    ],
)
def test_a_file_that_is_damaged_or_not_the_users_alone_is_built_again_once(source, harm):
    file = _native_cache.get("piece", lambda: b"first").resolve()
    assert get("piece", b"needless") == b"first"
    harm(file)
    assert (get("piece", b"second"), get("piece", b"needless")) == (b"second", b"second")


def test_the_cache_works_under_any_umask(source):
    before = os.umask(0)
    try:
        assert (get("piece", b"first"), get("piece", b"needless")) == (b"first", b"first")
    finally:
        os.umask(before)


def test_the_file_that_was_checked_is_the_one_that_loads(source):
    path = _native_cache.get("piece", lambda: b"checked")
    file = path.resolve()
    file.unlink()
    file.write_bytes(b"swapped")
    assert path.read_bytes().startswith(b"checked")


def test_a_link_in_place_of_the_lock_is_not_followed(source):
    file = _native_cache.get("piece", lambda: b"first").resolve()
    file.unlink()
    file.with_suffix(".lock").unlink()
    file.with_suffix(".lock").symlink_to(source)
    assert (get("piece", b"second"), source.read_text()) == (b"second", SOURCE)


def test_the_compilers_complaint_is_passed_on(source):
    source.write_text("#error a bad piece")
    with pytest.raises(ebbpool.Error, match="#error a bad piece"):
        build("piece", [source], [], "1")


def test_the_headers_are_those_of_the_librarys_cuda_where_there_are_two(tmp_path, monkeypatch):
    def wheel(name, version, *others):
        include = tmp_path / name / "include"
        (include / "crt").mkdir(parents=True)
        (include / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {version}")
        for other in others:
            (include / other).touch()
        return include

    cuda13 = wheel("nvidia/cu13", 13000, "crt/host_defines.h")
    cuda12 = wheel("nvidia/cuda_runtime", 12080)
    triton = wheel("triton/backends/nvidia", 12080, "crt/host_defines.h")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert cuda_includes(major=12) == [cuda12, triton]
    assert cuda_includes(major=13) == cuda_includes() == [cuda13]


def test_a_missing_cuda_header_is_named_with_its_wheel(source, monkeypatch):
    monkeypatch.setattr("ebbpool._native_build._NEEDED_HEADERS", {"crt/absent.h": "a-wheel"})
    assert cuda_includes() == []
    source.write_text("#include <crt/absent.h>")
    with pytest.raises(ebbpool.Error, match=r"header crt/absent\.h: pip install a-wheel"):
        build("piece", [source], [], "1")
