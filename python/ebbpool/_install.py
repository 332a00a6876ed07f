"""`install`: which libraries have a hook, and when each gets it."""

import importlib
import sys
import warnings
from types import ModuleType

from ._errors import Error
from ._import_hook import Finder

# The module to wait for, and ours in `_libraries` whose `install` takes it.
_LIBRARIES = {"torch": "torch", "cupy": "cupy", "numba.cuda": "numba", "rmm": "rmm"}

_hooked: dict[str, object] = {}


def install() -> None:
    """Puts PyTorch, CuPy, Numba and RMM on the default pool of each device.

    Call it before they use the GPU. It hooks those that are imported already, and the others when
    they are. It imports none of them and does not start CUDA, and calling it again is harmless.

    A library that cannot be hooked keeps its own allocator. If it is imported already, that raises
    `Error` once the others are hooked. Otherwise its import gives a `RuntimeWarning`.
    """
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    problems = [_hook(name, module) for name in _LIBRARIES if (module := sys.modules.get(name))]
    if any(problems):
        raise Error("\n".join(filter(None, problems)))


def _after_import(name: str, module: ModuleType) -> None:
    # An exception would undo an import that these libraries cannot repeat.
    if problem := _hook(name, module):
        warnings.warn(problem, RuntimeWarning, stacklevel=1)


def _hook(name: str, module: ModuleType) -> str | None:
    """Says what went wrong, if anything did."""
    # A claim and not a lock, as the hook imports modules, and imports have locks of their own.
    claim = object()
    if not hasattr(module, "__file__") or module.__file__ is None:
        return None
    if _hooked.setdefault(name, claim) is not claim:
        return None
    try:
        importlib.import_module(f"._libraries.{_LIBRARIES[name]}", __package__).install(module)
    except BaseException as error:
        del _hooked[name]
        if not isinstance(error, Exception):
            raise
        cause = str(error) if isinstance(error, Error) else repr(error)
        return f"{name} is not on ebbpool, and keeps its own allocator: {cause}"
    return None


_finder = Finder(_LIBRARIES, _after_import)
