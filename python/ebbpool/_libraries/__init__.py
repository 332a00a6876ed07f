"""One module a library. Its `install` takes the imported library, and must not start CUDA."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from .._errors import Error


class Library(NamedTuple):
    # What `--skip` takes. With `_` for a dot, it names our module here.
    name: str
    # The module to wait for.
    module: str
    # Whether this build or configuration of it uses CUDA. If not, its `install` does nothing.
    uses_cuda: Callable[[ModuleType], bool] = lambda _: True


LIBRARIES = (
    Library("torch", "torch", lambda torch: torch.version.cuda is not None),
    Library("cupy", "cupy", lambda cupy: not cupy.cuda.runtime.is_hip),
    Library("numba", "numba.cuda", lambda cuda: not cuda.config.ENABLE_CUDASIM),
    Library("rmm", "rmm"),
    Library("cuda.core", "cuda.core"),
)


def release(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_version(name: str, version: str, oldest: tuple[int, int]) -> None:
    if release(version) < oldest:
        raise Error(f"{name} {version} is too old: upgrade it to {oldest[0]}.{oldest[1]} or later")


def no_ipc_handle(cause: Exception) -> Error:
    return Error(
        f"cannot make an IPC handle ({cause}). ebbpool's memory has one only with the setting "
        "legacy_ipc: set EBBPOOL_LEGACY_IPC=1 before the first allocation"
    )
