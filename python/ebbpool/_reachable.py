"""Finding the arrays that a value holds, by the references that the collector sees.

No property, iterator or other code of the value's runs.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType

from ._native import Array

# These lead to the whole program, and are not data that the value holds.
_OPAQUE = (type, ModuleType, FrameType, CodeType)
_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})


def arrays_in(value: object) -> Iterator[Array]:
    """Each once, and the nearest first, so a caller that has found its own can stop early."""
    level, seen = [value], {}
    while level:
        deeper: list[object] = []
        for item in level:
            if type(item) not in _ATOMS and id(item) not in seen:
                # Held, so that no other object gets its id.
                seen[id(item)] = item
                if type(item) is Array:
                    yield item
                else:
                    deeper += _parts(item)
        level = deeper


def _parts(item: object) -> Iterable[object]:
    kind = type(item)
    if issubclass(kind, _OPAQUE):
        return ()
    if type(item) is FunctionType:
        return item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__
    parts = gc.get_referents(item)
    # NumPy hides the objects in its arrays from the collector.
    if (ndarray := getattr(sys.modules.get("numpy"), "ndarray", None)) and issubclass(
        kind, ndarray
    ):
        plain = ndarray.view(item, ndarray)
        if plain.dtype.hasobject:
            parts.append(plain.tolist())
    return parts
