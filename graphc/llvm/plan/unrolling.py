"""Writes out a loop's body for one of its rows, as a formula for every element.

The rows of a round never meet, so a round of many rows does what a round of each in turn would. For
one row all sizes in a small body are fixed, and its arrays become NumPy arrays of formulas.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphc.ir.arrays import (
    Broadcast,
    Concat,
    Contract,
    Reduce,
    Reduction,
    Reshape,
    Slice,
    Transpose,
    fixed_size,
    identity,
)
from graphc.ir.elementwise import Cast, Elementwise, is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Iota, constant
from graphc.ir.loops import Live, Round, Table, round_rows, takes_one_row
from graphc.ir.node import Array, Dim, DType, Node, Op
from graphc.ir.program import Fma
from graphc.ir.rows import Gather, Offsets, Owners, Scatter
from graphc.llvm.plan.elements import Elements
from graphc.llvm.plan.formulas import AXES, ZERO, Repack, known
from graphc.llvm.plan.sums import summed_dims

ROW, LANE = AXES[:2]
"""The row whose body it is, and the position along a last axis that is kept as a vector."""
_MOST_TERMS = 2000
"""In all of a body's arrays and sums. No larger body could stay in registers."""
_ALONG_LANES = Elementwise | Cast | Fma | Broadcast | Gather

Place = tuple[int, ...]


class UnsuitableError(Exception):
    """The body is too large, has sizes that vary, or holds a loop."""


def _numbers(values: Sequence[int]) -> list[Node]:
    return [constant(value, "int64") for value in values]


def _array(shape: Sequence[int], element: Callable[[Place], Node]) -> Array:
    return np.array([element(place) for place in np.ndindex(*shape)], object).reshape(shape)


def _apply(op: Op, *operands: Node) -> Node:
    """Constants are folded, which settles most sizes and indices."""
    arrays = [x.op.array for x in operands if isinstance(x.op, Constant)]
    if op == Elementwise("where") and isinstance(operands[0].op, Constant):
        return operands[1 if arrays[0] else 2]
    if len(arrays) < len(operands) or isinstance(op, Fma):
        return op(*operands)
    with np.errstate(all="ignore"):
        return constant(op.evaluate(*arrays), op(*operands).dtype)


def _where(condition: Node, a: Node, b: Node) -> Node:
    return _apply(Elementwise("where"), condition, a, b)


def _equals(index: Node, row: int) -> Node:
    return _apply(Elementwise("eq"), index, constant(row, "int64"))


def _total(kind: Reduction, dtype: DType, terms: Sequence[Node]) -> Node:
    name = {"sum": "or" if dtype == "bool" else "add", "max": "maximum", "min": "minimum"}[kind]
    return reduce(lambda a, b: _apply(Elementwise(name), a, b), terms)


def _is_of_branch(size: Node) -> bool:
    """Whether it counts the rows that take a branch."""
    if not isinstance(size.op, Gather) or not isinstance(size.operands[0].op, Offsets):
        return False
    counts = size.operands[0].operands[0]
    while isinstance(counts.op, Gather | Broadcast | Reshape):
        counts = counts.operands[0]
    return isinstance(counts.op, Cast) and counts.operands[0].dtype == "bool"


class Unrolled:
    """Each node's formulas. A branch is always computed, and what it sends out is masked.

    A last axis of size `width` is not written out: it has one formula, in terms of `LANE`.
    """

    def __init__(self, binder: Node, elements: Elements, width: int = 0) -> None:
        self._binder, self._elements, self._width, self._terms = binder, elements, width, 0
        rows = round_rows(binder) if isinstance(binder.op, Round) else Live()(binder)
        one = constant(1, "int64")
        self._known = {
            rows: _array([1], lambda _: ROW),
            rows.operands[-1]: _array([], lambda _: one),
        }
        if isinstance(binder.op, Round) and takes_one_row(binder):
            self._known[binder] = _array([], lambda _: ROW)

    def __getitem__(self, root: Node) -> Array:
        for node in walk([root], self._sources):
            if node not in self._known:
                self._known[node] = self._unrolled(node)
        return self._known[root]

    def _is_in_memory(self, node: Node) -> bool:
        return self._binder not in node.free or isinstance(node.op, Table)

    def _sources(self, node: Node) -> Sequence[Node]:
        if node in self._known or self._is_in_memory(node):
            return ()
        if node.op.region or node.op.binder:
            raise UnsuitableError
        looks_up = isinstance(node.op, Gather) and self._is_in_memory(node.operands[0])
        return node.operands[looks_up:]

    def _has_lanes(self, node: Node) -> bool:
        return node.shape[-1:] == (self._width,)

    def _masks(self, dims: Sequence[Dim]) -> list[Node]:
        """For each of these axes that is a branch's, whether the branch is taken."""
        sizes = [self[dim].item() for dim in dims if isinstance(dim, Node)]
        return [size > 0 for size in sizes if not known(size)]

    def _size(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if is_a(dim, "mul") or is_a(dim, "add"):
            return (math.prod if is_a(dim, "mul") else sum)(map(self._size, dim.operands))
        if (size := 1 if _is_of_branch(dim) else known(self[dim].item())) is None:
            raise UnsuitableError
        return size

    def _shape(self, node: Node) -> list[int]:
        shape = [self._size(dim) for dim in node.shape]
        return [*shape[:-1], 1] if self._has_lanes(node) else shape

    def _index(self, node: Node, place: Place) -> list[Node]:
        """Of an element of `node`, along its last axes."""
        return [*_numbers(place[:-1]), LANE] if place and self._has_lanes(node) else _numbers(place)

    def sent(self, scatter: Node) -> Iterator[tuple[list[Node], Node]]:
        """The index and the value of each element that a `Scatter` sends."""
        assert isinstance(scatter.op, Scatter)
        values, rows, _ = scatter.operands
        nothing = constant(identity(scatter.op.kind, values.dtype), values.dtype)
        masks = self._masks(values.shape)
        for place, value in np.ndenumerate(self[values]):
            row: Any = self[rows][place[: rows.rank]]
            index = [row, *self._index(values, place[rows.rank :])]
            yield index, _where(masks[0], value, nothing) if masks else value

    def elements(self, node: Node) -> Iterator[tuple[list[Node], Node]]:
        """The index and the value of each element of a node."""
        return ((self._index(node, place), x) for place, x in np.ndenumerate(self[node]))

    def _unrolled(self, node: Node) -> Array:
        op, shape = node.op, self._shape(node)
        summed = summed_dims(node) if isinstance(op, Reduce | Contract) else []
        self._terms += math.prod(shape) * fixed_size(summed)
        if self._terms > _MOST_TERMS or 0 in shape:
            raise UnsuitableError
        if isinstance(op, Constant) and not self._has_lanes(node):
            return _array(shape, lambda place: constant(op.array[place], node.dtype))
        if self._is_in_memory(node):
            return _array(shape, lambda place: self._elements.at(node, self._index(node, place)))
        if isinstance(op, Gather) and self._is_in_memory(node.operands[0]):
            return self._looked_up(node, shape)
        crosses_lanes = not isinstance(op, _ALONG_LANES) or isinstance(op, Gather)
        if crosses_lanes and any(map(self._has_lanes, [node, *node.operands])):
            raise UnsuitableError
        if self._masks(summed):
            raise UnsuitableError
        return self._computed(node, shape, [self._known[x] for x in node.operands])

    def _looked_up(self, node: Node, shape: list[int]) -> Array:
        x, rows = node.operands
        if self._has_lanes(rows) and x.rank > 1:
            raise UnsuitableError

        def element(place: Place) -> Node:
            row = self[rows][place[: rows.rank]]
            return self._elements.at(x, [row, *self._index(node, place[rows.rank :])])

        return _array(shape, element)

    def _computed(self, node: Node, shape: list[int], arrays: list[Array]) -> Array:
        op, x = node.op, arrays[0]
        match op:
            case Elementwise() | Cast() | Fma():
                spread = np.broadcast_arrays(*arrays)
                return _array(shape, lambda place: _apply(op, *(a[place] for a in spread)))
            case Broadcast() | Repack():
                return np.broadcast_to(x, shape)
            case Reshape():
                return x.reshape(shape)
            case Transpose() | Slice() | Concat():
                return op.evaluate(*arrays)
            case Iota():
                return np.array(_numbers(range(shape[0])), object)
            case Offsets() if x.shape == (1,):
                return np.array([ZERO, x.item()], object)
            case Owners() if x.shape == (2,):
                return _array(shape, lambda _: ZERO)
            case Reduce():
                terms = np.moveaxis(x, op.axes, range(-len(op.axes), 0)).reshape(*shape, -1)
                return _array(shape, lambda place: _total(op.kind, node.dtype, terms[place]))
            case Contract():
                return _array(shape, lambda place: _dot(op, x, arrays[1], place))
            case Gather():
                rank = arrays[1].ndim
                return _array(shape, lambda i: _chosen(x.T[i[rank:][::-1]], arrays[1][i[:rank]]))
            case Scatter():
                return self._scattered(node, op.kind, shape)
        raise UnsuitableError

    def _scattered(self, node: Node, kind: Reduction, shape: list[int]) -> Array:
        nothing, sent = constant(identity(kind, node.dtype), node.dtype), list(self.sent(node))

        def element(place: Place) -> Node:
            column = _numbers(place[1:])
            terms = [
                _where(_equals(i[0], place[0]), x, nothing) for i, x in sent if i[1:] == column
            ]
            return _total(kind, node.dtype, [nothing, *(x for x in terms if x is not nothing)])

        return _array(shape, element)


def _chosen(options: Array, index: Node) -> Node:
    result: Node = options[0]
    for row in range(1, len(options)):
        result = _where(_equals(index, row), options[row], result)
    return result


def _dot(op: Contract, a: Any, b: Any, place: Place) -> Node:
    sizes = dict(zip(op.left, a.shape, strict=True))
    total = None
    for summed in np.ndindex(*(sizes[label] for label in op.summed)):
        at = dict(zip(op.out + op.summed, place + summed, strict=True))
        x, y = (z[tuple(map(at.get, labels))] for z, labels in ((a, op.left), (b, op.right)))
        total = Fma()(x, y, total) if total else x * y
    assert isinstance(total, Node)
    return total
