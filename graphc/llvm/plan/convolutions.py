"""Rewrites the ops on sliding windows into forms whose windows are only index arithmetic.

Guarantees that each `Unfold` with margins reads a `Margined`, that no `ReduceWindow` is left, and
that a transposed convolution has become a convolution.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from graphc.ir.arrays import concat, contract, reshape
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
        if isinstance(node.op, Unfold):
            return node.with_operands([_margined(node.op, *operands)])
        return node.with_operands(operands)

    if not any(isinstance(node.op, Sliding) for node in walk(roots)):
        return list(roots)
    return rewrite(rewrite(expose_convolutions(roots), rule), with_margins)


def margins(op: Sliding, rank: int) -> Margins:
    """For each axis: how far the windows reach beyond its start and its end."""
    stencils = (op.along.get(axis, Stencil(1)) for axis in range(rank))
    return tuple((max(s.before, 0), max(s.after, 0)) for s in stencils)


def _margined(op: Unfold, x: Node) -> Node:
    """What these windows read for `x`."""
    if isinstance(x.op, Margined) or not any(stencil.has_margins for stencil in op.stencils):
        return x
    return Margined(margins(op, x.rank))(x)


class _Phases(NamedTuple):
    """Along one axis, the phases of a stride that have equally many taps."""

    on_image: Stencil
    on_kernel: Stencil


def _by_phases(x: Convolution) -> Node:
    """A transposed convolution as one that gathers, so that its sums stay in registers.

    With a stride of `s`, every `s`th element of the result, a phase, has every `s`th tap. So phases
    with equally many taps are one convolution with those flipped. All are then interleaved.
    """
    (image, own), (kernel, labels) = x.image, x.kernel
    space, tap_axes = tuple(map(own.index, x.space)), tuple(map(labels.index, x.taps))
    lengths, phases = (image.shape[axis] for axis in space), tuple(range(-len(space), 0))
    groups, interleaving = zip(*map(_split, x.sliding.stencils, lengths), strict=True)
    image = _margined(Unfold(space, tuple(most.on_image for most, *_ in groups)), image)  # for all

    def product(*chosen: _Phases) -> Node:
        if (axis := len(chosen)) < len(space):
            return concat([product(*chosen, group) for group in groups[axis]], len(x.out) + axis)
        on_image, on_kernel = zip(*chosen, strict=True)
        windows = Unfold(space, on_image)(image)
        taps = Flip(tap_axes)(Unfold(tap_axes, on_kernel)(kernel))
        return contract(windows, own + x.taps, taps, labels + phases, x.out + phases)

    result = product()
    if all(stencil == Stencil(1) for stencil in interleaving):
        return reshape(result, result.shape[: len(x.out)])
    return replace(x.sliding, stencils=interleaving)(result)


def _split(stencil: Stencil, length: Dim) -> tuple[list[_Phases], Stencil]:
    """The phases, and their places in the result.

    The last ones may have a tap less. A zero in its place would waste work, and spread a NaN.
    """
    size, stride, dilation, before, after = stencil
    common = math.gcd(stride, dilation)
    phases = min(stride // common, size)
    taps, step = -(-size // phases), dilation // common
    short, reach = taps * phases - size, (taps - 1) * step
    after += short * dilation
    # Positions whose every phase falls into a margin are not computed.
    first, last = (max(-(-(n - (phases - 1) * dilation) // stride), 0) for n in (before, after))
    if isinstance(length, int) and first + last >= length + reach:
        first = last = 0

    def group(start: int, stop: int, taps: int) -> _Phases:
        on_image = Stencil(taps, 1, step, (taps - 1) * step - first, reach - last)
        return _Phases(on_image, Stencil(stop - start, phases, before=-start))

    bounds = (0, phases - short, taps), (phases - short, phases, taps - 1)
    places = Stencil(phases, stride, dilation, before - first * stride, after - last * stride)
    return [group(*x) for x in bounds[: 1 + bool(short)]], places
