"""Makes the default pools PyTorch's CUDA allocator. The allocator itself is in pytorch/."""

import ctypes
from pathlib import Path
from types import ModuleType

from .. import _unhooked
from .._errors import Error
from .._native_build import build, cuda_includes
from .._stderr import say
from . import release, require_version, torch_sharing

_OLDEST = (2, 9)
# The allocator implements a C++ interface that changes with most releases.
_NEWEST_TESTED = "2.16"
_SOURCE = Path(__file__).parent / "pytorch" / "install.cpp"


def install(module: ModuleType) -> None:
    """Starts no CUDA and makes no pool, so the program may still fork or choose its devices."""
    if module.version.cuda is None:
        return
    version = str(module.__version__)
    require_version("PyTorch", version, _OLDEST)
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
    if release(version) <= release(_NEWEST_TESTED):
        _replace_allocator(module)
        return
    untested = f"PyTorch {version} is untested, as this ebbpool knows it up to {_NEWEST_TESTED}"
    try:
        _replace_allocator(module)
    except Error as error:
        raise Error(
            f"{untested}: upgrade ebbpool, or pip install 'torch=={_NEWEST_TESTED}.*'. {error}"
        ) from error
    say(f"{untested}. It is on the pool all the same")


def _replace_allocator(module: ModuleType) -> None:
    key = f"{module.__version__} {module.version.git_version}"
    hook = build("torch", [_SOURCE], _flags(module), key)
    try:
        entry = ctypes.CDLL(str(hook)).ebbpool_torch_install
    except OSError as error:
        raise Error(
            f"cannot load ebbpool's hook for PyTorch: {error}. Set CXX to a compiler that matches "
            "the C++ library which this Python loads, and delete the directory ebbpool.hooks if "
            "`ebbpool check` has made one"
        ) from error
    entry.restype = ctypes.c_char_p
    if problem := entry():
        raise Error(problem.decode())
    if (backend := module.cuda.get_allocator_backend()) != "ebbpool":
        raise Error(f"PyTorch took ebbpool's allocator, but still says that it uses {backend!r}")
    torch_sharing.install(module, hook)
    for owner in (module.cuda, module.cuda.memory):
        _unhooked.watch_replacement(owner, "change_current_allocator", "PyTorch", lambda _: False)


def _flags(module: ModuleType) -> list[str]:
    """The CUDA runtime is not named: it is the one that libc10_cuda loads."""
    root = Path(module.__path__[0])
    includes = [root / "include", *cuda_includes(major=release(module.version.cuda)[0])]
    return [
        "-std=c++20",
        *(f"-isystem{path}" for path in includes),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(module.compiled_with_cxx11_abi())}",
        "-DNDEBUG",
        "-fvisibility=hidden",
        "-fno-plt",
        f"-L{root / 'lib'}",
        f"-Wl,-rpath,{root / 'lib'}",
        "-lc10_cuda",
        "-lc10",
        "-ldl",
        "-pthread",
    ]
