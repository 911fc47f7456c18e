"""Kernels that treat the flat pairs of two ragged axes as one matrix for each example.

Pair by pair, a product looks up both of its factors for every term, and a sum into the second axis
collides. Example by example, both are plain matrix products, with tiles and threads like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from graphc.ir.arrays import Contract, Reduce, Reduction, fixed_size
from graphc.ir.elementwise import is_a
from graphc.ir.node import Dim, Node, is_float
from graphc.ir.rows import PairCount, Scatter, places_of_pairs
from graphc.llvm.plan.elements import Elements
from graphc.llvm.plan.formulas import AXES, REDUCED_AXES, Buffer, Total, axes_for, plus
from graphc.llvm.plan.sizes import ROWS_PER_EXAMPLE
from graphc.llvm.plan.statements import EXAMPLE, Kernel, Range, Store
from graphc.llvm.plan.sums import summed_dims

Ranges = Callable[[Sequence[Dim]], tuple[Range, ...]]

_WIDE = 8
"""With fewer terms for each pair, short examples would lose more to their edges than is saved."""


class _Matrix:
    """One example's pairs. `row` and `column` are the kernel's axes that run along them."""

    def __init__(self, pairs: Node, elements: Elements, row: Node, column: Node) -> None:
        def span(starts: Node) -> tuple[Node, Range]:
            first, stop = (elements.at(starts, [plus(EXAMPLE, end)]) for end in (0, 1))
            return first, Range(0, stop - first, ROWS_PER_EXAMPLE, is_bounded=False)

        pair_starts, examples, column_starts = pairs.operands
        (top, self.rows), (left, self.columns) = span(examples.operands[0]), span(column_starts)
        rows, columns = places_of_pairs(pairs)
        self.row, self.column = top + row, left + column
        self.pair = elements.at(pair_starts, [top]) + row * self.columns.stop + column
        self.elements = elements.given(
            {
                (rows, (self.pair,)): self.row,
                (columns, (self.pair,)): self.column,
                (examples, (self.row,)): EXAMPLE,
            }
        )


def by_example(node: Node, buffer: Buffer, elements: Elements, ranges: Ranges) -> Kernel | None:
    """The kernel of a reduction to pairs or from them, where it gains from their matrices."""
    if not isinstance(node.op, Reduce | Contract | Scatter) or not is_float(node.dtype):
        return None
    on_pairs = node.operands[0] if isinstance(node.op, Scatter) else node
    pairs = on_pairs.shape[0] if on_pairs.shape else 1
    if isinstance(pairs, int) or not isinstance(pairs.op, PairCount):
        return None
    build = _from_pairs if isinstance(node.op, Scatter) else _to_pairs
    if (kernel := build(node, buffer, pairs, elements, ranges)) is None:
        return None
    examples = ranges(pairs.operands[2].operands[0].shape) or (Range(0, 1, 1),)
    return Kernel(examples + kernel.domain + ranges(node.shape[1:]), kernel.reduced, kernel.stores)


def _to_pairs(
    node: Node, buffer: Buffer, pairs: Node, elements: Elements, ranges: Ranges
) -> Kernel | None:
    """Such as attention's scores. Several heads fill the vectors as they are."""
    dims = summed_dims(node)
    if fixed_size(dims) < _WIDE or fixed_size(node.shape) != 1:
        return None
    matrix = _Matrix(pairs, elements, AXES[1], AXES[2])
    index = [matrix.pair, *axes_for(node.shape[1:])]
    terms = matrix.elements.terms(node, index, axes_for(tuple(dims), REDUCED_AXES))
    total = _total(node.op.kind if isinstance(node.op, Reduce) else "dot", *terms)
    return Kernel((matrix.rows, matrix.columns), ranges(dims), [Store(buffer[index], total)])


def _from_pairs(
    node: Node, buffer: Buffer, pairs: Node, elements: Elements, ranges: Ranges
) -> Kernel | None:
    assert isinstance(node.op, Scatter)
    values, places, _ = node.operands
    rows, columns = places_of_pairs(pairs)
    if places is columns:
        matrix = _Matrix(pairs, elements, REDUCED_AXES[0], AXES[1])
        place, kept, summed = matrix.column, matrix.columns, matrix.rows
    elif places is rows and fixed_size(node.shape) >= _WIDE:
        matrix = _Matrix(pairs, elements, AXES[1], REDUCED_AXES[0])
        place, kept, summed = matrix.row, matrix.rows, matrix.columns
    else:
        return None
    inner = axes_for(node.shape[1:], AXES[2:])
    total = _total(node.op.kind, matrix.elements.at(values, [matrix.pair, *inner]))
    return Kernel((kept,), (summed,), [Store(buffer[[place, *inner]], total)])


def _total(kind: Reduction | Literal["dot"], *terms: Node) -> Node:
    """Batching has taken a product apart into its terms and their sum."""
    is_product = kind == "sum" and is_a(terms[0], "mul")
    return Total("dot")(*terms[0].operands) if is_product else Total(kind)(*terms)
