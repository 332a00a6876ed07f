"""`Pool`. Its allocation path, `empty`, is in its native base."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from . import _native
from ._errors import OutOfMemoryError
from ._frames import block_can_yield
from ._hooks import Hook
from ._native import Array
from ._page import Report
from ._reports import Compacted, Resumed, Stats, Suspended, Trimmed
from ._scopes import Scope
from ._streams import StreamLike, value_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

Tags = str | Iterable[str]

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_MANAGED = 1, 2, 13


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


def _names(tags: Tags | None) -> list[str] | None:
    return None if tags is None else [tags] if isinstance(tags, str) else list(tags)


class Pool(_native.Pool):
    """A memory pool on one device. Any thread may use it, and its arrays keep it alive.

    A size is bytes, or text such as "4GiB" or "80%" of the device. A setting that is not given is
    read from its variable, such as `EBBPOOL_LIMIT`.

    Args:
        limit: The most that it may hold.
        backend: "auto" is a GPU if there is one, and else the host.
        device: The number of the GPU. The default is the current one.
        soft_limit: While it holds more than this, it gives memory back as soon as that is free.
        slack: It moves pages rather than hold more than this, such as "3%", above peak live.
        initial_size: What it takes at once.
        headroom: What it leaves free on the device if it can.
        release: When it gives memory back unasked.
        pressure: The share of its capacity, "75%" unless given, from which it collects garbage
            early. With "100%" it collects only when a request is about to fail.
        upstream: Where its memory comes from.
        legacy_ipc: Whether its memory must work with `cudaIpcGetMemHandle`.
        shareable: Whether its pages get the flags that pickling, NCCL and GPUDirect RDMA need.
        control: Whether `ebbpool top`, `trim` and `limit` reach it, and whether it trades free
            memory with your other pools on its GPU before a request fails.
        spill: How much host memory requests may have, rather than fail. Kernels are slow on it.
        keep_host_memory: Whether `resume` keeps the host memory, for a faster next `suspend`.
        track: Whether a dead array says where it was freed. That slows each free.
        log: A file for each allocation and free, which `ebbpool replay` reads. "{pid}" and
            "{device}" in its name are replaced.
        history: Whether to keep such a log in a temporary file, for `report`.

    >>> pool = ebbpool.Pool("64MiB")
    >>> with pool.zeros((256, 256), "float32"):
    ...     pool.stats().live_bytes
    262144
    """

    __module__ = "ebbpool"

    _hooks: dict[int, Hook]

    def __new__(
        cls,
        limit: int | str | None = None,
        *,
        backend: Literal["auto", "cuda", "host"] | None = None,
        device: int | None = None,
        soft_limit: int | str | None = None,
        slack: str | None = None,
        initial_size: int | str | None = None,
        headroom: int | str | None = None,
        release: Literal["auto", "never", "immediate"] | None = None,
        pressure: str | None = None,
        upstream: Literal["pages", "cuda", "async", "managed", "pinned", "system"] | None = None,
        legacy_ipc: bool | None = None,
        shareable: bool | None = None,
        control: bool | None = None,
        spill: int | str | None = None,
        keep_host_memory: bool | None = None,
        track: bool | None = None,
        log: AnyPath | None = None,
        history: bool | None = None,
    ) -> Self:
        settings = {
            "limit": limit,
            "backend": backend,
            "device": device,
            "soft_limit": soft_limit,
            "slack": slack,
            "initial_size": initial_size,
            "headroom": headroom,
            "release": release,
            "pressure": pressure,
            "upstream": upstream,
            "legacy_ipc": legacy_ipc,
            "shareable": shareable,
            "control": control,
            "spill": spill,
            "keep_host_memory": keep_host_memory,
            "track": track,
            "log": None if log is None else os.fsdecode(log),
            "history": history,
        }
        given = [f"{name}={value}" for name, value in settings.items() if value is not None]
        pool = cls._open(list(map(os.fsencode, given)))
        _native.register_gc(pool, is_default=False)
        return pool

    @classmethod
    def _open(cls, source: list[bytes] | int) -> Self:
        """A new pool with these settings, or the default one of this device."""
        pool = _native.Pool.__new__(cls, source)
        pool._hooks = {}
        return pool

    def zeros(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike | None = None,
        *,
        stream: StreamLike = None,
    ) -> Array:
        """As `empty`, with a fill of zeros queued on `stream`."""
        array = self.empty(shape, dtype, stream=stream)
        _native.fill(array, 0, array.nbytes, b"\0", value_of(stream))
        return array

    def from_numpy(self, source: ArrayLike, *, stream: StreamLike = None) -> Array:
        """A new array in C order, with a copy of `source`, which may change once this returns."""
        import numpy as np

        host = np.asarray(source)
        dtype = host.dtype if host.dtype.isnative else host.dtype.newbyteorder()
        array = self.empty(host.shape, dtype, stream=stream)
        array.copy_from(host, stream=stream)
        return array

    def from_dlpack(self, source: SupportsDLPack, *, stream: StreamLike = None) -> Array:
        """Wraps another library's array on this pool's device, ready for work on `stream`.

        Nothing is copied, and the memory stays its owner's, who is told when the last reference
        here has gone. Wait for any kernels of yours on it before that.
        """
        if not hasattr(source, "__dlpack_device__"):
            raise TypeError(f"a {type(source).__name__} does not support DLPack")
        kind, number = map(int, source.__dlpack_device__())
        on_gpu, value = self.backend == "cuda", value_of(stream)
        kinds = (_DLPACK_CUDA, _DLPACK_MANAGED) if on_gpu else (_DLPACK_CPU,)
        if kind not in kinds or number != self.device:
            raise ValueError(
                f"{self!r} cannot wrap memory of the DLPack device {(kind, number)}: "
                "use a pool on that device, or copy it with from_numpy"
            )
        # DLPack calls the legacy default stream 1, and has no streams on the host.
        ordering = {"stream": value or 1} if on_gpu else {}
        export: Callable[..., object] = source.__dlpack__
        try:
            capsule = export(max_version=(1, 0), **ordering)
        except TypeError:
            capsule = export(**ordering)
        return self._import(capsule, value)

    def workspace(self, size: int | str, *, stream: StreamLike = None) -> Array:
        """Scratch bytes for a `with` block, which frees them. Give kernels its `ptr_on(stream)`."""
        return self.empty(self._bytes(size), "uint8", stream=stream)

    def scope(self) -> Scope:
        """A context manager or decorator that frees this pool's arrays that are made inside it."""
        return Scope(lambda: self)

    def stats(self) -> Stats:
        """Its statistics now."""
        return Stats(**dict(self._stats()))

    def trim(self, keep: int | str = 0, *, wait: bool = True) -> Trimmed:
        """Gives wholly free memory back until at most `keep` is held.

        It waits for the streams that freed that memory. Without `wait`, it leaves what queued
        work may still use.

        >>> pool = ebbpool.Pool()
        >>> pool.empty(2**26, "uint8").free()
        True
        >>> pool.trim().held_bytes
        0
        """
        return Trimmed(**dict(self._trim(self._bytes(keep), wait)))

    def compact(self, *, force: bool = False) -> Compacted:
        """Waits for the device, trims, and splits partly used physical memory to give more back.

        No address changes, but live pages are copied and briefly unmapped, so work on a `ptr_on`
        must be queued before it begins. Memory that was exported, or allocated from C as a bare
        pointer, is skipped unless `force` is given. Then nothing may start to use the pool's
        memory until it returns, and none may be registered with NCCL or for RDMA.

        >>> pool = ebbpool.Pool(initial_size="64MiB")
        >>> small = pool.zeros(10)
        >>> pool.compact().held_bytes  # one page
        2097152
        """
        return Compacted(**dict(self._compact(force)))

    def suspend(self, tags: Tags | None = None, *, discard: Tags = ()) -> Suspended:
        """Waits for the device, moves live memory to the host, and gives the device's back.

        That is all memory, whichever library has it, or what has one of `tags`. No address changes,
        and the memory still works, only slower. What has a tag in `discard` is arbitrary until its
        `resume`, and zeros after it. With too little host memory it raises `OutOfMemoryError`, and
        nothing has moved.

        No other thread may queue work on the pool's memory until it returns. Give what NCCL has
        registered to `mark_registered` first.

        >>> pool = ebbpool.Pool()
        >>> a = pool.from_numpy([1, 2, 3])
        >>> pool.suspend().held_bytes, a.to_numpy().tolist(), pool.resume().held_bytes
        (0, [1, 2, 3], 2097152)
        """
        return Suspended(**dict(_native.suspend(self, _names(tags), _names(discard))))

    def resume(self, tags: Tags | None = None) -> Resumed:
        """Brings what is suspended back to the device, and as much spilled memory as fits.

        With no room it brings nothing, and raises `OutOfMemoryError`: call it again later. The rule
        for other threads is that of `suspend`.
        """
        return Resumed(**dict(_native.resume(self, _names(tags))))

    def prepare_suspend(self, tags: Tags | None = None, *, discard: Tags = ()) -> None:
        """Takes the host memory that `suspend` would need now. Other threads may go on working."""
        _native.prepare_suspend(self, _names(tags), _names(discard))

    @contextlib.contextmanager
    def tag(self, name: str) -> Iterator[None]:
        """Tags what this thread allocates inside the `with` block, through any library.

        The innermost tag counts. PyTorch's backward pass has its own threads, and so no tag. A
        block with an `await` or a `yield` is refused, as other code would get the tag meanwhile.
        """
        if block_can_yield(sys._getframe()):
            raise ValueError(
                f"the tag {name!r} would also cover what other code allocates while this block "
                "awaits or yields: put it around the allocations alone"
            )
        scope = _native.begin_tag(self, name)
        try:
            yield
        finally:
            _native.end_tag(self, scope)

    def mark_registered(self, address: int, size: int) -> None:
        """Says that NCCL or RDMA has registered this memory, so it is never suspended or copied."""
        _native.mark_registered(self, address, size)

    def unmark_registered(self, address: int) -> None:
        """Undoes one `mark_registered`."""
        _native.unmark_registered(self, address)

    def report(self, path: AnyPath | None = None) -> Report:
        """A page on where its memory went, which is written to `path` too if that is given.

        With `history` or a `log` it covers the pool's whole life, and otherwise the present moment.
        """
        if path is None:
            with tempfile.TemporaryDirectory() as folder:
                return Report(html=self.report(Path(folder, "report.html")).html, path=None)
        file = Path(os.fsdecode(path))
        self._write_report(os.fsencode(file))
        # A pipe or a terminal cannot be read back.
        return Report(html=file.read_text("utf-8") if file.is_file() else "", path=file)

    def on_out_of_memory(self, callback: Callable[[OutOfMemoryError], object]) -> Hook:
        """Adds a last resort, such as emptying a cache, for when a full collection is not enough.

        Callbacks run in order, and the request is tried again after each. They run on the
        allocating thread, or for another library's request on a thread of their own. One may free
        and allocate. What it raises goes to `sys.unraisablehook`.

        >>> pool = ebbpool.Pool("64MiB")
        >>> cache = [pool.empty(40 << 20, "uint8")]
        >>> hook = pool.on_out_of_memory(lambda error: cache.clear())
        >>> pool.empty(40 << 20, "uint8").alive, cache
        (True, [])
        >>> hook.remove()
        """
        if not callable(callback):
            raise TypeError(f"a {type(callback).__name__} cannot be called")
        return Hook(self, callback)

    def _bytes(self, size: int | str) -> int:
        count = self._parse_size(size) if isinstance(size, str) else operator.index(size)
        if not 0 <= count < 2**64:
            raise ValueError(f"{count} is not a number of bytes")
        return count

    def __repr__(self) -> str:
        place = f"GPU {self.device}" if self.backend == "cuda" else "the host"
        return f"<ebbpool.Pool on {place}>"
