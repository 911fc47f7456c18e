"""Weights and bounds as users give them: everything is checked before anything changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.coercion import as_array
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.model import Bounds, Model, Variable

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
        variable: _converted(name, weights[name], variable)
        for name, variable in model.variables.items()
        if name in weights
    }
    with Variable.lock:
        for variable, array in arrays.items():
            variable.assign(array)


def _converted(name: str, data: Any, variable: Variable) -> Array:
    array, current = as_array(data, repr(name)), variable.array
    if array.shape != current.shape:
        hint = " Transpose it." if array.shape[::-1] == current.shape else ""
        raise InputError(f"{name!r} has the shape {current.shape}, not {array.shape}.{hint}")
    with np.errstate(invalid="ignore", over="ignore"):
        copy = np.array(array, current.dtype, order="C")
    if current.dtype.kind != "f" and not np.array_equal(copy, array):
        raise InputError(f"{name!r} holds {current.dtype} values, which these are not.")
    if (np.isinf(copy) != np.isinf(array)).any():
        raise InputError(f"{name!r} holds numbers too large for {current.dtype}.")
    if variable.bounds:
        variable.bounds.require(name, copy)
    return copy


def checked_bounds(name: str, given: Any, weight: Array) -> Bounds | None:
    """From `(low, high)`, each a number, an array or None, between which `weight` must lie."""
    if given is None:
        return None
    is_sequence = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim)
    if not is_sequence or len(given) != 2:
        raise InputError(f"the bounds of {name!r} must be a pair (low, high), not {given!r}.")
    low, high = (
        None if x is None else _bound(f"the {side} bound of {name!r}", x, weight)
        for side, x in zip(("lower", "upper"), given, strict=True)
    )
    if low is None and high is None:
        return None
    if low is not None and high is not None and (low > high).any():
        raise InputError(f"the lower bound of {name!r} is above the upper. Give (low, high).")
    bounds = Bounds(low, high)
    bounds.require(name, weight)
    return bounds


def _bound(label: str, data: Any, weight: Array) -> Array:
    with np.errstate(over="ignore"):
        bound = np.array(as_array(data, label), weight.dtype, order="C")
    if np.isnan(bound).any():
        raise InputError(f"{label} holds NaN. Use an infinity where there is no bound.")
    try:
        np.broadcast_to(bound, weight.shape)
    except ValueError:
        raise InputError(
            f"{label} has the shape {bound.shape}, which does not broadcast to {weight.shape}."
        ) from None
    return bound
