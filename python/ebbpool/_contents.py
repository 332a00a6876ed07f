"""Fills and copies of any layout, as runs of contiguous bytes.

A write touches only the array's own elements. A read may fetch the gaps between them too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from . import _native
from ._native import Array

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

# One more call to the driver takes about as long as copying this many bytes.
_BYTES_PER_CALL = 32 << 10


@dataclass
class _Runs:
    """Arrays of one shape, cut into pieces that are contiguous in each of them.

    The pieces come in the order of the first array's addresses.
    """

    axes: list[int]
    """The axes, outermost first."""
    backward: list[int]
    """Those that are walked from their end."""
    size: int
    """The bytes of one piece."""
    count: int
    offsets: list[Iterator[int]]
    """For each array, where its pieces start, from its first element."""


def _runs(*arrays: Array) -> _Runs:
    shape, strides = arrays[0].shape, [array.strides for array in arrays]
    axes = sorted(range(len(shape)), key=lambda axis: -abs(strides[0][axis]))
    backward = [axis for axis in axes if strides[0][axis] < 0]
    sign = [-1 if axis in backward else 1 for axis in range(len(shape))]
    outer, size = [axis for axis in axes if shape[axis] > 1], arrays[0].dtype.itemsize
    while outer and all(each[outer[-1]] * sign[outer[-1]] == size for each in strides):
        size *= shape[outer.pop()]

    def offsets(each: tuple[int, ...]) -> Iterator[int]:
        start = sum(each[axis] * (shape[axis] - 1) for axis in backward)
        steps = (
            [index * each[axis] * sign[axis] for index in range(shape[axis])] for axis in outer
        )
        for parts in itertools.product(*steps):
            yield start + sum(parts)

    count = math.prod(shape[axis] for axis in outer)
    return _Runs(axes, backward, size, count, [offsets(each) for each in strides])


def _extent(array: Array) -> range:
    """The bytes from its lowest element to its highest, counted from its first."""
    reaches = [step * (length - 1) for step, length in zip(array.strides, array.shape, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return range(low, high + array.dtype.itemsize)


def _in_order(host: NDArray[Any], runs: _Runs) -> NDArray[Any]:
    """A view of `host` whose C order is that of `runs`."""
    flips = (slice(None, None, -1 if axis in runs.backward else 1) for axis in range(host.ndim))
    key: tuple[slice | EllipsisType, ...] = (*flips, ...)
    return host[key].transpose(runs.axes)


def _pieces(packed: NDArray[Any], runs: _Runs) -> Iterator[tuple[int, NDArray[Any]]]:
    rows = packed.reshape(-1).view("uint8").reshape(runs.count, runs.size)
    return zip(runs.offsets[0], rows, strict=True)


def to_numpy(array: Array, stream: int) -> NDArray[Any]:
    import numpy as np

    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    runs, extent = _runs(array), _extent(array)
    if len(extent) <= array.nbytes + runs.count * _BYTES_PER_CALL:
        raw = np.empty(len(extent), "uint8")
        _native.read(array, extent.start, raw, stream)
        host = np.ndarray(array.shape, array.dtype, raw, -extent.start, array.strides)
        return host if host.flags.c_contiguous else host.copy()
    host = np.empty(array.shape, array.dtype)
    ordered = _in_order(host, runs)
    packed = np.empty(ordered.shape, array.dtype)
    for offset, piece in _pieces(packed, runs):
        _native.read(array, offset, piece, stream)
    ordered[...] = packed
    return host


def fill(array: Array, value: ArrayLike, stream: int) -> None:
    import numpy as np

    element = np.array(value, array.dtype)
    if element.ndim:
        raise ValueError(f"fill takes one value, not an array of shape {element.shape}")
    if array.size:
        runs, pattern = _runs(array), element.tobytes()
        for offset in runs.offsets[0]:
            _native.fill(array, offset, runs.size, pattern, stream)


def copy_from(array: Array, source: Array | ArrayLike, stream: int) -> None:
    if isinstance(source, Array):
        _copy_between(array, source, stream)
    else:
        _copy_from_host(array, source, stream)


def _copy_from_host(array: Array, source: ArrayLike, stream: int) -> None:
    import numpy as np

    host = np.asarray(source, array.dtype)
    try:
        host = np.broadcast_to(host, array.shape)
    except ValueError:
        raise ValueError(f"cannot copy the shape {host.shape} into {array.shape}") from None
    if array.size:
        runs = _runs(array)
        for offset, piece in _pieces(np.ascontiguousarray(_in_order(host, runs)), runs):
            _native.write(array, offset, piece, stream)


def _copy_between(array: Array, source: Array, stream: int) -> None:
    if (array.shape, array.dtype) != (source.shape, source.dtype):
        raise ValueError(f"cannot copy {source!r} into {array!r}: the shape and dtype must match")
    if array.size == 0:
        return
    runs = _runs(array, source)
    calls_saved = runs.count - _runs(array).count
    if _may_overlap(array, source) or calls_saved * _BYTES_PER_CALL > 2 * array.nbytes:
        _copy_from_host(array, to_numpy(source, stream), stream)
        return
    for to, origin in zip(*runs.offsets, strict=True):
        _native.copy(array, source, (to, origin), runs.size, stream)


def _may_overlap(one: Array, other: Array) -> bool:
    distance = _native.address(other) - _native.address(one)
    first, second = _extent(one), _extent(other)
    return first.start < second.stop + distance and second.start + distance < first.stop
