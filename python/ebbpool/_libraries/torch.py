"""Makes the default pools PyTorch's CUDA allocator. The allocator itself is in pytorch/."""

import ctypes
from pathlib import Path
from types import ModuleType

from .._errors import Error
from .._native_build import build, cuda_includes

# The allocator implements a C++ interface that changes with each release.
_RELEASE = "2.11"
_SOURCE = Path(__file__).parent / "pytorch" / "install.cpp"


def install(module: ModuleType) -> None:
    """Starts no CUDA and makes no pool, so the program may still fork or choose its devices."""
    if module.version.cuda is None:
        return
    version = str(module.__version__)
    if not version.startswith(f"{_RELEASE}."):
        raise Error(
            f"ebbpool supports PyTorch {_RELEASE}, and this is {version}: "
            f"pip install 'torch=={_RELEASE}.*', or run without ebbpool"
        )
    backend = module.cuda.get_allocator_backend()
    if backend == "ebbpool":
        return
    if backend == "pluggable":
        raise Error("the program has chosen one with change_current_allocator: remove that call")
    if module.cuda.is_initialized():
        raise Error(
            "PyTorch has already started CUDA with its own allocator: call ebbpool.install() at "
            "the top of the program, or start it with `ebbpool run`"
        )
    flags = _flags(Path(module.__path__[0]), module.compiled_with_cxx11_abi())
    piece = build("torch", [_SOURCE], flags, f"{version} {module.version.git_version}")
    try:
        entry = ctypes.CDLL(str(piece)).ebbpool_torch_install
    except OSError as error:
        raise Error(
            f"cannot load ebbpool's piece for PyTorch: {error}. Set CXX to a compiler that matches "
            "the C++ library which this Python loads"
        ) from error
    entry.restype = ctypes.c_char_p
    if problem := entry():
        raise Error(problem.decode())


def _flags(root: Path, cxx11_abi: bool) -> list[str]:
    """The CUDA runtime is not named: it is the one that libc10_cuda loads."""
    return [
        *(f"-isystem{path}" for path in (root / "include", *cuda_includes())),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(cxx11_abi)}",
        "-DNDEBUG",
        "-fvisibility=hidden",
        f"-L{root / 'lib'}",
        f"-Wl,-rpath,{root / 'lib'}",
        "-lc10_cuda",
        "-lc10",
        "-ldl",
        "-pthread",
    ]
