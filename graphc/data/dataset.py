"""Checked data, as columns of rows. Float data is neither copied nor scanned."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import InputError
from graphc.ir.leaves import EXAMPLES, lengths_column
from graphc.ir.node import Array
from graphc.ragged import Ragged, lengths_of, rows_of, segment_of

Examples: TypeAlias = Array | Ragged
Results: TypeAlias = dict[str, Any]
"""By name: an array or a `Ragged`, or with `batched_results` a list of them."""
_SCANNED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Field:
    """An input, a target or a result, as the host sees it."""

    kind: str
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Of one row."""
    axis: str
    """What the rows run along: `EXAMPLES` or a ragged axis."""

    @cached_property
    def column(self) -> str:
        return f"{self.kind}:{self.name}"

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name!r}"

    def describe(self) -> str:
        """The shape of one example."""
        return str(self.shape if self.axis == EXAMPLES else (self.axis, *self.shape))


def split(examples: Examples, bounds: Array) -> list[Examples]:
    return [examples[start:stop] for start, stop in pairwise(bounds.tolist())]


class Dataset:
    """Columns that agree on the number of examples and on the lengths of each ragged axis."""

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.fields: list[Field] = []
        self.columns: dict[str, Array] = {}
        self.offsets: dict[str, Array] = {}

    def add(self, field: Field, examples: Examples) -> None:
        if self.fields and len(examples) != self.count:
            raise InputError(
                f"{field.label} has {len(examples)} examples, but {self.fields[0].label} has "
                f"{self.count}."
            )
        self.count = len(examples)
        if field.axis != EXAMPLES:
            rows, offsets = _ragged_rows(field, examples)
            self._agree(field, offsets)
        else:
            rows = _stacked(field, examples) if isinstance(examples, Ragged) else examples
        if rows.shape[1:] != field.shape:
            rows = _reshaped(field, rows, examples)
        self.fields.append(field)
        # A new view each time: a backend may keep a copy for as long as this array lives.
        self.columns[field.column] = rows.view()
        dtype = field.dtype
        if dtype.kind != "f" and rows.dtype != dtype and not np.can_cast(rows.dtype, dtype):
            self._check_exact(field)

    def add_axis(self, axis: str, offsets: Array) -> None:
        self.offsets[axis] = offsets
        self.columns[lengths_column(axis)] = lengths_of(offsets)

    def lengths(self, axis: str) -> Array:
        return self.columns[lengths_column(axis)]

    def rows(self, axis: str) -> int:
        return self.count if axis == EXAMPLES else int(self.offsets[axis][-1])

    def rows_in(self, axis: str, examples: slice) -> slice:
        if axis == EXAMPLES:
            return examples
        return slice(self.offsets[axis][examples.start], self.offsets[axis][examples.stop])

    def example_of(self, field: Field, row: int) -> int:
        return row if field.axis == EXAMPLES else segment_of(self.offsets[field.axis], row)

    def pick(self, field: Field, examples: slice | Array) -> Examples:
        """A copy of some examples, as a program would see them."""
        column = self.columns[field.column]
        with np.errstate(over="ignore"):
            if field.axis == EXAMPLES:
                return np.array(column[examples], field.dtype)
            offsets, rows = rows_of(self.offsets[field.axis], examples)
            return Ragged(np.array(column[rows], field.dtype), offsets)

    def _agree(self, field: Field, offsets: Array) -> None:
        if field.axis not in self.offsets:
            self.add_axis(field.axis, offsets)
        elif offsets.tobytes() != self.offsets[field.axis].tobytes():
            lengths, known = lengths_of(offsets), self.lengths(field.axis)
            i = np.flatnonzero(lengths != known)[0]
            other = next((x.label for x in self.fields if x.axis == field.axis), "its node")
            raise InputError(
                f"example {i} has {lengths[i]} rows in {field.label} but {known[i]} in {other}. "
                f"They share the ragged axis {field.axis!r}, so their lengths must match."
            )

    def _check_exact(self, field: Field) -> None:
        """Refuse values that would change in becoming integers or booleans."""
        column = self.columns[field.column]
        stride = max(1, _SCANNED_AT_ONCE * len(column) // max(1, column.size))
        for start in range(0, len(column), stride):
            part = column[start : start + stride]
            with np.errstate(invalid="ignore"):
                changed = part.astype(field.dtype) != part
            if changed.any():
                where = tuple(np.argwhere(changed)[0])
                wanted = "0 or 1" if field.dtype.kind == "b" else "whole numbers within int64"
                row = start + int(where[0])
                number = self.example_of(field, row)
                found = f"example {number} has {part[where]}"
                if field.axis != EXAMPLES:
                    found += f" in row {row - self.offsets[field.axis][number]}"
                if np.isnan(part[where]):
                    found += ". Leave out the trials that are NaN, or give them a code of their own"
                    found += ", or give the loss `ignore_nan=True`" * (field.kind == "target")
                raise InputError(f"{field.label} must hold {wanted}, but {found}.")


def _stacked(field: Field, examples: Ragged) -> Array:
    for i, example in enumerate(examples):
        if example.shape != field.shape:
            raise InputError(
                f"example {i} of {field.label} has shape {example.shape}, not {field.shape}. "
                "For lengths that vary, declare a ragged axis, as in net.input(name, ('time', 8))."
            )
    return examples.values.reshape(len(examples), *field.shape)


def _ragged_rows(field: Field, examples: Examples) -> tuple[Array, Array]:
    if isinstance(examples, Ragged):
        return examples.values, examples.offsets
    if examples.ndim == 1 and len(examples):
        raise _misfit(field, examples)
    count, length, *rest = (0, 0) if examples.ndim == 1 else examples.shape
    return examples.reshape(count * length, *rest), np.arange(count + 1, dtype=np.int64) * length


def _reshaped(field: Field, rows: Array, examples: Examples) -> Array:
    if rows.ndim == 1 and (field.shape == (1,) or not len(rows)):
        return rows.reshape(len(rows), *field.shape)
    raise _misfit(field, examples)


def _misfit(field: Field, examples: Examples) -> InputError:
    wanted = f"examples of shape {field.describe()}"
    if isinstance(examples, Ragged):
        got = f"rows of shape {examples.values.shape[1:]}"
    else:
        got = f"shape {examples.shape}, so examples of shape {examples.shape[1:]}"
        if field.axis == EXAMPLES:
            wanted += f", so {(len(examples), *field.shape)} in all"
    remedy = "Examples lie on axis 0, and data is never broadcast."
    if field.kind == "target" and examples.dtype.kind in "iu" and field.dtype.kind == "f":
        remedy += ' Class indices need `loss="cross_entropy"`, and have no axis for the classes.'
    return InputError(f"{field.label} has {got}, but needs {wanted}. {remedy}")
