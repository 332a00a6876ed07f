"""Gets in front of the CUDA driver, so that the pools hear of every library's captures."""

import contextlib

from . import _native, _skip


def interpose() -> None:
    """Does nothing once the driver is loaded, as it is after `import torch`."""
    # `install` reports a bad EBBPOOL_SKIP. An import should not fail for it.
    with contextlib.suppress(ValueError):
        if "driver" in _skip.skipped():
            return
    _native.interpose()
