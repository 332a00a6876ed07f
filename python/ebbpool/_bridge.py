"""The Python functions that the extension calls."""

from __future__ import annotations

import atexit
import sys
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import _contents, _default, _errors, _hooks, _ipc, _native, _scopes, _streams

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike

_PACKAGE = Path(__file__).parent


def connect() -> None:
    functions = {
        "add_to_scope": _scopes.add_to_scope,
        "collect": _hooks.collect,
        "copy_from": _contents.copy_from,
        "default_pool": _default.default_pool,
        "dtype_name": _dtype_name,
        "exception": _errors.exception,
        "export_copy": _export_copy,
        "fill": _contents.fill,
        "numpy_dtype": _numpy_dtype,
        "reduce": _ipc.reduce,
        "run_signal_handlers": _hooks.run_signal_handlers,
        "site": _site,
        "stream_value": _streams.value_of,
        "to_numpy": _contents.to_numpy,
    }
    _native.connect(functions, _scopes.open_scopes.get, _default._pools)
    atexit.register(_native.close_helpers)


def _numpy_dtype(spelling: DTypeLike) -> np.dtype[Any]:
    import numpy as np

    return np.dtype(spelling)


def _dtype_name(spelling: DTypeLike) -> str:
    try:
        return str(_numpy_dtype(spelling))
    except TypeError:
        return repr(spelling)


def _export_copy(array: _native.Array, max_version: tuple[int, int] | None) -> object:
    copy = array.to_numpy()
    return copy.__dlpack__(max_version=max_version) if max_version else copy.__dlpack__()


def _site() -> str:
    """The innermost line that is running outside this package."""
    frame: FrameType | None = sys._getframe()
    while frame and Path(frame.f_code.co_filename).parent == _PACKAGE:
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"
