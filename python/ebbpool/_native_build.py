"""Compiles the hooks in C++, which must match an installed library, on first use."""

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
    The directories of `-isystem` do not count, as the machine that loads the result may lack them.
    """
    arguments = [
        *_DEFAULT_FLAGS,
        f"-I{include_dir()}",
        *map(str, sources),
        *flags,
        str(library_path()),
    ]
    digest = _digest(sources, [key, *(word for word in arguments if word[:8] != "-isystem")])
    try:
        return _native_cache.get(
            f"{name}-{digest}", lambda: _compile(name, arguments), os.environ.get("CXX", "")
        )
    except OSError as error:
        raise Error(f"cannot build ebbpool's hook for {name}: {error}") from error


def cuda_includes(major: int | None = None) -> list[Path]:
    """The directories of the CUDA runtime's headers, from NVIDIA's wheels or else a toolkit.

    Those of another `major` version come last, as one environment may hold CUDA 12 and 13.
    A missing header is an error only when something has to be compiled.
    """
    return list(dict.fromkeys(filter(None, _header_directories(major).values())))


def _header_directories(major: int | None = None) -> dict[str, Path | None]:
    wheels = [
        found
        for pattern in _WHEEL_INCLUDES
        for entry in sys.path
        for found in reversed(_matches(entry, pattern))
    ]
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    if nvcc := shutil.which("nvcc"):
        roots.append(str(Path(nvcc).resolve().parent.parent))
    toolkits = [
        found
        for root in (*roots, "/usr/local/cuda")
        if root
        for found in (Path(root, "include"), *_matches(root, "targets/*/include"))
    ]
    places = wheels + toolkits
    if major is not None:
        places.sort(key=lambda path: _cuda_major(path) not in (major, None))
    return {
        header: next((path for path in places if os.access(path / header, os.R_OK)), None)
        for header in _NEEDED_HEADERS
    }


def _matches(directory: str, pattern: str) -> list[Path]:
    """None if this user cannot enter the directory, which may be the home of an image's builder."""
    try:
        return sorted(Path(directory).absolute().glob(pattern))
    except OSError:
        return []


def _cuda_major(include: Path) -> int | None:
    header = include / "cuda_runtime_api.h"
    text = header.read_bytes() if os.access(header, os.R_OK) else b""
    found = re.search(rb"#define CUDART_VERSION +(\d+)", text)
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
        f"ebbpool needs a C++ compiler once, to build its hook for {name}, but {problem}. "
        "Install g++, set CXX, or build the hook ahead of time with `ebbpool check`"
    )


def _compile(name: str, arguments: list[str]) -> bytes:
    command = [*_compiler(name), *arguments]
    # Not in the cache, where others may be able to replace the file.
    with tempfile.TemporaryDirectory(prefix="ebbpool-") as folder:
        output = Path(folder, "hook.so")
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
                _missing_header(done.stdout)
                or f"ebbpool's hook for {name} did not compile:\n"
                f"{shlex.join(command)}\n{done.stdout[:_MOST_OUTPUT]}"
            )
        return output.read_bytes()


def _missing_header(complaint: str) -> str | None:
    for header, directory in _header_directories().items():
        # A complaint about what is in a header has its whole path.
        if directory is None and re.search(rf"[ ']{re.escape(header)}[:']", complaint):
            return (
                f"cannot find CUDA's header {header}: pip install {_NEEDED_HEADERS[header]}, "
                "or set CUDA_HOME to a CUDA toolkit"
            )
    return None
