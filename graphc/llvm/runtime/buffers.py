"""Python's view of native memory."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

from graphc.errors import BackendError
from graphc.ir.arrays import fixed_size
from graphc.ir.node import Array
from graphc.limits import memory_limit
from graphc.llvm.plan.formulas import Buffer
from graphc.llvm.plan.memory import ALIGNMENT

_SMALL_BYTES = 1 << 20
"""To ask whether there is room for less would take longer than a brief call does."""


class ArrayHeader(ctypes.Structure):
    """The start of an ndarray. NumPy's C interface compiles these offsets into every extension."""

    _fields_ = (
        ("counts", ctypes.c_byte * (object.__basicsize__ - 8)),
        ("type", ctypes.c_void_p),
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int32),
    )


@cache
def knows_headers() -> bool:
    probe = np.zeros((1, 2, 3))
    header = ArrayHeader.from_address(id(probe))
    found = header.type, header.data, header.ndim, header.dtype, header.flags
    return found == (id(np.ndarray), probe.ctypes.data, 3, id(probe.dtype), probe.flags.num)


def address_of(array: Array) -> int:
    """`array.ctypes.data`, which makes an import and three objects each time."""
    return int(ArrayHeader.from_address(id(array)).data if knows_headers() else array.ctypes.data)


def aligned_bytes(size: int) -> Array:
    """Zeros that start on a cache line. The system commits their pages only when they are used."""
    try:
        if size > _SMALL_BYTES and size > memory_limit():
            raise MemoryError
        raw = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise BackendError(
            f"one step needs at least {size / 2**30:.1f} GiB of work space, which this process "
            "cannot have. Use a smaller minibatch_size, or shorter examples."
        ) from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


class View:
    """A buffer of the fixed block, read and written in the user's layout."""

    def __init__(self, buffer: Buffer, memory: Array) -> None:
        self._shape = tuple(fixed_size([dim]) for dim in buffer.shape)
        self._panels = buffer.panels
        flat = memory[: buffer.row_bytes].view(buffer.dtype)
        if self._panels is None:
            padded = tuple(fixed_size([dim]) for dim in buffer.padded_shape)
            unpadded: Any = *map(slice, self._shape), ...
            self._native: Array = flat[: fixed_size(padded)].reshape(padded)[unpadded]
        else:
            axis, width = self._panels
            others = self._shape[:axis] + self._shape[axis + 1 :]
            self._native = np.moveaxis(flat.reshape(-1, *others, width), -1, 1)
            if len(self._native) == 1:  # NumPy can see a lone panel as the array itself
                array = self._native[0, : self._shape[axis]]
                self._native, self._panels = array.swapaxes(0, axis), None

    def _pairs(self, array: Array) -> list[tuple[Array, Array]]:
        """Matching parts of the buffer and of `array`."""
        if self._panels is None:
            return [(self._native, array)]
        axis, width = self._panels
        array = array.swapaxes(0, axis)
        panels, (whole, rest) = self._native, divmod(len(array), width)
        pairs = [(panels[:whole], array[: whole * width].reshape(whole, width, *array.shape[1:]))]
        if rest:
            pairs.append((panels[whole, :rest], array[whole * width :]))
        return pairs

    def write(self, array: Array) -> None:
        for native, part in self._pairs(np.asarray(array)):
            native[...] = part

    def read(self) -> Array:
        if self._panels is None:
            return self._native.copy()
        array = np.empty(self._shape, self._native.dtype)
        for native, part in self._pairs(array):
            part[...] = native
        return array
