"""Numbers as people hold them (lists, tensors, tables, memory maps) as plain NumPy arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from graphc.errors import InputError
from graphc.ir.node import Array


class UnevenError(InputError):
    """The items of a list differ in shape."""


def is_tensor(data: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return torch is not None and isinstance(data, torch.Tensor)


def as_array(data: Any, what: str) -> Array:
    """A real or boolean array, sharing memory with `data` where it can. `what` names it."""
    if type(data) is np.ndarray:
        array = data
    elif is_tensor(data):
        array = _from_tensor(data)
    elif isinstance(data, list | tuple):
        array = _from_items(data, what)
    elif np.ma.is_masked(data):
        raise InputError(f"{what} has masked entries. Fill them, or drop those examples.")
    else:
        array = np.asarray(data)
    if array.dtype.kind == "O" and array.ndim:
        array = _from_items(array.tolist(), what)
    if array.dtype.kind not in "biuf":
        held = type(array.item()).__name__ if array.size == 1 else array.dtype.name
        raise InputError(f"{what} must hold real numbers, not {held}.")
    return array


def _from_tensor(tensor: Any) -> Array:
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    array: Array = tensor.numpy()
    return array


def _from_items(items: list[Any] | tuple[Any, ...], what: str) -> Array:
    if items and not (is_tensor(items[0]) or isinstance(items[0], np.ma.MaskedArray)):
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
