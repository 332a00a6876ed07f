"""Finds the headers and shared libraries of CUDA, PyTorch and RMM, without loading any of them."""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from .commands import SetupError, output_of

CUDA_MAJOR = 13
CUDART = f"libcudart.so.{CUDA_MAJOR}"
RMM_WHEELS = {f"librmm_cu{CUDA_MAJOR}": "26.10.0", "rapids_logger": "0.3.0"}


@dataclass(frozen=True)
class Library:
    """What a program needs in order to compile and link against one library."""

    version: str
    includes: tuple[Path, ...]
    shared_objects: tuple[Path, ...]


def find_libraries(
    programs: Collection[str], wheels: Path | None, work: Path
) -> dict[str, list[Library]]:
    """Return the libraries of each program, in the order in which to search their headers."""
    if not programs:
        return {}
    cuda = find_cuda()
    found = {program: [cuda] for program in programs}
    if "torch" in found:
        found["torch"].insert(0, find_torch())
    if "rmm" in found:
        found["rmm"].insert(0, unpack_rmm(wheels or download_rmm(work / "wheels"), work))
    return found


def find_cuda() -> Library:
    """Find the CUDA runtime in a toolkit, or else in NVIDIA's wheels."""
    for root in _cuda_roots():
        header = root / "include" / "cuda_runtime_api.h"
        runtimes = [path for lib in ("lib64", "lib") if (path := root / lib / CUDART).exists()]
        if runtimes and header.exists() and (root / "include" / "crt").is_dir():
            number = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", header.read_text("latin-1"))
            minor = f".{int(number[1]) % 1000 // 10}" if number else ""
            return Library(f"CUDA {CUDA_MAJOR}{minor}", (header.parent,), (runtimes[0],))
    raise SetupError(
        f"found no CUDA {CUDA_MAJOR} runtime with headers. Set CUDA_HOME to a toolkit, or run: "
        f"pip install 'nvidia-cuda-runtime=={CUDA_MAJOR}.0.*' 'nvidia-cuda-crt=={CUDA_MAJOR}.0.*'"
    )


def find_torch() -> Library:
    """Find the allocator of the PyTorch that this Python has installed."""
    advice = (
        f"Install a PyTorch 2.11 built for CUDA {CUDA_MAJOR}, "
        "or leave torch and torch-expandable out of --peers."
    )
    root = next(_package_folders("torch"), None)
    if root is None or not (root / "version.py").exists():
        raise SetupError(f"{sys.executable} has no PyTorch. {advice}")
    fields = dict(re.findall(r"^(\w+).*= '(.*)'$", (root / "version.py").read_text(), re.MULTILINE))
    version = f"PyTorch {fields.get('__version__')}"
    if not fields.get("cuda", "").startswith(f"{CUDA_MAJOR}."):
        raise SetupError(f"{version} is not built for CUDA {CUDA_MAJOR}. {advice}")
    lib = root / "lib"
    return Library(version, (root / "include",), (lib / "libc10_cuda.so", lib / "libc10.so"))


def download_rmm(folder: Path) -> Path:
    """Fetch RMM's wheels into `folder`, unless they are there already."""
    if not all(any(folder.glob(f"{name}-{version}-*.whl")) for name, version in RMM_WHEELS.items()):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        try:
            output_of([*pip, "-d", folder, *_rmm_requirements()])
        except SetupError as error:
            raise SetupError(f"{error}\nWith no network, pass --wheels DIR.") from error
    return folder


def unpack_rmm(wheels: Path, work: Path) -> Library:
    """Unpack RMM's wheels into a folder that is named after their contents."""
    files = [_rmm_wheel(wheels, name) for name in RMM_WHEELS]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    site = work / f"librmm-{digest[:16]}"
    if not site.exists():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            unpacked = Path(scratch) / "site"
            for file in files:
                try:
                    with zipfile.ZipFile(file) as wheel:
                        wheel.extractall(unpacked)
                except zipfile.BadZipFile as error:
                    raise SetupError(f"{file} is damaged: download it again") from error
            unpacked.rename(site)
    rmm, logger = site / "librmm", site / "rapids_logger"
    return Library(
        f"RMM {files[0].name.split('-')[1]}",
        (rmm / "include", rmm / "include" / "rapids", logger / "include"),
        (rmm / "lib64" / "librmm.so", logger / "lib64" / "librapids_logger.so"),
    )


def _rmm_wheel(folder: Path, name: str) -> Path:
    wheel = min(folder.glob(f"{name}-{RMM_WHEELS[name]}-*.whl"), default=None)
    if wheel is None:
        raise SetupError(
            f"{folder} has no wheel of {name} {RMM_WHEELS[name]}. Fill it with: "
            f"pip download --no-deps -d {folder} {' '.join(_rmm_requirements())}"
        )
    return wheel


def _rmm_requirements() -> list[str]:
    return [f"{name}=={version}" for name, version in RMM_WHEELS.items()]


def _cuda_roots() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if value := os.environ.get(variable):
            yield Path(value).resolve()
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path("/usr/local/cuda")
    for folder in _package_folders("nvidia"):
        yield folder / f"cu{CUDA_MAJOR}"


def _package_folders(name: str) -> Iterator[Path]:
    spec = importlib.util.find_spec(name)
    if spec is not None:
        yield from map(Path, spec.submodule_search_locations or ())
