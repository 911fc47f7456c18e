"""The kernels that give an array margins for its windows, and those that add windows back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from graphc.ir.arrays import Contract
from graphc.ir.elementwise import maximum, minimum
from graphc.ir.leaves import constant
from graphc.ir.node import Node, Shape
from graphc.ir.sliding import OverlapAdd, Stencil
from graphc.llvm.plan.convolutions import Margined, Margins, margins
from graphc.llvm.plan.elements import Elements, Index, tapped
from graphc.llvm.plan.formulas import REDUCED_AXES, Buffer, plus
from graphc.llvm.plan.statements import Range, Store
from graphc.passes.convolutions import convolution


class Scheduler(Protocol):
    elements: Elements

    def buffer_for(self, node: Node, shape: Shape | None = None) -> Buffer: ...

    def each(self, shape: Shape, store: Callable[[Index], Store]) -> None: ...


def copy_with_margins(scheduler: Scheduler, node: Node, op: Margined) -> Buffer:
    buffer, (x,) = _zeros(scheduler, node, op.margins), node.operands
    scheduler.each(
        x.shape, lambda i: Store(buffer[_inside(i, op.margins)], scheduler.elements.at(x, i))
    )
    return buffer


def overlap_add(scheduler: Scheduler, node: Node, op: OverlapAdd, buffer: Buffer) -> None:
    """Windows that tile the result are simply copied. Others meet in a buffer with margins."""
    (windows,), widths = node.operands, margins(op, node.rank)
    collides = any(stencil.overlaps for stencil in op.stencils)
    is_tiled = all(stencil == Stencil(stencil.size, stencil.size) for stencil in op.stencils)
    total = buffer if is_tiled else _zeros(scheduler, node, widths)

    def add(index: Index) -> Store:
        value = scheduler.elements.at(windows, index)
        return Store(total[tapped(op, index, widths)], value, "sum" if collides else None, collides)

    scheduler.each(windows.shape, add)
    if not is_tiled:
        scheduler.each(node.shape, lambda i: Store(buffer[i], total[_inside(i, widths)]))


def without_margins(
    node: Node, index: Index, summed: Index, spans: tuple[Range, ...]
) -> tuple[Range, ...]:
    """The `spans` of a sum along the axes `summed`, less a convolution's taps in the margins.

    Those along its last axis of space stay, since the rows of a tile must take the same steps.
    """
    found, narrowed = convolution(node), dict(zip(REDUCED_AXES, spans, strict=False))
    if not found or not isinstance(node.op, Contract):
        return spans
    at = dict(zip(node.op.out + node.op.summed, [*index, *summed], strict=True))
    for i, (axis, stencil) in enumerate(list(found.sliding.along.items())[:-1]):
        size, stride, dilation, before, _ = stencil
        length = found.image.node.shape[axis]
        if stencil.has_margins and dilation == 1 < size and isinstance(length, int):
            first = before - at[found.space[i]] * stride
            taps = Range(maximum(first, 0), minimum(first + length, size), size)
            narrowed[at[found.taps[i]]] = taps
    return tuple(narrowed.values())


def _zeros(scheduler: Scheduler, node: Node, widths: Margins) -> Buffer:
    """With room for the node and these margins."""
    sizes = zip(node.shape, map(sum, widths), strict=True)
    shape = tuple(size + more if more else size for size, more in sizes)
    buffer = scheduler.buffer_for(node, shape)
    scheduler.each(shape, lambda i: Store(buffer[i], constant(0, node.dtype)))
    return buffer


def _inside(index: Index, widths: Margins) -> Index:
    return [plus(position, before) for position, (before, _) in zip(index, widths, strict=True)]
