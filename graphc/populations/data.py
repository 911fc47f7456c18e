"""A population's data once it is checked: what members share, and what each has of its own."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.data.dataset import Dataset
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.populations.members import collapsed
from graphc.ragged import lengths_of, offsets_of, rows_of


class MemberData(Dataset):
    """The examples of all members, end to end, or if all have the same, those examples once.

    `shared` has the columns, and the lengths along ragged axes, that are the same for all members.
    Where only some columns are shared, this dataset itself holds just the others.
    """

    def __init__(self, pooled: Dataset, shared: Dataset, counts: Array) -> None:
        super().__init__(pooled.count)
        self.fields, self.columns, self.offsets = pooled.fields, pooled.columns, pooled.offsets
        self.shared = shared
        self.firsts = offsets_of(counts)[:-1]
        """Each member's first example, or one 0 for all."""
        self.counts = collapsed(counts)
        """Each member's number of examples, or one for all."""

    def member(self, number: int) -> Dataset:
        """One member's examples, not copied."""
        first, count = (int(x[number % len(x)]) for x in (self.firsts, self.counts))
        data, examples = Dataset(count), slice(first, first + count)
        data.fields = self.fields
        for axis, offsets in self.offsets.items():
            data.add_axis(axis, rows_of(offsets, examples)[0])
        for field in self.fields:
            if (column := self.shared.columns.get(field.column)) is None:
                column = self.columns[field.column][self.rows_in(field.axis, examples)]
            data.columns[field.column] = column
        return data

    def rows_by_member(self, axis: str) -> Array:
        """Each member's number of rows along an axis, or one for all."""
        if axis == EXAMPLES:
            return self.counts
        return lengths_of(self.offsets[axis][np.append(self.firsts, self.count)])


def with_common_lengths(pooled: Dataset, columns: Mapping[str, Array], counts: Array) -> MemberData:
    """`columns` are the shared ones. Lengths that agree need no padding in a backend's lanes."""
    shared = Dataset(int(counts[0]))
    shared.columns.update(columns)
    for axis in pooled.offsets if len(collapsed(counts)) == 1 else ():
        lengths = pooled.lengths(axis).reshape(len(counts), shared.count)
        if (lengths == lengths[0]).all():
            shared.add_axis(axis, offsets_of(lengths[0]))
    with np.errstate(over="ignore"):  # every block reads these, so they are converted only once
        for field in pooled.fields:
            if field.column not in columns:
                own = pooled.columns[field.column]
                pooled.columns[field.column] = np.ascontiguousarray(own, field.dtype)
    return MemberData(pooled, shared, counts)
