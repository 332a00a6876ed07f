"""Building C++ pieces on first use."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

import ebbpool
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
        (built,) = set(threads.map(lambda _: build("piece", [source], [], "1"), range(3)))
    version = ctypes.CDLL(str(built)).version
    version.restype = ctypes.c_char_p
    assert version().decode() == ebbpool.__version__
    monkeypatch.setenv("PATH", "")
    assert build("piece", [source], [], "1") == built
    with pytest.raises(ebbpool.Error, match=r"needs a C\+\+ compiler"):
        build("piece", [source], [], "2")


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
