"""The labels of pandas frames and series. pandas is imported only to make one."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from graphc.errors import InputError, MissingExtraError

Columns: TypeAlias = tuple[str | int, ...]
"""The labels of a table's columns, in a form that can be saved."""


def is_table(data: object) -> bool:
    pandas = sys.modules.get("pandas")  # whoever holds a table has imported it
    return pandas is not None and isinstance(data, (pandas.DataFrame, pandas.Series))


def is_frame(data: Any) -> bool:
    return is_table(data) and data.ndim == 2


def import_pandas(user: str) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise MissingExtraError(f"`{user}` needs pandas: pip install pandas.") from error
    return pandas


def as_columns(index: Any) -> Columns:
    """Text and whole numbers stay as they are, and any other label becomes its text."""
    return tuple(map(_plain, index.tolist()))


def _plain(label: Hashable) -> str | int:
    if type(label) is str:
        return label
    if isinstance(label, tuple):
        return str(tuple(map(_plain, label)))
    is_whole = isinstance(label, numbers.Integral) and not isinstance(label, bool)
    return int(label) if is_whole else str(label)  # type: ignore[call-overload]


def common_columns(examples: Mapping[int, Any]) -> Columns:
    """The columns that the frames among some numbered tables must all have."""
    found = {as_columns(x.columns): i for i, x in reversed([*examples.items()]) if x.ndim == 2}
    if len(found) > 1:
        first, second, *_ = sorted(found, key=found.__getitem__)
        raise InputError(
            f"example {found[second]} has the columns {listed(second)}, but example {found[first]} "
            f"has {listed(first)}. Give all the same columns in one order, or pass `.to_numpy()`."
        )
    return next(iter(found), ())


def listed(columns: Columns) -> str:
    """For a message: the first few."""
    return "[" + ", ".join([*map(repr, columns[:12]), *["..."] * (len(columns) > 12)]) + "]"


def first_misplaced(index: Any, other: Any) -> int | None:
    """Where two indexes first differ, if they hold the same labels in different orders."""
    if len(index) != len(other) or len(index) < 2 or index.equals(other):
        return None
    if index[0] not in other or other[0] not in index:  # as with shifted windows; it saves time
        return None
    codes = index.append(other).factorize(use_na_sentinel=False)[0].reshape(2, -1)
    places = np.flatnonzero(codes[0] != codes[1])
    return int(places[0]) if len(places) and np.array_equal(*np.sort(codes)) else None
