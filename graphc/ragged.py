"""Examples of different lengths, held as flat rows and offsets."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, SupportsIndex, overload

import numpy as np

from graphc.coercion import as_array, is_iterable, is_tensor
from graphc.errors import InputError
from graphc.frames import column_numbers, group_rows, names_in
from graphc.ir.node import Array
from graphc.tables import Columns, as_columns, common_columns, is_table


class Ragged:
    """Example `i` is `values[offsets[i]:offsets[i + 1]]`. The values are not copied."""

    _columns: Columns = ()
    _index: Any = None
    """With `_columns`, the labels of the pandas data that the values came from, if they did."""

    def __init__(self, values: Any, offsets: Any) -> None:
        self._values = as_array(values, "`values`")
        self._offsets = _integers(offsets, "`offsets`")
        self._offsets.flags.writeable = False
        if not self._values.ndim:
            raise InputError("`values` must be an array of rows, not one number.")
        _check_offsets(self._offsets, len(self._values))
        if values is not self._values and is_table(values):
            self._keep_labels({0: values})

    def _keep_labels(self, tables: dict[int, Any]) -> None:
        """`tables` are the examples that came as pandas data, by number."""
        self._columns = common_columns(tables)
        first, *others = (table.index for table in tables.values())
        index = first.append(others) if others else first
        self._index = index if len(index) == len(self._values) else None

    @classmethod
    def _unchecked(cls, values: Array, offsets: Array) -> Ragged:
        """Takes over offsets that are known to be right, in constant time."""
        ragged = cls.__new__(cls)
        ragged._values, ragged._offsets = values, offsets
        offsets.flags.writeable = False
        return ragged

    @classmethod
    def from_list(cls, examples: Iterable[Any]) -> Ragged:
        """From one array for each example, or from a torch nested tensor."""
        if not is_iterable(examples):
            raise InputError(f"the examples must be a list of arrays, not {examples!r}.")
        items: Any = examples
        items = items.unbind() if is_tensor(items) else list(items)
        if set(map(type, items)) == {np.ndarray}:  # thousands of them need no Python each
            with suppress(TypeError, ValueError):  # what is wrong is found below
                lengths = list(map(len, items))
                if all(lengths):
                    return cls(np.concatenate(items), offsets_of(lengths))
        arrays = [as_array(item, f"example {i}") for i, item in enumerate(items)]
        for i, array in enumerate(arrays):
            if not array.ndim:
                raise InputError(f"example {i} is one number, not a sequence of rows.")
        # A bare `[]` says nothing about the shape or the dtype of the rows.
        shaped = [(i, array) for i, array in enumerate(arrays) if array.shape != (0,)]
        for i, array in shaped:
            if array.shape[1:] != shaped[0][1].shape[1:]:
                raise InputError(
                    f"example {i} has shape {array.shape}, but example {shaped[0][0]} has "
                    f"{shaped[0][1].shape}. Only the first axis may differ."
                )
        filled = [array for array in arrays if len(array)] or [array for _, array in shaped]
        values = np.concatenate(filled or arrays or [np.empty(0)])
        ragged = cls(values, offsets_of([len(array) for array in arrays]))
        if tables := {i: x for i, x in enumerate(items) if x is not arrays[i] and is_table(x)}:
            ragged._keep_labels(tables)
        return ragged

    @classmethod
    def from_padded(cls, array: Any, lengths: Any) -> Ragged:
        """From `[examples, longest, ...]`, keeping the first `lengths[i]` rows of example `i`."""
        array, lengths = as_array(array, "the padded array"), _integers(lengths, "`lengths`")
        if array.ndim < 2 or len(array) != len(lengths):
            raise InputError(
                f"{len(lengths)} lengths need an array of shape ({len(lengths)}, longest, ...), "
                f"not {array.shape}."
            )
        for i in np.flatnonzero((lengths < 0) | (lengths > array.shape[1]))[:1]:
            raise InputError(f"example {i} has length {lengths[i]}, not 0 to {array.shape[1]}.")
        return cls(array[np.arange(array.shape[1]) < lengths[:, None]], offsets_of(lengths))

    @classmethod
    def from_frame(cls, frame: Any, columns: Any, by: Any) -> Ragged:
        """An example for each group of a frame's rows that agree in the column or columns `by`.

        Examples are in sorted order, and rows keep theirs. One name in `columns` gives a number for
        each row, and a list a vector. Missing values become NaN.
        """
        _, rows, offsets = group_rows(frame, by)
        names = names_in(columns, "columns")
        values = np.stack([column_numbers(frame, name)[rows] for name in names], axis=1)
        is_one = names[0] is columns
        ragged = cls(values[:, 0] if is_one else values, offsets)
        ragged._index = frame.index[rows]
        ragged._columns = () if is_one else as_columns(np.fromiter(names, object))
        return ragged

    @property
    def values(self) -> Array:
        """The rows of all examples, end to end."""
        return self._values

    @property
    def offsets(self) -> Array:
        """Where each example starts, then where the last one ends."""
        return self._offsets

    @property
    def lengths(self) -> Array:
        return lengths_of(self._offsets)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    def to_list(self) -> list[Array]:
        """A view of each example's rows."""
        return [self._values[start:stop] for start, stop in pairwise(self._offsets.tolist())]

    def to_padded(self, fill: float = 0) -> Array:
        """`[examples, longest, ...]`, in a dtype that holds both the values and `fill`."""
        lengths = self.lengths
        longest = lengths.max(initial=0)
        dtype = self.dtype if fill == 0 else np.result_type(self.dtype, fill)
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max:
            dtype = np.dtype(np.int64)
        padded = np.full((len(self), longest, *self._values.shape[1:]), fill, dtype)
        padded[np.arange(longest) < lengths[:, None]] = self._values
        return padded

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return iter(self.to_list())

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice | Array | Sequence[int]) -> Ragged: ...
    def __getitem__(self, index: Any) -> Array | Ragged:
        """One example's rows, or the examples that a slice, indices or a mask choose."""
        if isinstance(index, SupportsIndex) and not np.ndim(index):  # type: ignore[arg-type]
            i = range(len(self))[operator.index(index)]
            return self._values[self._offsets[i] : self._offsets[i + 1]]
        chosen = as_array(index, "the index") if is_tensor(index) else index
        offsets, rows = rows_of(self._offsets, chosen)
        part = Ragged(self._values[rows], offsets)
        part._columns = self._columns
        part._index = None if self._index is None else self._index[rows]
        return part

    def __reduce__(self) -> tuple[type[Ragged], tuple[Array, Array], dict[str, Columns]]:
        return Ragged, (self._values, self._offsets), {"_columns": self._columns}

    def __repr__(self) -> str:
        lengths = np.array2string(self.lengths, separator=", ", threshold=12)
        return f"Ragged(lengths={lengths}, rows={self._values.shape[1:]}, dtype={self.dtype})"


def offsets_of(lengths: Array | Sequence[int]) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def lengths_of(offsets: Array) -> Array:
    lengths: Array = offsets[1:] - offsets[:-1]
    return lengths


def rows_of(offsets: Array, chosen: slice | Array) -> tuple[Array, slice | Array]:
    """The offsets that the chosen segments have when laid end to end, and their rows."""
    if isinstance(chosen, slice):
        start, stop, step = chosen.indices(len(offsets) - 1)
        if step == 1:
            ends = offsets[start : max(start, stop) + 1]
            return ends - ends[0], slice(int(ends[0]), int(ends[-1]))
    starts = offsets[:-1][chosen]
    return spans(starts, offsets[1:][chosen] - starts)


def spans(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """The offsets of runs of integers with these starts and lengths, and the runs end to end."""
    ends = offsets_of(lengths)
    return ends, np.repeat(starts - ends[:-1], lengths) + np.arange(ends[-1])


def segment_of(offsets: Array, row: int) -> int:
    return int(np.searchsorted(offsets, row, side="right")) - 1


def _integers(data: Any, what: str) -> Array:
    array = as_array(data, what)
    if array.dtype == np.int64 and array.ndim == 1:
        return array.copy()
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int64)
    if array.ndim != 1 or (integers != array).any():
        raise InputError(f"{what} must be a one-dimensional array of whole numbers.")
    return integers


def _check_offsets(offsets: Array, rows: int) -> None:
    rule = f"Offsets must rise from 0 to the number of rows, {rows}."
    if not len(offsets):
        raise InputError(f"there are no offsets. {rule}")
    if offsets[0]:
        raise InputError(f"example 0 starts at row {offsets[0]}. {rule}")
    is_wrong = (offsets[1:] < offsets[:-1]) | (offsets[1:] > rows)
    if np.count_nonzero(is_wrong):
        i = is_wrong.argmax()
        raise InputError(f"example {i} runs from row {offsets[i]} to {offsets[i + 1]}. {rule}")
    if offsets[-1] != rows:
        last = f"the last example, example {len(offsets) - 2}," if len(offsets) > 1 else "example 0"
        raise InputError(f"{last} ends at row {offsets[-1]}. {rule}")
