"""The data of a fit, read and checked, as groups of examples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.data.checks import Element
from graphc.data.dataset import Dataset, Field
from graphc.data.schema import required_inputs
from graphc.driver.query import Query
from graphc.errors import InputError
from graphc.fitting.tables import Table, is_long
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.marks import Each
from graphc.model import Model
from graphc.populations.data import MemberData, with_common_lengths
from graphc.populations.reading import read_members
from graphc.tables import import_pandas, is_frame

_ITEM = "<group>"


class Groups:
    """`labels` has one for each group: a value of `by`, a tuple of them, or else a number."""

    labels: Array
    data: MemberData

    def __init__(self, model: Model, query: Query, data: Any, by: Any, sequence: Any) -> None:
        self._query, self._table, self.keys = query, None, None
        """`keys` is a frame of the columns `by`, with a row for each group."""
        items = data.values if isinstance(data, Each) and by is None else []
        self.fields = fields = _needed(query, items[0] if len(items) else data)
        if len(items) and all(is_frame(x) and is_long(x, fields, None, sequence) for x in items):
            data, by = _stacked(items), _ITEM
        if not is_frame(data) and (by is not None or sequence is not None):
            held = "a `gx.each`" if isinstance(data, Each) else f"a {type(data).__name__}"
            raise InputError(
                f"`{'sequence' if by is None else 'by'}` names columns of a pandas DataFrame, but "
                f"the data is {held}. Pass a frame, or a `gx.each` with an item for each group."
            )
        if is_frame(data) and is_long(data, fields, by, sequence):
            self._table = table = Table(data, fields, by, sequence)
            self.keys, self.labels = None if by is _ITEM else table.keys, table.labels()
            self.data = with_common_lengths(self._checked(table), {}, table.counts)
        else:
            marks = data.values() if isinstance(data, Mapping) else [data]
            size = next((len(x.values) for x in marks if isinstance(x, Each)), 1)
            if not size:
                raise InputError("`gx.each` has no items, so there is no group to fit.")
            self.labels = np.arange(size)
            empty = "there are no examples to fit."
            self.data = read_members(model, size, data).checked(query.schema, empty=empty)

    def _checked(self, table: Table) -> Dataset:
        try:
            return self._query.schema.check(table.inputs, {})
        except InputError as error:
            unchecked = Dataset()
            for field in self.fields:
                unchecked.add(field, table.inputs[field.name])
            raise self.explained(error, unchecked) from None

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, group: int) -> str:
        label = self.labels[group]
        return repr(label) if isinstance(label, str) else str(label)

    def explained(self, error: InputError, data: Dataset) -> InputError:
        """The error of a failed check, in a frame's own terms if its data is to blame."""
        query = self._query
        for check in (*(x.check for x in query.schema.screens), *query.checks):
            if self._table is None or not check.columns:
                continue
            fails = next(iter(check.failures(data, slice(0, data.count)).values())) >= 0
            for example in np.flatnonzero(fails)[:1].tolist():
                for element in check.culprits(data, example)[:1]:
                    _, _, complaint = check.complaint([element], example).partition(": ")
                    where = self._place(example, element)
                    return InputError(
                        f"in {where}: {complaint.replace(str(element), _held(element))}"
                    )
        return error

    def first_missing(self, group: int) -> str | None:
        """Where the group's data first has a number that is not finite."""
        own = self.data.member(group)
        for field in own.fields:
            column = own.columns[field.column]
            for row, *rest in np.argwhere(~np.isfinite(column))[:1].tolist():
                example = own.example_of(field, row)
                within = () if field.axis == EXAMPLES else (row - own.offsets[field.axis][example],)
                element = Element(field, (*within, *rest), column[(row, *rest)])
                if self._table is None:
                    return f"in example {example}, {element}"
                where = self._place(int(self.data.firsts[group]) + example, element)
                return f"in {where}, {_held(element)}"
        return None

    def first_impossible(self, group: int, terms: Sequence[Array]) -> str | None:
        """Where the node is first infinite, from its values in the group's examples."""
        for example, term in enumerate(terms):
            for place in np.argwhere(np.isinf(np.atleast_1d(term)))[:1].tolist():
                if self._table is None:
                    return f"example {example}"
                first = int(self.data.firsts[group])
                return self._table.describe_term(first + example, place[0], np.shape(term))
        return None

    def _place(self, example: int, element: Element) -> str:
        assert self._table is not None
        row = 0 if element.field.axis == EXAMPLES else element.place[0]
        return self._table.describe(element.field.name, example, row)


def _held(element: Element) -> str:
    value = "NaN" if np.isnan(element.value) else element.value
    return f"column {element.field.name!r} holds {value}"


def _needed(query: Query, data: Any) -> list[Field]:
    """The inputs that the query reads. Where any of several will do, one that the data has."""
    held = {*data} if isinstance(data, Mapping) else set()
    if is_frame(data):
        held = {*data.columns.get_level_values(0), *data.index.names}
    required = required_inputs(dict(query.graph.inputs), query.graph.roots)
    names = [x[0] for x in required if len(x) == 1]
    names += [max(x, key=held.__contains__) for x in required if set(x).isdisjoint(names)]
    return [query.schema.inputs[name] for name in dict.fromkeys(names)]


def _stacked(frames: list[Any]) -> Any:
    """One frame, with a level in its index for the frame that each row came from."""
    for number, frame in enumerate(frames):
        if not len(frame):
            raise InputError(f"the frame of group {number} has no rows. Leave it out.")
    stacked = import_pandas("fit").concat(frames, keys=range(len(frames)), join="inner")
    return stacked.rename_axis([_ITEM, *stacked.index.names[1:]])
