"""Formulas: scalar nodes that say how one element of a kernel's result is computed.

They reuse the IR's constants and elementwise ops, and add loop axes, loads and totals. Because
nodes are interned, a formula's `free` set is the axes that it varies along.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from graphc.ir.arrays import Reduction, fixed_size
from graphc.ir.elementwise import is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, constant, numpy_dtype
from graphc.ir.node import Dim, DType, Node, Op, Shape, Type


class Panels(NamedTuple):
    """A matrix cut along `axis` into strips `width` wide, each stored whole, `axis` innermost.

    In a stack of matrices, each is cut on its own.
    """

    axis: int
    width: int


@dataclass(frozen=True)
class Repack(Op):
    """`(x)`: a copy in panels, or with none, in rows."""

    panels: Panels | None

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


@dataclass(eq=False)
class Buffer:
    """An array in memory. Only its first size may be a run-time value, and that is a formula."""

    name: str
    dtype: DType
    shape: Shape
    panels: Panels | None = None
    padding: int = 0
    """Unused elements after each run along the innermost axis. Panels bring their own."""
    by_columns: bool = False
    """Whether rows are adjacent, so that each element of a row lies in a column of its own."""
    is_often_zero: bool = False
    is_streamed: bool = False
    """Whether it is a step's part of the data, which is in no cache yet."""

    @property
    def innermost(self) -> int | None:
        """The axis along which elements are adjacent."""
        if self.by_columns:
            return 0
        long = [axis for axis, dim in enumerate(self.shape) if dim != 1]
        return self.panels.axis if self.panels else max(long, default=None)

    @property
    def padded_shape(self) -> Shape:
        def padded(size: int) -> int:
            return size + (-size % self.panels.width if self.panels else self.padding)

        return tuple(
            padded(dim) if axis == self.innermost and isinstance(dim, int) else dim
            for axis, dim in enumerate(self.shape)
        )

    @property
    def layout(self) -> Hashable:
        """All that a kernel's code depends on, besides the offsets of its elements."""
        sizes = (dim for dim in self.shape if isinstance(dim, int))
        flags = self.by_columns, self.is_often_zero, self.is_streamed
        return self.panels, self.padding, *flags, *sizes

    def spare_after(self, count: int) -> int:
        """How many unused elements follow `count` adjacent ones: none, unless they are a run."""
        axis = self.innermost
        if axis is None or self.shape[axis] != count:
            return 0
        return fixed_size([self.padded_shape[axis]]) - count

    @property
    def row_bytes(self) -> int:
        """Its size, or where its rows are counted at run time, the size of one."""
        sizes = [dim if isinstance(dim, Node) else max(dim, 1) for dim in self.padded_shape]
        return fixed_size(sizes) * numpy_dtype(self.dtype).itemsize

    @property
    def rows(self) -> Node | None:
        return next((dim for dim in self.shape[:1] if isinstance(dim, Node)), None)

    def __getitem__(self, index: Sequence[Node]) -> Node:
        if self.by_columns:
            column = row_major(index[1:], self.shape[1:])
            return Load(self)(plus(index[0], times(column, self.shape[0])))
        if self.panels is None:
            return Load(self)(row_major(index, self.padded_shape))
        axis, width = self.panels
        across, panels = index[axis], -(-fixed_size([self.shape[axis]]) // width)
        others = [(index[i], size) for i, size in enumerate(self.shape) if i != axis]
        if panels > 1:
            others.insert(min(axis, len(others) - 1), (Panel(width)(across), panels))
            across = InPanel(width)(across)
        row = ZERO
        for position, size in others:
            row = plus(times(row, size), position)
        return Load(self)(plus(times(row, width), across))


@dataclass(frozen=True)
class _Index(Op):
    def infer(self, *operands: Node) -> Type:
        return Type("int64", ())


@dataclass(frozen=True)
class Axis(_Index):
    """A kernel's position along an axis of its result, or one that it reduces."""

    binder: ClassVar[bool] = True
    number: int
    reduced: bool = False


@dataclass(frozen=True)
class Panel(_Index):
    """`index // width`."""

    width: int


@dataclass(frozen=True)
class InPanel(_Index):
    """`index % width`."""

    width: int


@dataclass(frozen=True)
class Load(Op):
    """`(offset)`: one element of a buffer."""

    buffer: Buffer

    def infer(self, *operands: Node) -> Type:
        return Type(self.buffer.dtype, ())


@dataclass(frozen=True)
class Total(Op):
    """A reduction of one term, or the dot product of two, over the kernel's reduced axes."""

    kind: Reduction | Literal["dot"]

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


ZERO = constant(0, "int64")
AXES = [Axis(number)() for number in range(64)]
REDUCED_AXES = [Axis(number, reduced=True)() for number in range(64)]


def known(formula: Dim) -> int | None:
    if isinstance(formula, int):
        return formula
    return int(formula.op.array) if isinstance(formula.op, Constant) else None


def plus(a: Node, b: Dim) -> Node:
    left, right = known(a), known(b)
    if left is not None and right is not None:
        return constant(left + right, "int64")
    return a if right == 0 else b if left == 0 and isinstance(b, Node) else a + b


def times(a: Node, b: Dim) -> Node:
    left, right = known(a), known(b)
    if left is not None and right is not None:
        return constant(left * right, "int64")
    return a if right == 1 or left == 0 else a * b


def row_major(index: Sequence[Node], shape: Shape) -> Node:
    offset = ZERO
    for axis, position in enumerate(index):
        offset = plus(offset, times(position, fixed_size(shape[axis + 1 :])))
    return offset


def axes_for(shape: Shape, axes: Iterable[Node] = AXES) -> list[Node]:
    """An index that covers `shape`. An axis of size 1 needs no loop."""
    unused = iter(axes)
    return [ZERO if dim == 1 else next(unused) for dim in shape]


def stride(offset: Node, axis: Node, lanes: int) -> int | None:
    """How far `offset` moves with each lane of an aligned vector along `axis`, if evenly."""
    if axis not in offset.free:
        return 0
    if offset is axis:
        return 1
    if isinstance(offset.op, Panel | InPanel):
        stays_inside = offset.operands[0] is axis and offset.op.width % lanes == 0
        return int(isinstance(offset.op, InPanel)) if stays_inside else None
    if not any(is_a(offset, name) for name in ("add", "sub", "mul")):
        return None
    a, b = (stride(operand, axis, lanes) for operand in offset.operands)
    if is_a(offset, "mul") and (a, b) != (0, 0):
        factor = known(offset.operands[1])
        return None if a is None or factor is None else a * factor
    return None if a is None or b is None else a + b if is_a(offset, "add") else a - b


def buffer_of(load: Node) -> Buffer:
    assert isinstance(load.op, Load)
    return load.op.buffer


def loads(formulas: Iterable[Node]) -> list[Node]:
    return [node for node in walk(formulas) if isinstance(node.op, Load)]


def computed(formulas: Iterable[Node]) -> list[Node]:
    """The nodes of formulas, without the insides of their addresses and totals."""
    return walk(formulas, lambda x: () if isinstance(x.op, Load | Total) else x.operands)
