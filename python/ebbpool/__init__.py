"""A stream-ordered GPU memory pool that frees early and gives memory back.

The functions here act on the default pool of the current device.
"""

from . import _bridge, _driver, _native
from ._default import (
    compact,
    default_pool,
    empty,
    from_dlpack,
    from_numpy,
    prepare_suspend,
    report,
    resume,
    scope,
    set_default_pool,
    stats,
    suspend,
    tag,
    trim,
    workspace,
    zeros,
)
from ._errors import Error, OutOfMemoryError, UseAfterFreeError
from ._hooks import Hook
from ._install import install
from ._ipc import cancel_pickle
from ._native import Array, Stream
from ._page import Report
from ._paths import include_dir, library_path
from ._pool import Pool
from ._reports import Compacted, Resumed, Stats, Suspended, Trimmed
from ._scopes import Scope

__all__ = [
    "Array",
    "Compacted",
    "Error",
    "Hook",
    "OutOfMemoryError",
    "Pool",
    "Report",
    "Resumed",
    "Scope",
    "Stats",
    "Stream",
    "Suspended",
    "Trimmed",
    "UseAfterFreeError",
    "cancel_pickle",
    "compact",
    "default_pool",
    "empty",
    "from_dlpack",
    "from_numpy",
    "include_dir",
    "install",
    "library_path",
    "prepare_suspend",
    "report",
    "resume",
    "scope",
    "set_default_pool",
    "stats",
    "suspend",
    "tag",
    "trim",
    "workspace",
    "zeros",
]
__version__: str = _native.version()

_bridge.connect()
_driver.interpose()
