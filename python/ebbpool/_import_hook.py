"""Calls a function on some modules as soon as each has been imported."""

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_After = Callable[[str, ModuleType], None]


class Finder:
    """For the front of `sys.meta_path`. It leaves the finding to the others there."""

    def __init__(self, names: Collection[str], after: _After) -> None:
        self._names, self._after = names, after
        # Another finder may go through the list too, as Numba's does, and so come back here.
        self._asking: set[tuple[str, int]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names or (key := (name, threading.get_ident())) in self._asking:
            return None
        self._asking.add(key)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._asking.discard(key)
        # A directory that merely has the name is a namespace package, with no loader.
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec.loader, self._after)
        return spec if isinstance(spec, ModuleSpec) else None


class _Loader:
    """Stands in for a loader until the module runs, so that the module never sees it."""

    def __init__(self, name: str, loader: Any, after: _After) -> None:
        self._name, self._loader, self._after = name, loader, after

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._after(self._name, sys.modules.get(self._name, module))
