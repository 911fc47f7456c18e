"""From nodes to formulas: fusion by substituting indices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.ir.arrays import Broadcast, Contract, Reduce, Reshape, Slice, Transpose
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.leaves import Constant, Iota, as_node, constant
from graphc.ir.node import Dim, Node
from graphc.ir.program import Fma
from graphc.ir.rows import Gather, PairCount, Window
from graphc.ir.sliding import Sliding, Unfold
from graphc.llvm.plan.convolutions import Flip, Margined, Margins, margins
from graphc.llvm.plan.formulas import ZERO, Buffer, Load, Repack, axes_for, plus, row_major, times
from graphc.llvm.plan.inlining import keeps_long_axes, keeps_rows
from graphc.llvm.plan.sums import summed_dims

Index = Sequence[Node]


class Elements:
    """Writes the formula for one element of a node, down to loads of the nodes that are stored."""

    def __init__(self) -> None:
        self.buffers: dict[Node, Buffer] = {}
        self.known: dict[tuple[Node, tuple[Node, ...]], Node] = {}

    def at(self, node: Node, index: Index = ()) -> Node:
        key = (node, tuple(index))
        if key not in self.known:
            buffer = self.buffers.get(node)
            self.known[key] = buffer[index] if buffer else self.computed(node, index)
        return self.known[key]

    def given(self, known: Mapping[tuple[Node, tuple[Node, ...]], Node]) -> Elements:
        """For a kernel in which these elements of index arrays need no loading."""
        within = Elements()
        within.buffers, within.known = self.buffers, dict(known)
        return within

    def size(self, dim: Dim) -> Dim:
        return dim if isinstance(dim, int) else self.at(dim)

    def computed(self, node: Node, index: Index) -> Node:
        op, operands = node.op, node.operands
        match op:
            case Constant():
                return constant(op.array.reshape(()), op.dtype)
            case Iota():
                return index[0]
            case Window():
                return plus(index[0], self.at(operands[0], [self.at(operands[1])]))
            case PairCount():
                return self.at(operands[0], [self.at(as_node(operands[1].shape[0]))])
            case Elementwise() | Cast() | Fma():
                return op(*(self.broadcast(operand, index) for operand in operands))
            case Broadcast() | Repack():
                return self.broadcast(operands[0], index)
            case Reshape() if keeps_long_axes(node):
                long = [i for i, dim in zip(index, node.shape, strict=True) if dim != 1]
                return self.at(operands[0], axes_for(operands[0].shape, long))
            case Reshape():
                buffer = self.buffers[operands[0]]
                last = (buffer.padded_shape if keeps_rows(node) else node.shape)[-1:]
                return Load(buffer)(row_major(index, node.shape[:-1] + last))
            case Transpose():
                return self.at(operands[0], [index[op.axes.index(a)] for a in range(node.rank)])
            case Slice():
                return self.at(operands[0], shifted(index, op.axis, op.start))
            case Unfold():
                (x,) = operands
                widths = x.op.margins if isinstance(x.op, Margined) else margins(op, x.rank)
                return self.at(x, tapped(op, index, widths))
            case Flip():
                sizes = enumerate(zip(index, node.shape, strict=True))
                flipped = [plus(times(i, -1), n - 1) if a in op.axes else i for a, (i, n) in sizes]
                return self.at(operands[0], flipped)
            case Gather():
                x, rows = operands
                return self.at(x, [self.at(rows, index[: rows.rank]), *index[rows.rank :]])
            case Contract():
                (depth,) = summed_dims(node)
                assert isinstance(depth, int)
                pairs = [self.terms(node, index, [constant(k, "int64")]) for k in range(depth)]
                total = pairs[0][0] * pairs[0][1]
                for a, b in pairs[1:]:
                    total = Fma()(a, b, total)
                return total
        raise NotImplementedError(f"no lowering of {op.label}")

    def broadcast(self, node: Node, index: Index) -> Node:
        own = zip(index[len(index) - node.rank :], node.shape, strict=True)
        return self.at(node, [ZERO if dim == 1 else position for position, dim in own])

    def terms(self, node: Node, index: Index, summed: Index) -> list[Node]:
        """What a reduction takes in at one position: a value, or the two factors of a product."""
        op = node.op
        if isinstance(op, Contract):
            position = dict(zip(op.out + op.summed, [*index, *summed], strict=True))
            sides = zip(node.operands, (op.left, op.right), strict=True)
            return [self.at(x, [position[label] for label in labels]) for x, labels in sides]
        assert isinstance(op, Reduce)
        kept, dropped, (x,) = iter(index), iter(summed), node.operands
        return [self.at(x, [next(dropped if a in op.axes else kept) for a in range(x.rank)])]


def shifted(index: Index, axis: int, amount: int) -> list[Node]:
    return [plus(position, amount if i == axis else 0) for i, position in enumerate(index)]


def tapped(op: Sliding, index: Index, widths: Margins) -> list[Node]:
    """The element that a window's tap stands for, in an array that includes these margins."""
    element, taps = list(index[: -len(op.axes)]), index[-len(op.axes) :]
    for tap, (axis, stencil) in zip(taps, op.along.items(), strict=True):
        start = plus(times(element[axis], stencil.stride), widths[axis][0] - stencil.before)
        element[axis] = plus(start, times(tap, stencil.dilation))
    return element
