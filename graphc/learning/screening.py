"""Index checks that data alone decides, made on the host before the first step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from graphc.errors import InputError
from graphc.ir import example
from graphc.ir.arrays import Broadcast, Reshape, Slice, Transpose, reduce, reshape
from graphc.ir.elementwise import cast
from graphc.ir.graph import walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import (
    EXAMPLES,
    Constant,
    Placeholder,
    as_node,
    axis_size,
    constant,
    iota,
)
from graphc.ir.node import Node
from graphc.ir.program import placeholders
from graphc.ir.rows import Gather
from graphc.learning.data import Dataset
from graphc.passes import Batcher
from graphc.passes.batch_control import CHILD_CHECK
from graphc.ragged import Ragged

_EXAMPLES_AT_ONCE = 4096
_SELECTIONS = Slice | Reshape | Transpose | Broadcast | Gather
_NOT_FROM_DATA = example.Carry | example.Children | example.Pool | example.Result


def out_of_range(check: example.Checked, number: int) -> str:
    return f"example {number}: {check.what} is out of range."


class Screen:
    """One check, whose indices are some of the elements of one column."""

    def __init__(self, checked: Node, column: str, regions: Sequence[Node]) -> None:
        assert isinstance(checked.op, example.Checked)
        self.checked = checked
        self._op = checked.op
        self.column = column
        self._regions = regions
        limit = checked.operands[1].op
        self._valid: range | None = None
        if isinstance(limit, Constant) and checked.op != CHILD_CHECK:
            self._valid = range(-int(limit.array) if checked.op.wrap else 0, int(limit.array))

    def apply(self, data: Dataset) -> None:
        column, valid = data.columns[self.column], self._valid
        if valid and (not column.size or valid.start <= column.min() <= column.max() < valid.stop):
            return
        interpreter, columns, sizes = self._exact
        for start in range(0, data.count, _EXAMPLES_AT_ONCE):
            examples = slice(start, min(start + _EXAMPLES_AT_ONCE, data.count))
            rows = {axis: data.rows_in(axis, examples) for axis in (EXAMPLES, *data.offsets)}
            given = {size: np.array(rows[a].stop - rows[a].start) for a, size in sizes.items()}
            for name, node in columns.items():
                assert isinstance(node.op, Placeholder) and node.op.axis is not None
                given[node] = np.asarray(data.columns[name][rows[node.op.axis]], node.dtype)
            for failed in np.flatnonzero(interpreter(given)[0])[:1]:
                raise InputError(self._complaint(data, start + int(failed)))

    @cached_property
    def _exact(self) -> tuple[Interpreter, dict[str, Node], dict[str, Node]]:
        """The check alone, batched: it sees just the elements that the model would use."""
        node = self.checked
        for region in self._regions:
            scope, over = region.operands[:2]
            if scope in node.free:
                length = over if isinstance(region.op, example.Scan) else as_node(over.shape[0])
                scan = example.Scan(0, False)(scope, length, reduce(node, "sum"))
                (node,) = example.results(scan)
        batcher = Batcher(axis_size(EXAMPLES), differentiable=False)
        batcher.rows(reduce(node, "sum"))
        fault = batcher.fault()
        assert fault is not None
        return Interpreter([fault]), placeholders([fault], "data"), placeholders([fault], "size")

    def _complaint(self, data: Dataset, number: int) -> str:
        field = next(field for field in data.fields if field.column == self.column)
        picked = data.pick(field, slice(number, number + 1))
        held = picked.values if isinstance(picked, Ragged) else picked[0]
        rule = ""
        if self._valid is not None:
            outside = held[(held < self._valid.start) | (held >= self._valid.stop)]
            held = outside[0] if len(outside) == 1 else outside
            rule = f", and the range is {self._valid.start} to {self._valid.stop - 1}"
        shown = " ".join(np.array2string(np.asarray(held), separator=", ", threshold=24).split())
        return f"{out_of_range(self._op, number)} Its {field.label} holds {shown}{rule}."


def find_screens(roots: Sequence[Node]) -> list[Screen]:
    """For specialized per-example nodes. A check that an example may never reach is left out."""
    nodes = walk(roots)
    regions = [node for node in nodes if isinstance(node.op, example.Scan | example.Fold)]
    certain = {region.operands[0] for region in regions if _is_from_data(region.operands[1])}
    for region in reversed(regions):
        if not region.free <= certain:
            certain.discard(region.operands[0])
    screens = []
    for node in nodes:
        if isinstance(node.op, example.Checked | example.Fold) and node.free <= certain:
            is_fold = isinstance(node.op, example.Fold)
            column = _source(node.operands[is_fold])
            checked = _children_check(node.operands[1]) if is_fold else node
            if column is not None and _is_from_data(checked):
                screens.append(Screen(checked, column, regions))
    return screens


def _children_check(children: Node) -> Node:
    row = reshape(iota(children.shape[0]), [children.shape[0], 1])
    wrong = (children < -1) | (children >= row)
    return CHILD_CHECK(cast(wrong, "int64"), constant(1, "int64"))


def _source(index: Node) -> str | None:
    """The column that `index` is a selection of, if it is one."""
    while isinstance(index.op, _SELECTIONS | example.Capture):
        index = index.operands[isinstance(index.op, example.Capture)]
    if isinstance(index.op, Placeholder) and index.op.role == "data":
        return index.op.name
    return None


def _is_from_data(root: Node) -> bool:
    def is_foreign(node: Node) -> bool:
        if isinstance(node.op, Placeholder):
            is_data = node.op.role in ("data", "size") and node is not example.NOISE_KEY
            return not (is_data and node.dtype == "int64")
        return isinstance(node.op, _NOT_FROM_DATA)

    return not any(map(is_foreign, walk([root], lambda x: () if is_foreign(x) else x.operands)))
