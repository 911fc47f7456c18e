"""Loading a dict of weights into a model: everything is checked before anything changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.coercion import as_array
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.model import Model, Variable

_OPTIONAL = "num_batches_tracked"  # PyTorch loads a batch norm without it too


def load_weights(model: Model, weights: Mapping[str, Any], *, strict: bool) -> None:
    if not isinstance(weights, Mapping):
        raise InputError(f"Weights are given as a dict by name, not {type(weights).__name__}.")
    missing = [n for n in model.variables if n not in weights and n.split(".")[-1] != _OPTIONAL]
    unknown = [name for name in weights if name not in model.variables]
    if strict and (missing or unknown):
        problems = [f"lack {missing}"] * bool(missing) + [f"have unknown {unknown}"] * bool(unknown)
        raise InputError(
            f"The weights {' and '.join(problems)}. Use the names in `net.state_dict()`, "
            "or pass `strict=False` to load only those that match."
        )
    arrays = {
        variable: _converted(name, weights[name], variable.array)
        for name, variable in model.variables.items()
        if name in weights
    }
    with Variable.lock:
        for variable, array in arrays.items():
            variable.assign(array)


def _converted(name: str, data: Any, current: Array) -> Array:
    array = as_array(data, repr(name))
    if array.shape != current.shape:
        hint = " Transpose it." if array.shape[::-1] == current.shape else ""
        raise InputError(f"{name!r} has the shape {current.shape}, not {array.shape}.{hint}")
    with np.errstate(invalid="ignore", over="ignore"):
        copy = np.array(array, current.dtype, order="C")
    if current.dtype.kind != "f" and not np.array_equal(copy, array):
        raise InputError(f"{name!r} holds {current.dtype} values, which these are not.")
    if (np.isinf(copy) != np.isinf(array)).any():
        raise InputError(f"{name!r} holds numbers too large for {current.dtype}.")
    return copy
