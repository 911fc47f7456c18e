"""Inputs and targets as users hold them, as arrays by name. Nothing here knows their shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from graphc.arguments import unknown
from graphc.coercion import UnevenError, as_array, is_tensor
from graphc.data.dataset import Examples
from graphc.data.labels import Labels, is_unlabelled
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.model import Model
from graphc.ragged import Ragged
from graphc.tables import Columns, is_frame

Pair: TypeAlias = tuple[dict[str, Examples], dict[str, Examples]]
"""Inputs and targets, by name."""


def read_inputs(model: Model, inputs: Any) -> dict[str, Examples]:
    return _read(Labels(model), inputs, "input", model.inputs, model.inputs)


def read_example(model: Model, example: Any) -> dict[str, Array]:
    """The inputs of one example, which have no axis of examples."""
    if type(example) not in (dict, list, np.ndarray) and is_frame(example):
        example = Labels(model).columns(example, "input", model.inputs, has_examples=False)
    arrays, labels = by_name(example, "input", model.inputs, model.inputs), None
    for name, x in arrays.items():
        if not is_unlabelled(x, model.inputs[name].rank):
            labels = labels or Labels(model)
            x = labels.removed(name, x, has_examples=False)
        arrays[name] = as_array(x, f"input {name!r}")
    return arrays


def read_pair(
    model: Model,
    inputs: Any,
    targets: Any,
    outputs: Collection[str],
    new_columns: dict[str, Columns] | None = None,
) -> Pair:
    """Bare targets are those of the only one of `outputs`, and None stands for none.

    A call that learns passes `new_columns`, which gathers the column names that are new to `model`.
    """
    labels = Labels(model, new_columns)
    given = _read(labels, inputs, "input", model.inputs, model.inputs)
    return given, {} if targets is None else _read(labels, targets, "target", model.nodes, outputs)


def _read(
    labels: Labels, data: Any, kind: str, known: Collection[str], bare: Collection[str]
) -> dict[str, Examples]:
    if type(data) is not np.ndarray and is_frame(data):
        data = labels.columns(data, kind, bare)
    named = by_name(data, kind, known, bare)
    for name, x in named.items():
        if not (type(x) is np.ndarray and x.ndim and x.dtype.kind in "biuf"):
            named[name] = _as_examples(labels.removed(name, x), f"{kind} {name!r}")
    return named


def by_name(data: Any, kind: str, known: Collection[str], bare: Collection[str]) -> dict[str, Any]:
    """`data` as a new dict of `known` names. Without names it belongs to the only one of `bare`."""
    if type(data) is not np.ndarray and isinstance(data, dict | Mapping):
        for name in data:
            if name not in known:
                raise unknown(kind, name, known)
        return dict(data)
    if len(bare) != 1:
        names = ", ".join(map(repr, bare)) or "none"
        raise InputError(
            f"pass the {kind}s as a dict by name, or as columns of a frame. The names are: {names}."
        )
    (name,) = bare
    return {name: data}


def _as_examples(data: Any, label: str) -> Examples:
    """An array with examples on axis 0, or a `Ragged` if they differ in length."""
    if isinstance(data, Ragged):
        return data
    if not _is_plainly_uneven(data):
        try:
            array = as_array(data, label)
        except UnevenError:
            data = np.asarray(data) if hasattr(data, "to_numpy") else data
        else:
            if not array.ndim:
                raise InputError(f"{label} is one number. It needs examples on axis 0.")
            return array
    try:
        return Ragged.from_list(data)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _is_plainly_uneven(data: Any) -> bool:
    """Trying to stack such examples would take longer than joining them."""
    if type(data) is list and set(map(type, data)) == {np.ndarray}:
        forms = {(x.ndim, x.dtype) for x in data}
        is_plain = all(rank and dtype.kind in "biuf" for rank, dtype in forms)
        return is_plain and len(set(map(len, data))) > 1
    return is_tensor(data) and bool(data.is_nested)
