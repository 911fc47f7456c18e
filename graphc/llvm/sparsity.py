"""Plans a second way through a product, which skips the zeros of one factor.

About half of what passes a ReLU is zero, forward and backward, and so is much of many inputs. Which
way is taken is decided at run time, from a sample of that factor.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphc.ir.arrays import Broadcast, Concat, Reshape, Slice, Transpose, filled_with
from graphc.ir.elementwise import Cast, is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Node, is_float
from graphc.ir.rows import Gather
from graphc.llvm.formulas import AXES, REDUCED_AXES, Buffer, Load, Repack, buffer_of, stride
from graphc.llvm.statements import Kernel, Range
from graphc.llvm.target import Machine
from graphc.llvm.tiling import FMA_LATENCY, L1_BYTES, Plan, Tile

STRETCH = 64
"""The steps of a sum that one mask covers."""
_BLOCK = 128
"""The rows that pass over a stretch of the other factor while it is in the L1 cache."""
_STRETCH_BYTES = 24 << 10
_WIDEST = 12
_LEAST_CYCLES = 40_000
_DENSEST = 0.65
"""Loads gain less than multiply-adds do from a core that is shared, so the guesses are capped."""
_KEEPS_ZEROS = Broadcast | Reshape | Transpose | Slice | Gather | Concat | Repack


@dataclass(frozen=True)
class SparsePlan(Plan):
    factor: int = 0
    """Which one has the zeros."""
    densest: float = 0
    """The share of non-zeros up to which it is expected to win."""
    masks_along_the_sum: bool = True
    """Whether the factor's elements are adjacent along the sum, or else along the rows."""
    trusts_weights: bool = False
    """Whether the other factor is a fixed weight, which is found finite when it is written."""


def zero_rich(roots: Sequence[Node]) -> set[Node]:
    """The nodes of which many elements may well be exactly 0."""
    found: set[Node] = set()
    for node in walk(roots):
        op, operands = node.op, node.operands
        if isinstance(op, Placeholder):
            is_rich = op.role == "data"
        elif isinstance(op, _KEEPS_ZEROS) or is_a(node, "mul") or is_a(node, "neg"):
            is_rich = not found.isdisjoint(operands)
        elif is_a(node, "where") or is_a(node, "maximum"):
            is_rich = any(filled_with(x) == 0 for x in operands[-2:])
        else:
            is_rich = is_a(node, "relu") or (isinstance(op, Cast) and operands[0].dtype == "bool")
        if is_rich and is_float(node.dtype):
            found.add(node)
    return found


class _Product(NamedTuple):
    """Expected sizes, and guesses at what one row of one stretch costs."""

    rows: int
    vectors: int
    depth: int
    machine: Machine

    @property
    def is_long(self) -> bool:
        """Whether it repays the sample. One row waits for the cache instead of the arithmetic."""
        if self.rows == 1:
            return self.vectors * self.depth * self.machine.vector_bytes >= 2 * L1_BYTES
        return self.rows * self.vectors * self.depth / 2 >= _LEAST_CYCLES

    def break_even(self, widths: Sequence[int]) -> float:
        """The share of non-zeros at which panels of these widths are as quick as the dense tile."""
        steps, is_alone = min(self.depth, STRETCH), self.rows == 1
        load = 1 if is_alone else self.machine.load_cycles
        dense = steps * self.vectors * (1 if is_alone else 0.5)
        # Each multiply-add loads a vector, and each pass mispredicts a branch.
        full = sum(steps * max((width + 1) * load, FMA_LATENCY) for width in widths)
        fixed = sum(20 + width for width in widths)
        check = 0 if is_alone else full / min(self.rows, _BLOCK)
        return (dense - fixed - check) / full

    def best_panel(self, *, even: bool) -> tuple[float, int]:
        """With `even`, a short last panel costs as much as a whole one: a thread waits for it."""

        def widths(width: int) -> list[int]:
            starts = range(0, self.vectors, width)
            return [width if even else min(width, self.vectors - start) for start in starts]

        fitting = _STRETCH_BYTES // (min(self.depth, STRETCH) * self.machine.vector_bytes)
        most = min(max(fitting, 8), _WIDEST)
        choices = [self.vectors] if self.vectors <= most else range(8, most + 1, 2)
        return max((self.break_even(widths(width)), width) for width in choices)


def may_skip(rows: int, columns: int, depth: int, machine: Machine) -> bool:
    """Whether a product of these sizes would gain from a factor that is half zeros."""
    product = _Product(rows, -(-columns // machine.lanes), depth, machine)
    return product.is_long and product.best_panel(even=True)[0] >= 0.5


def plan_sparse(
    kernel: Kernel, dense: Plan, machine: Machine, fixed: Container[Buffer]
) -> SparsePlan | None:
    """`fixed` has the weights that no step changes."""
    totals, column = kernel.totals, AXES[dense.column]
    if dense.across or dense.outer or len(kernel.reduced) != 1 or not kernel.domain:
        return None
    factors, (summed,), columns = totals[0].operands, kernel.reduced, kernel.domain[dense.column]
    if len(factors) != 2 or not all(isinstance(factor.op, Load) for factor in factors):
        return None
    position = int(column in factors[0].free)
    narrow, wide = factors[position], factors[1 - position]
    if column in narrow.free or not buffer_of(narrow).is_zero_rich or summed.start != 0:
        return None
    is_fixed = buffer_of(wide) in fixed
    rows = Range(0, 1, 1) if dense.row is None else kernel.domain[dense.row]
    if not isinstance(columns.stop, int) or (rows.expected == 1 and not is_fixed):
        return None
    if not may_skip(rows.expected, columns.stop, summed.expected, machine):
        return None

    def step(factor: Node, axis: Node) -> int | None:
        return stride(factor.operands[0], axis, machine.lanes)

    # Masks are made from whole vectors, and long rows of the wide factor would collide in cache.
    is_run = step(narrow, REDUCED_AXES[0]) == 1 and not buffer_of(narrow).panels
    along_the_sum = is_run and isinstance(summed.stop, int)
    along_rows = dense.row is not None and step(narrow, AXES[dense.row]) == 1
    along_rows &= isinstance(rows.stop, int) and step(narrow, REDUCED_AXES[0]) is not None
    if not (along_the_sum or along_rows):
        return None
    if (
        step(wide, column) != 1
        or not 0 < (step(wide, REDUCED_AXES[0]) or 0) <= _WIDEST * machine.lanes
    ):
        return None
    product = _Product(rows.expected, -(-columns.stop // machine.lanes), summed.expected, machine)
    densest, width = product.best_panel(even=dense.panels_first or rows.expected <= _BLOCK)
    return SparsePlan(
        dense.column,
        dense.lanes,
        cycles=dense.cycles * 0.75,
        tile=Tile(1, width),
        streamed=dense.streamed,
        row=dense.row,
        by_panel=True,
        block=1 if dense.row is None else _BLOCK,
        panels_first=dense.panels_first,
        factor=position,
        densest=min(densest, _DENSEST),
        masks_along_the_sum=along_the_sum,
        trusts_weights=is_fixed,
    )
