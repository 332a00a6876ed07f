"""RMM, and so cuDF: the resource of rmm.cpp, as the current one of every device."""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import _native, _native_build, _unhooked
from .._errors import Error
from . import require_version

# Where the system does not list its GPUs.
_DEVICES = 16


def install(module: ModuleType) -> None:
    require_version("RMM", module.__version__, (26, 6))
    mr, devices = module.mr, range(_most_devices())
    for device in devices:
        if type(found := mr.get_per_device_resource(device)) is not mr.CudaMemoryResource:
            raise Error(
                f"it is too late, as the program has chosen a {type(found).__name__}: remove that, "
                "or call ebbpool.install() first"
            )
    source = Path(__file__).with_suffix(".cpp")
    hook = _native_build.build("rmm", [source], compile_flags(), module.__version__)
    bind = ctypes.PyDLL(str(hook)).ebbpool_rmm_bind
    bind.argtypes = [ctypes.py_object, ctypes.c_size_t, ctypes.c_int]
    bind.restype = ctypes.c_bool
    _native.expect_peer_copies()
    kind = type("EbbpoolMemoryResource", (mr.DeviceMemoryResource,), {})
    for device in devices:
        resource = kind()
        if not bind(resource, mr.DeviceMemoryResource.__basicsize__, device):
            raise Error(
                f"RMM {module.__version__} lays out its resources in a way that this ebbpool does "
                "not know: upgrade ebbpool, or use RMM 26.6 to 26.10"
            )
        mr.set_per_device_resource(device, resource)
    module.register_reinitialize_hook(_warn, "rmm.reinitialize")
    for name in ("set_current_device_resource", "set_per_device_resource"):
        setattr(mr, name, _watched(getattr(mr, name), kind))


def _most_devices() -> int:
    """Asking CUDA would start it."""
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) or _DEVICES


def compile_flags() -> list[str]:
    root = _root("librmm", "include/rmm/error.hpp")
    logger = _root("rapids_logger", "include/rapids_logger")
    libraries = next(root.glob("lib*/librmm.so"), None)
    if libraries is None:
        raise Error(f"cannot find librmm.so under {root}: reinstall RMM")
    # RMM's own copy of CCCL must come before any other.
    includes = [root / "include/rapids", root / "include", logger / "include"]
    return [
        "-std=c++20",
        *(f"-isystem{path}" for path in (*includes, *_native_build.cuda_includes())),
        str(libraries),
    ]


def _root(package: str, part: str) -> Path:
    """A wheel has its headers in its package, and conda in the environment."""
    spec = importlib.util.find_spec(package)
    places = [*((spec and spec.submodule_search_locations) or ()), sys.prefix]
    for root in map(Path, places):
        if (root / part).exists():
            return root
    raise Error(f"cannot find the headers of {package} in {' or '.join(places)}: install it")


def _watched(setter: Callable[..., None], ours: type) -> Callable[..., None]:
    @functools.wraps(setter)
    def set_resource(*arguments: Any, **options: Any) -> None:
        setter(*arguments, **options)
        resource = options["mr"] if "mr" in options else arguments[-1]
        while hasattr(resource, "upstream_mr"):
            resource = resource.upstream_mr
        if not isinstance(resource, ours):
            _warn(f"rmm.mr.{setter.__name__}")

    return set_resource


def _warn(culprit: str) -> None:
    _unhooked.tell(
        "rmm",
        f"{culprit} takes RMM off ebbpool, so it no longer shares memory with other libraries. "
        "Remove the call, or build on rmm.mr.get_current_device_resource()",
        stacklevel=3,
    )
