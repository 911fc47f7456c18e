"""Numbers as people hold them (lists, tensors, tables, memory maps) as plain NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.limits import MAX_RANK
from graphc.marks import Each


class UnevenError(InputError):
    """The items of a list differ in shape."""


def is_tensor(data: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return torch is not None and isinstance(data, torch.Tensor)


def is_iterable(data: object) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def as_array(data: Any, what: str) -> Array:
    """A real or boolean array, sharing memory with `data` where it can. `what` names it."""
    if type(data) is np.ndarray:
        array = data
    elif is_tensor(data):
        array = _from_tensor(data, what)
    elif isinstance(data, list | tuple):
        array = _from_items(data, what)
    elif "numpy.ma" in sys.modules and np.ma.is_masked(data):
        raise InputError(f"{what} has masked entries. Fill them, or drop those examples.")
    else:
        try:
            array = np.asarray(data)
        except ValueError:  # some other sequence, whose items differ in shape
            array = _from_items(list(data), what)
    if array.dtype.kind == "O" and array.ndim:
        array = _from_items(array.tolist(), what)
    if array.dtype.kind not in "biuf":
        if hasattr(data, "toarray"):  # one of SciPy's
            raise InputError(f"{what} is a sparse matrix. Pass its `.toarray()`.")
        if isinstance(data, Each):
            raise InputError(
                f"{what} is a `gx.each`. That stands for a whole input or target of a "
                "`gx.Population`."
            )
        if array.size == 1 and type(array.item()) is int:
            raise InputError(f"{what} is {array.item()}, which 64 bits cannot hold. Pass a float.")
        held = type(array.item()).__name__ if array.size == 1 else array.dtype.name
        raise InputError(f"{what} must hold real numbers, not {held}.")
    return array


def _from_tensor(tensor: Any, what: str) -> Array:
    if tensor.is_nested:
        return _from_items(tensor.unbind(), what)
    if tensor.is_meta or tensor.is_quantized or tensor.is_complex():
        held = "none, as it is on the meta device" if tensor.is_meta else tensor.dtype
        raise InputError(f"{what} must hold real numbers, not {held}.")
    tensor = tensor.detach().cpu().to_dense().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    array: Array = tensor.numpy()
    return array


def _holds_masks(items: Sequence[Any]) -> bool:
    """NumPy would drop a mask without a word, at any depth of lists."""
    if "numpy.ma" not in sys.modules:  # whoever holds a masked array has imported it
        return False
    for _ in range(MAX_RANK + 1):
        kinds = set(map(type, items))
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            return True
        if kinds.isdisjoint((list, tuple)):
            break
        items = [x for item in items if type(item) in (list, tuple) for x in item]
    return False


def _from_items(items: list[Any] | tuple[Any, ...], what: str) -> Array:
    if items and not (is_tensor(items[0]) or _holds_masks(items)):
        try:
            array = np.asarray(items)
            if array.dtype.kind != "O":
                return array
        except (ValueError, TypeError, RuntimeError):
            pass  # taking the items one by one finds the cause
    rows = [as_array(item, f"item {i} of {what}") for i, item in enumerate(items)]
    for i, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise UnevenError(
                f"item {i} of {what} has shape {row.shape}, but item 0 has {rows[0].shape}."
            )
    return np.array(rows)
