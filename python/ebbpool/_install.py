"""`install`: which libraries have a hook, and when each gets it."""

import importlib
import sys
from types import ModuleType

from . import _nccl, _skip, _unhooked
from ._errors import Error
from ._import_hook import Finder
from ._libraries import LIBRARIES

_LIBRARIES = {library.module: library.name for library in LIBRARIES}

_hooked: dict[str, object] = {}
_skipped: frozenset[str] = frozenset()


def install() -> None:
    """Puts PyTorch, CuPy, Numba, RMM and cuda.core on the default pool of each device.

    Call it before they use the GPU. It hooks those that are imported already, and the others when
    they are, except any that `EBBPOOL_SKIP` names. It imports none of them and does not start CUDA,
    and calling it again is harmless. It sets `NCCL_GRAPH_REGISTER` to 0 if that has no value.

    A library that cannot be hooked keeps its own allocator. If it is imported already, that raises
    `Error` once the others are hooked. Otherwise its import says so on standard error, and gives a
    `RuntimeWarning`.
    """
    if problems := try_install():
        raise Error("\n".join(problems.values()))


def try_install() -> dict[str, str]:
    """Says what went wrong with each imported library that could not be hooked."""
    global _skipped
    _skipped = _skip.skipped()
    _nccl.turn_off_graph_registration()
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return {
        library: problem
        for name, library in _LIBRARIES.items()
        if (module := sys.modules.get(name)) and (problem := _hook(name, module))
    }


def _after_import(name: str, module: ModuleType) -> None:
    # An exception would undo an import that these libraries cannot repeat.
    if problem := _hook(name, module):
        _unhooked.tell(_LIBRARIES[name], problem)


def _hook(name: str, module: ModuleType) -> str | None:
    """Says what went wrong, if anything did."""
    if _LIBRARIES[name] in _skipped or getattr(module, "__file__", None) is None:
        return None
    # A claim and not a lock, as the hook imports modules, and imports have locks of their own.
    claim = object()
    if _hooked.setdefault(name, claim) is not claim:
        return None
    try:
        hook(_LIBRARIES[name], module)
    except BaseException as error:
        del _hooked[name]
        if not isinstance(error, Exception):
            raise
        return f"{name} is not on ebbpool, and keeps its own allocator: {cause_of(error)}"
    return None


def hook(library: str, module: ModuleType) -> None:
    importlib.import_module(f"._libraries.{library.replace('.', '_')}", __package__).install(module)


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else repr(error)


_finder = Finder(_LIBRARIES, _after_import)
