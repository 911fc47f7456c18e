"""Checks a module's arguments, and lays ragged ones out as flat rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphc.composing.builder import name_of
from graphc.errors import InputError
from graphc.ir.leaves import EXAMPLES, lengths_column
from graphc.ir.node import Node
from graphc.model import Model
from graphc.torch.lowering import DTYPES


class _Input(NamedTuple):
    dtype: torch.dtype
    row: tuple[int, ...]
    axis: str


class Batch(NamedTuple):
    device: torch.device
    columns: dict[str, Tensor]
    sizes: dict[str, int]
    """The number of rows along each axis."""
    lengths: dict[str, list[int]]

    @property
    def is_mapped(self) -> bool:
        """Whether `torch.vmap` runs over some of the data."""
        return any(torch.func.debug_unwrap(x).dim() > x.dim() for x in self.columns.values())


class Inputs:
    def __init__(self, model: Model, required: Sequence[Sequence[str]]) -> None:
        """One name from each list in `required` must be given."""
        self._required = required
        self._inputs = {
            name: _Input(
                DTYPES[model.dtype if node.dtype == "float" else node.dtype],
                tuple(dim for dim in node.shape if isinstance(dim, int)),
                next((name_of(dim) for dim in node.shape if isinstance(dim, Node)), EXAMPLES),
            )
            for name, node in model.inputs.items()
        }

    def read(
        self, in_order: Sequence[Any], named: Mapping[str, Any], device: torch.device | None
    ) -> Batch:
        """What is no tensor yet goes to `device`."""
        columns, counts = {}, []
        lengths: dict[str, list[int]] = {}
        sizes: dict[str, int] = {}
        for name, data in self._by_name(in_order, named).items():
            dtype, row, axis = self._inputs[name]
            if axis == EXAMPLES:
                rows = _rows(name, data, dtype, row, device)
                counts.append(rows.shape[0])
            else:
                examples = data.unbind() if isinstance(data, Tensor) else data
                parts = [_rows(name, example, dtype, row, device) for example in examples]
                rows = torch.cat(parts or [_rows(name, [], dtype, row, device)])
                counts.append(len(parts))
                _agree(name, axis, lengths, [part.shape[0] for part in parts])
            if counts[-1] != counts[0]:
                raise InputError(f"input {name!r} has {counts[-1]} examples, not {counts[0]}.")
            columns[f"input:{name}"], sizes[axis] = rows, rows.shape[0]
            device = rows.device if device is None else device
        if device is None or not counts:
            raise InputError("pass at least one input, to say how many examples there are.")
        sizes[EXAMPLES] = counts[0]
        for axis, found in lengths.items():
            columns[lengths_column(axis)] = torch.tensor(found, dtype=torch.int64, device=device)
        return Batch(device, columns, sizes, lengths)

    def _by_name(self, in_order: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self._inputs)
        wrong = [name for name in named if name not in names[len(in_order) :]]
        if wrong or len(in_order) > len(names):
            got = wrong or f"{len(in_order)} values"
            raise InputError(f"the module takes the inputs {names}, once each, not {got}.")
        given = {**dict(zip(names, in_order, strict=False)), **named}
        given = {name: data for name, data in given.items() if data is not None}
        for choices in self._required:
            if not any(name in given for name in choices):
                raise InputError(f"the input {choices[0]!r} is missing.")
        return given


def _rows(
    name: str, data: Any, dtype: torch.dtype, row: tuple[int, ...], device: torch.device | None
) -> Tensor:
    if not isinstance(data, Tensor):
        data = torch.tensor(data, dtype=dtype if dtype.is_floating_point else None, device=device)
    rows: Tensor = data
    if rows.dim() == 1 and (row == (1,) or rows.shape[0] == 0):
        rows = rows.reshape(rows.shape[0], *row)
    if rows.dim() == 0 or tuple(rows.shape[1:]) != row:
        raise InputError(
            f"input {name!r} needs rows of shape {row} along axis 0, but has {tuple(rows.shape)}."
        )
    if rows.is_floating_point() and not dtype.is_floating_point and (rows.to(dtype) != rows).any():
        raise InputError(f"input {name!r} must hold whole numbers.")
    return rows.to(dtype)


def _agree(name: str, axis: str, lengths: dict[str, list[int]], found: list[int]) -> None:
    for i, (mine, known) in enumerate(zip(found, lengths.setdefault(axis, found), strict=False)):
        if mine != known:
            raise InputError(
                f"example {i} has {mine} rows in input {name!r}, but {known} in another input on "
                f"the ragged axis {axis!r}."
            )
