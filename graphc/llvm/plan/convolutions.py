"""Rewrites the ops on sliding windows into forms whose windows are only index arithmetic.

Guarantees that each `Unfold` with margins reads a `Margined`, that no `ReduceWindow` is left, and
that a transposed convolution has become a convolution.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graphc.ir.arrays import contract, reshape
from graphc.ir.graph import rewrite, walk
from graphc.ir.node import Dim, Node, Op, Type
from graphc.ir.sliding import OverlapAdd, ReduceWindow, Sliding, Stencil, Unfold
from graphc.passes.convolutions import Convolution, convolution, expose_convolutions

Margins: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Margined(Op):
    """`(x)`: a copy in a buffer that has zeros before and after each axis, for an `Unfold`."""

    margins: Margins

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


@dataclass(frozen=True)
class Flip(Op):
    """`(x)`, with some axes of fixed size reversed."""

    axes: tuple[int, ...]

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


def lower_windows(roots: Sequence[Node]) -> list[Node]:
    def rule(node: Node, operands: list[Node]) -> Node:
        node = node.with_operands(operands)
        if isinstance(node.op, ReduceWindow):
            unfold, total = node.op.parts(node.rank)
            return total(unfold(*operands))
        found = convolution(node) if isinstance(node.op, OverlapAdd) else None
        return _by_phases(found) if found else node

    def with_margins(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Unfold) and any(s.has_margins for s in node.op.stencils):
            operands = [Margined(margins(node.op, operands[0].rank))(*operands)]
        return node.with_operands(operands)

    if not any(isinstance(node.op, Sliding) for node in walk(roots)):
        return list(roots)
    return rewrite(rewrite(expose_convolutions(roots), rule), with_margins)


def margins(op: Sliding, rank: int) -> Margins:
    """For each axis: how far the windows reach beyond its start and its end."""
    stencils = (op.along.get(axis, Stencil(1)) for axis in range(rank))
    return tuple((max(s.before, 0), max(s.after, 0)) for s in stencils)


def _by_phases(x: Convolution) -> Node:
    """A transposed convolution as one that gathers, so that its sums stay in registers.

    With a stride of `s`, every `s`th element of the result, a phase, has every `s`th tap. So all
    phases are one convolution with the flipped taps, and are then interleaved.
    """
    (image, own), (kernel, labels) = x.image, x.kernel
    stencils = [
        _split(s, image.shape[own.index(a)])
        for a, s in zip(x.space, x.sliding.stencils, strict=True)
    ]
    on_image, on_kernel, interleaving = zip(*stencils, strict=True)
    tap_axes = tuple(map(labels.index, x.taps))
    taps = Flip(tap_axes)(Unfold(tap_axes, on_kernel)(kernel))
    windows = Unfold(tuple(map(own.index, x.space)), on_image)(image)
    phases = tuple(range(-len(x.taps), 0))
    product = contract(windows, own + x.taps, taps, labels + phases, x.out + phases)
    if all(stencil == Stencil(1) for stencil in interleaving):
        return reshape(product, product.shape[: len(x.out)])
    return replace(x.sliding, stencils=interleaving)(product)


def _split(stencil: Stencil, length: Dim) -> tuple[Stencil, Stencil, Stencil]:
    """The windows of the image, the kernel's taps by phase, and the places of the phases."""
    size, stride, dilation, before, after = stencil
    common = math.gcd(stride, dilation)
    phases = min(stride // common, size)
    taps, step = -(-size // phases), dilation // common
    missing, reach = taps * phases - size, (taps - 1) * step
    after += missing * dilation
    # Positions whose every phase falls into a margin are not computed.
    first, last = (max(-(-(n - (phases - 1) * dilation) // stride), 0) for n in (before, after))
    if isinstance(length, int) and first + last >= length + reach:
        first = last = 0
    return (
        Stencil(taps, 1, step, reach - first, reach - last),
        Stencil(phases, phases, after=missing),
        Stencil(phases, stride, dilation, before - first * stride, after - last * stride),
    )
