"""Turns pandas data into arrays: columns go by their names, and rows must line up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, MutableSequence, Sequence
from typing import Any

import numpy as np

from graphc.coercion import as_array, is_tensor
from graphc.errors import InputError
from graphc.frames import column_numbers, holds_arrays
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array, Shape
from graphc.model import Model
from graphc.ragged import Ragged
from graphc.tables import Columns, as_columns, first_misplaced, is_table, listed

_BY_POSITION = "To go by position, pass `.to_numpy()`."
_BARE = frozenset({np.ndarray, float, int, bool})
_BARE_ROWS = _BARE | {list, tuple}


def is_unlabelled(data: Any, rank: int) -> bool:
    """A quick test that passes the commonest data of `rank` axes, and never pandas data."""
    kind = type(data)
    if kind is np.ndarray:
        return not data.dtype.hasobject
    if kind is Ragged:
        return data._index is None and not data._columns
    if kind is list or kind is tuple:
        return rank < 2 or (_BARE_ROWS if rank == 2 else _BARE).issuperset(map(type, data))
    return kind in _BARE or is_tensor(data)


class Labels:
    """Reads the inputs and targets that belong together, and compares their labels.

    A call that learns passes `new`, which gets the columns of what the model has no names for yet.
    """

    def __init__(self, model: Model, new: dict[str, Columns] | None = None) -> None:
        self._model, self._new = model, new
        self._rows: dict[Hashable, list[tuple[Any, str]]] = {}
        """The different indexes that lie along each axis, and who holds them."""
        self._columns: dict[frozenset[str | int], tuple[Columns, str, bool]] = {}
        """For each set of columns: its order, who holds it, and whether the model knew it."""
        self._name, self._label, self._has_examples = "", "", True
        """Of the data that is being read."""

    def removed(self, name: str, data: Any, *, has_examples: bool = True) -> Any:
        """`data` for an input or a node, with arrays in place of its tables."""
        model = self._model
        is_input = name in model.inputs
        shape = (model.inputs if is_input else model.nodes)[name].shape
        if is_unlabelled(data, len(shape) + has_examples):
            return data
        self._name, self._has_examples = name, has_examples
        self._label = f"{'input' if is_input else 'target'} {name!r}"
        axes = (EXAMPLES, *shape) if has_examples else shape
        return self._ragged(data, axes) if isinstance(data, Ragged) else self._part(data, axes, ())

    def columns(
        self, frame: Any, kind: str, bare: Collection[str], *, has_examples: bool = True
    ) -> Any:
        """A frame as a dict of the columns that are named after inputs, or after nodes.

        It stays as it is if it has none, or if all of it fits the only one of `bare`.
        """
        known = self._model.inputs if kind == "input" else self._model.nodes
        has_others = any(name not in known for name in frame.columns)
        names = [name for name in (bare if has_others else known) if name in frame.columns]
        if not names:
            return frame
        for name in bare if len(bare) == 1 else ():
            if _is_one_matrix(frame, name, known[name].shape[0 if has_examples else 1 :]):
                return frame
        columns = {}
        for name in names:
            if holds_arrays(frame, name):
                columns[name] = frame[name]
                continue
            columns[name], shape = column_numbers(frame, name), known[name].shape
            if has_examples and shape and not isinstance(shape[0], int):
                raise InputError(
                    f"{kind} {name!r} is ragged, and a frame does not say which rows make one "
                    "example. Pass a dict of groups, such as "
                    f"`{{{name!r}: gx.Ragged.from_frame(frame, {name!r}, by='subject')}}`."
                )
        if has_examples:
            self._line_up(((), EXAMPLES), frame.index, f"the frame of {kind}s")
        return columns

    def _part(self, data: Any, axes: Sequence[Hashable], place: tuple[int, ...]) -> Any:
        """What lies at the indices `place` of the data, and spans `axes`."""
        if is_table(data):
            data = self._table(data, axes, place)
        if len(axes) < 2 or is_unlabelled(data, len(axes)) or not _is_sequence(data):
            return data
        return [self._part(item, axes[1:], (*place, i)) for i, item in enumerate(data)]

    def _table(self, table: Any, axes: Sequence[Hashable], place: tuple[int, ...]) -> Array:
        array: Array = table.to_numpy()
        indexes, who = table.axes, self._who(place)
        if len(indexes) == len(axes) and isinstance(axes[-1], int):
            # Numbers and dates on a series are more often the times of a window than names.
            if table.ndim == 2 or self._known() or isinstance(next(iter(table.index), 0), str):
                columns = as_columns(indexes.pop())
                order = self._order(columns, axes[-1], who)
                array = _as_numbers(array, columns, who)[..., order]
            else:
                self._line_up(self._name, table.index, who, with_first_only=True)
        for index, axis in zip(indexes, axes, strict=False):
            self._line_up((place, axis), index, who)
            place = (*place, -1)  # the next index is that of every row
        return array

    def _ragged(self, data: Ragged, axes: Sequence[Hashable]) -> Ragged:
        if data._index is not None and len(axes) > 1:
            self._line_up(axes[1], data._index, self._label)
        if not data._columns or len(axes) != 3:
            return data
        order = self._order(data._columns, axes[-1], self._label)
        return Ragged(data.values[..., order], data.offsets)

    def _who(self, place: tuple[int, ...]) -> str:
        is_example = place and self._has_examples
        return f"example {place[0]} of {self._label}" if is_example else self._label

    def _known(self) -> Columns | None:
        known = self._model.columns(self._name)
        if not known:
            return None if self._new is None else self._new.get(self._name)
        for other in known[1:]:
            if set(other) == set(known[0]):
                raise InputError(
                    f"parts of the model learned {self._label} in two orders, {listed(known[0])} "
                    f"and {listed(other)}. Reorder it for one part, as in `x[[1, 0]]`."
                )
        return known[0]

    def _order(self, given: Columns, width: Hashable, who: str) -> slice | list[int]:
        """The index that puts the given columns in the order that was learned."""
        known = self._known()
        order = slice(None) if known in (None, given) else _permutation(given, known or (), who)
        mine = known or given, who, bool(known)
        first, holder, was_known = self._columns.setdefault(frozenset(given), mine)
        if first != mine[0] and not (known and was_known):
            raise InputError(
                f"{holder} and {who} have the same columns in different orders, {listed(first)} "
                f"and {listed(mine[0])}. Put them in one order. {_BY_POSITION}"
            )
        if known is None and self._new is not None and len(given) == width:
            self._new[self._name] = given
        return order

    def _line_up(
        self, axis: Hashable, index: Any, who: str, *, with_first_only: bool = False
    ) -> None:
        others = self._rows.setdefault(axis, [])
        for other, holder in others:
            if (i := first_misplaced(other, index)) is not None:
                first, second = (as_columns(x[i : i + 1])[0] for x in (other, index))
                raise InputError(
                    f"{holder} and {who} have the same labels in different orders: row {i} is "
                    f"{first!r} in one and {second!r} in the other. Align them, as in "
                    f"`y.loc[x.index]`. {_BY_POSITION}"
                )
        if not (others and with_first_only):
            others.append((index, who))


def _is_one_matrix(frame: Any, name: str, row: Shape) -> bool:
    """Whether a whole frame can be the data for `name`, whose rows have the shape `row`."""
    if frame.columns.nlevels == 1 and name in frame.columns and holds_arrays(frame, name):
        return False
    return row == (len(frame.columns),)


def _as_numbers(array: Array, columns: Columns, who: str) -> Array:
    """A frame of mixed dtypes comes as objects. Column by column, an error can name one."""
    if array.ndim == 1 or not (array.dtype.hasobject and array.size):
        return array
    parts = [as_array(array[:, i], f"column {x!r} of {who}") for i, x in enumerate(columns)]
    if any(part.ndim > 1 for part in parts):
        return array
    return np.stack(parts, axis=1)


def _is_sequence(data: Any) -> bool:
    """Whether its items may be tables."""
    if isinstance(data, np.ndarray):
        return data.dtype.hasobject and data.ndim == 1 and not np.ma.is_masked(data)
    return isinstance(data, tuple | MutableSequence)


def _permutation(given: Columns, known: Columns, who: str) -> list[int]:
    missing, unknown = Counter(known) - Counter(given), Counter(given) - Counter(known)
    if missing or unknown:
        faults = {"lacks the columns": missing, "has the extra columns": unknown}
        problems = [f"{fault} {listed(tuple(x))}" for fault, x in faults.items() if x]
        raise InputError(
            f"{who} {' and '.join(problems)}. `learn` saw {listed(known)}: choose or rename the "
            f"columns to match. {_BY_POSITION}"
        )
    places = {label: i for i, label in enumerate(given)}
    if len(places) < len(given):
        raise InputError(
            f"{who} has the columns {listed(given)}, and `learn` saw {listed(known)}. A name that "
            f"occurs twice cannot say which is which. Put them in that order. {_BY_POSITION}"
        )
    return [places[label] for label in known]
