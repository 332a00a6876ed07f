"""Sends PyTorch's tensors to other processes. The pool counts their users, in place of PyTorch.

PyTorch's own count is in a file that each receiver lowers as it lets go, so one that is killed
keeps the tensor for good. The receiving side needs no Python: see pytorch/ipc.hpp.
"""

import ctypes
import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import _native

# PyTorch's receiver passes over a file of counters that is not there, as its sender may have ended.
_NO_COUNTERS = b"/ebbpool-counts-no-references-here"
_NO_EVENT = bytes(64)
# Room for a handle, or for why there is none.
_ANSWER_BYTES = 1024

# Unpickling quotes a name that it cannot find. There is no other way to tell a process that does
# not have ebbpool what to do. A dot would split the name.
_ADVICE = (
    "_this CUDA tensor is in memory of ebbpool: start this process with `ebbpool run` too, "
    "or set EBBPOOL_LEGACY_IPC=1 in the process that sends it"
)


class _Handle(bytes):
    __module__, __qualname__ = "torch.storage", _ADVICE

    def __reduce__(self) -> tuple[object, ...]:
        return _Handle, (bytes(self),)


def install(torch: ModuleType, hook: Path) -> None:
    # The GIL stays held, as it is when PyTorch itself replaces a storage's pointer.
    library = ctypes.PyDLL(str(hook))
    share, collect = torch.UntypedStorage._share_cuda_, torch.cuda.ipc_collect

    def _share_cuda_(storage: Any) -> Any:
        answer = ctypes.create_string_buffer(_ANSWER_BYTES)
        arguments = ctypes.c_void_p(storage._cdata), answer, ctypes.c_size_t(_ANSWER_BYTES)
        size = library.ebbpool_torch_export(*arguments)
        if size < 0:
            raise RuntimeError(answer.value.decode(errors="replace"))
        if size == 0:
            return share(storage)
        handle = _Handle(answer.raw[:size])
        return storage.device.index, handle, storage.nbytes(), 0, _NO_COUNTERS, 0, _NO_EVENT, False

    @functools.wraps(collect)
    def ipc_collect() -> None:
        collect()
        _native.ipc_collect()

    setattr(torch.storage, _ADVICE, _Handle)
    torch.UntypedStorage._share_cuda_, torch.cuda.ipc_collect = _share_cuda_, ipc_collect
