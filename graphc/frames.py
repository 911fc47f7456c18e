"""Data frames in long format: a column as numbers, and the groups of rows."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.tables import as_columns, is_frame, listed

_REAL = float, int, np.bool_, numbers.Real, Decimal


class Groups(NamedTuple):
    """Group `i` holds the frame's rows at the positions `rows[offsets[i]:offsets[i + 1]]`."""

    keys: Any
    """A frame with a row for each group, and the columns that tell them apart."""
    rows: Array
    offsets: Array


def group_rows(frame: Any, by: Any) -> Groups:
    """The rows that agree in the column or columns `by`, which may be levels of the index.

    Groups are sorted, a categorical column by its categories. Within one, rows keep their order.
    """
    columns = {name: _series(frame, name) for name in names_in(by, "by")}
    codes = np.stack([_codes(name, series) for name, series in columns.items()])
    rows = np.lexsort(codes[::-1])
    firsts = np.flatnonzero(np.diff(codes[:, rows], prepend=-1).any(axis=0))
    keys = type(frame)({name: x.array[rows[firsts]] for name, x in columns.items()})
    return Groups(keys, rows, np.append(firsts, len(rows)))


def names_in(given: Any, option: str) -> list[Hashable]:
    """One label of a column, or several."""
    if hasattr(given, "to_frame") and hasattr(given, "index"):  # a Series, but not an Index
        raise InputError(f"`{option}` takes names of columns, not a column. Pass its name.")
    names = [given] if isinstance(given, str) or not np.iterable(given) else list(given)
    if not names or given is None or not all(isinstance(name, Hashable) for name in names):
        raise InputError(f"`{option}` must name a column, or be a list of names, not {given!r}.")
    return names


def column_numbers(frame: Any, name: Hashable) -> Array:
    """A column as a real or boolean array. Whatever pandas counts as missing becomes NaN."""
    series = _series(frame, name)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return np.asarray(series)
    is_present = series.notna().to_numpy()
    present: Array = series[is_present].to_numpy()
    if present.dtype.kind not in "biuf":
        cells = series[is_present].tolist()
        for i, cell in enumerate(cells):
            if not isinstance(cell, _REAL):
                raise InputError(
                    f"column {name!r} must hold real numbers, but "
                    f"{describe_row(series, np.flatnonzero(is_present)[i])} has {cell!r}. Convert "
                    "it, as with `pd.to_numeric`, `.map({'no': 0, 'yes': 1})` or "
                    "`.dt.total_seconds()`."
                )
        present = np.array(cells)
        present = present.astype(float) if present.dtype.hasobject else present
    if is_present.all():
        return present
    values = np.full(len(series), np.nan)
    values[is_present] = present
    return values


def holds_arrays(frame: Any, name: Hashable) -> bool:
    """Whether a row has more than one number there: in its cell, or in columns under that name."""
    cells = frame[name]
    if cells.ndim > 1:
        return bool(frame.columns.nlevels > 1)
    return any(np.iterable(x) and not isinstance(x, str | bytes) for x in cells.iloc[:1])


def _series(frame: Any, name: Hashable) -> Any:
    if not is_frame(frame):
        raise InputError(f"the frame must be a pandas DataFrame, not {type(frame).__name__}.")
    if name in frame.columns:
        if (series := frame[name]).ndim > 1:
            raise InputError(f"{series.shape[1]} columns are called {name!r}. Drop or rename some.")
        return series
    if name is not None and name in frame.index.names:
        return frame.index.get_level_values(name).to_series(index=frame.index)
    raise InputError(
        f"there is no column {name!r}. The frame has {listed(as_columns(frame.columns))}."
    )


def _codes(name: Hashable, series: Any) -> Array:
    """The rank of each row's label."""
    for i in np.flatnonzero(series.isna())[:1]:
        raise InputError(
            f"column {name!r} is missing in {describe_row(series, i)}, so that row is in no "
            "group. Fill it in, or drop the row."
        )
    if series.dtype == object:
        is_text = np.array([isinstance(label, str) for label in series])
        for i in np.flatnonzero(is_text != is_text[:1])[:1]:
            raise InputError(
                f"column {name!r} mixes text with other labels: {describe_row(series, 0)} has "
                f"{series.iloc[0]!r}, and {describe_row(series, i)} has {series.iloc[i]!r}. Give "
                "all one type, as with `.astype(str)`."
            )
    try:
        codes: Array = series.factorize(sort=True)[0]
    except TypeError as error:
        raise InputError(f"column {name!r} cannot be sorted into groups: {error}.") from None
    return codes


def describe_row(series: Any, position: int) -> str:
    """For a message: its position, and its label in the index if that is another."""
    (label,) = as_columns(series.index[position : position + 1])
    return f"row {position}" + ("" if label == position else f" (index {label!r})")
