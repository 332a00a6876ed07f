"""Compiles the C++ pieces, which must match an installed library, on first use."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import _native_cache
from ._errors import Error
from ._paths import include_dir, library_path

_COMPILERS = ("g++", "c++", "clang++")
_DEFAULT_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC")
_MOST_OUTPUT = 6000

# Under a directory of packages. Triton comes with PyTorch, and has what NVIDIA's runtime lacks.
_WHEEL_INCLUDES = (
    "nvidia/cu[0-9]*/include",
    "nvidia/cuda_runtime/include",
    "nvidia/cuda_nvcc/include",
    "triton/backends/nvidia/include",
)
_NEEDED_HEADERS = {
    "cuda_runtime_api.h": "nvidia-cuda-runtime",
    "crt/host_defines.h": "nvidia-cuda-crt",
}


def build(name: str, sources: Sequence[Path], flags: Sequence[str], key: str) -> Path:
    """A shared object of `sources`, linked to the package's library, for this process to load.

    `flags` follow the sources, so they may name libraries. `key` stands for whatever else the
    result depends on, such as a library's version. Headers beside the sources count by themselves.
    """
    arguments = [
        *_DEFAULT_FLAGS,
        f"-I{include_dir()}",
        *map(str, sources),
        *flags,
        str(library_path()),
    ]
    digest = _digest(sources, [key, os.environ.get("CXX", ""), *arguments])
    try:
        return _native_cache.get(f"{name}-{digest}", lambda: _compile(name, arguments))
    except OSError as error:
        raise Error(f"cannot build ebbpool's piece for {name}: {error}") from error


def cuda_includes(major: int | None = None) -> list[Path]:
    """The directories of the CUDA runtime's headers, from NVIDIA's wheels or else a toolkit.

    Those of another `major` version come last, as one environment may hold CUDA 12 and 13.
    """
    wheels = [
        found
        for pattern in _WHEEL_INCLUDES
        for entry in sys.path
        for found in sorted(Path(entry).absolute().glob(pattern), reverse=True)
    ]
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    if nvcc := shutil.which("nvcc"):
        roots.append(str(Path(nvcc).resolve().parent.parent))
    toolkits = [
        found
        for root in (*roots, "/usr/local/cuda")
        if root
        for found in (Path(root, "include"), *sorted(Path(root).glob("targets/*/include")))
    ]
    places = wheels + toolkits
    if major is not None:
        places.sort(key=lambda path: _cuda_major(path) not in (major, None))
    chosen = []
    for header, wheel in _NEEDED_HEADERS.items():
        holder = next((path for path in places if (path / header).is_file()), None)
        if holder is None:
            raise Error(
                f"cannot find CUDA's header {header}: pip install {wheel}, "
                "or set CUDA_HOME to a CUDA toolkit"
            )
        chosen.append(holder)
    return list(dict.fromkeys(chosen))


def _cuda_major(include: Path) -> int | None:
    header = include / "cuda_runtime_api.h"
    found = header.is_file() and re.search(rb"#define CUDART_VERSION +(\d+)", header.read_bytes())
    return int(found[1]) // 1000 if found else None


def _digest(sources: Sequence[Path], words: Sequence[str]) -> str:
    directories = {include_dir(), *(source.parent for source in sources)}
    headers = [
        header
        for directory in directories
        for pattern in ("*.h", "*.hpp")
        for header in directory.glob(pattern)
    ]
    digest = hashlib.sha256(ascii(list(words)).encode())
    for file in (*sources, *sorted(headers)):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:20]


def _compiler(name: str) -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]):
            return chosen
        problem = f"CXX names {chosen[0]!r}, which is not a program"
    elif found := next(filter(None, map(shutil.which, _COMPILERS)), None):
        return [found]
    else:
        problem = f"none of {', '.join(_COMPILERS)} is on the PATH"
    raise Error(
        f"ebbpool needs a C++ compiler once, to build its piece for {name}, but {problem}. "
        "Install g++, or set CXX"
    )


def _compile(name: str, arguments: list[str]) -> bytes:
    command = [*_compiler(name), *arguments]
    # Not in the cache, where others may be able to replace the file.
    with tempfile.TemporaryDirectory(prefix="ebbpool-") as folder:
        output = Path(folder, "piece.so")
        done = subprocess.run(
            [*command, "-o", str(output)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode != 0:
            raise Error(
                f"ebbpool's piece for {name} did not compile:\n"
                f"{shlex.join(command)}\n{done.stdout[:_MOST_OUTPUT]}"
            )
        return output.read_bytes()
