"""Building C++ pieces on first use."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

import ebbpool
from ebbpool._native_build import build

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
