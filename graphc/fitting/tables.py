"""A data frame in long format, as the examples of a fit's groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.coercion import as_array
from graphc.data.dataset import Examples, Field
from graphc.errors import InputError
from graphc.frames import column_numbers, describe_row, group_rows, holds_arrays, names_in
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ragged import Ragged, lengths_of


def is_long(frame: Any, fields: Sequence[Field], by: Any, sequence: Any) -> bool:
    """Whether its columns are inputs, and it is not the matrix of the only one."""
    shapes = [(field.axis, field.shape) for field in fields]
    return by is not None or sequence is not None or shapes != [(EXAMPLES, (len(frame.columns),))]


class Table:
    """`inputs` hold the examples of all groups, end to end, and `counts` says how many each has.

    `keys` is a frame of the columns `by` with a row for each group, or None for a single group.
    """

    def __init__(self, frame: Any, fields: Sequence[Field], by: Any, sequence: Any) -> None:
        if not len(frame):
            raise InputError("the frame has no rows, so there is nothing to fit.")
        if not fields:
            raise InputError("the minimised node reads no input, so it has no use for a frame.")
        self._frame = frame
        self._spanning = {x.name for x in fields if x.axis != EXAMPLES and not _in_cells(frame, x)}
        """The ragged inputs that take a row from each of an example's rows."""
        if sequence is not None and not self._spanning:
            raise InputError(
                "`sequence` cuts a group's rows into examples for ragged inputs, but the node "
                "reads none, so each row is an example already. Leave it out."
            )
        self.keys, self._rows, ends = None, np.arange(len(frame)), np.array([0, len(frame)])
        if by is not None:
            self.keys, self._rows, ends = group_rows(frame, by)
        self._offsets = ends if self._spanning else np.arange(len(frame) + 1)
        if sequence is not None:
            outer = [] if by is None else names_in(by, "by")
            inner = names_in(sequence, "sequence")
            _, self._rows, self._offsets = group_rows(frame, [*outer, *inner])
        self.counts = lengths_of(self._offsets.searchsorted(ends))
        self.inputs = {field.name: self._examples(field) for field in fields}

    def labels(self) -> Array:
        """Each group's value of `by`, or its tuple of them."""
        if self.keys is None:
            return np.arange(1)
        if self.keys.shape[1] > 1:
            return np.fromiter(self.keys.itertuples(index=False, name=None), object)
        return np.array(self.keys.iloc[:, 0].to_numpy())

    def describe(self, name: str, example: int, row: int) -> str:
        """The frame's row that holds a row of an input's example."""
        place = self._offsets[example] + (row if name in self._spanning else 0)
        return describe_row(self._frame, int(self._rows[place]))

    def describe_term(self, example: int, row: int, shape: tuple[int, ...]) -> str:
        """The frame's row for a row of a node of this shape, if the two go together."""
        rows = self._rows[self._offsets[example] : self._offsets[example + 1]]
        if shape[:1] == rows.shape:
            return describe_row(self._frame, int(rows[row]))
        return "the example that begins in " * (len(rows) > 1) + describe_row(self._frame, rows[0])

    def _examples(self, field: Field) -> Examples:
        frame, name = self._frame, field.name
        if field.axis != EXAMPLES and name not in self._spanning and not self._spanning:
            return Ragged.from_list(frame[name].iloc[self._rows].tolist())
        if name in frame.columns and holds_arrays(frame, name):
            values = as_array(frame[name].to_numpy(), f"column {name!r}")
        else:
            values = column_numbers(frame, name)
        if values.shape[1:] != field.shape and (values.ndim > 1 or field.shape != (1,)):
            raise InputError(
                f"{field.label} needs the shape {field.shape} from each row, but column {name!r} "
                f"has {values.shape[1:]}. Put an array in each cell, or give each column an input "
                "of its own and join them with `gx.stack`."
            )
        self._require_exact(field, values)
        values = values[self._rows]
        if name in self._spanning:
            return Ragged(values, self._offsets)
        firsts: Array = values[self._offsets[:-1]]
        if self._spanning:
            self._require_constant(field, values, firsts)
        return firsts

    def _require_exact(self, field: Field, values: Array) -> None:
        """Refuse values that would change in becoming integers or booleans."""
        if field.dtype.kind == "f":
            return
        with np.errstate(invalid="ignore"):
            is_changed = values.astype(field.dtype) != values
        for place in np.argwhere(is_changed)[:1].tolist():
            value, row = values[tuple(place)], describe_row(self._frame, place[0])
            wanted = "0 or 1" if field.dtype.kind == "b" else "whole numbers"
            found = f"{row} has {value}."
            if np.isnan(value):
                found = (
                    f"it is missing in {row}. Drop such rows, give them a code of their own, or "
                    "make the input a float and skip them with `gx.isnan`."
                )
            raise InputError(f"column {field.name!r} must hold {wanted}, but {found}")

    def _require_constant(self, field: Field, values: Array, firsts: Array) -> None:
        examples = np.repeat(np.arange(len(firsts)), lengths_of(self._offsets))
        is_same = np.isclose(values, firsts[examples], rtol=0, atol=0, equal_nan=True)
        for place in np.argwhere(~is_same)[:1, 0].tolist():
            example, row = examples[place], describe_row(self._frame, int(self._rows[place]))
            raise InputError(
                f"{field.label} is not ragged, so it has one value for all rows of an example. But "
                f"column {field.name!r} has {firsts[example]} in "
                f"{self.describe(field.name, example, 0)}, and {values[place]} in {row}. Make the "
                "input ragged, or name the column in `by` or `sequence`."
            )


def _in_cells(frame: Any, field: Field) -> bool:
    """Whether each cell of a ragged input's column holds a whole example."""
    if field.name not in frame.columns or (cells := frame[field.name]).ndim > 1:
        return False
    return np.ndim(cells.iloc[0]) > len(field.shape)
