"""Plans a second way through a product, which skips the zeros of one factor.

About half of what passes a ReLU is zero, forward and backward, and so is much of many inputs. Which
way is taken is decided at run time, from a sample of that factor.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphc.ir.arrays import Broadcast, Concat, Reshape, Slice, Transpose, filled_with
from graphc.ir.elementwise import Cast, is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Node, is_float
from graphc.ir.rows import Gather
from graphc.llvm.formulas import AXES, REDUCED_AXES, Buffer, Load, Repack, Zeros, buffer_of, stride
from graphc.llvm.statements import Kernel, Range
from graphc.llvm.target import L1_BYTES, Machine
from graphc.llvm.tiling import FMA_LATENCY, Plan, Tile

STRETCH = 64
"""The steps of a sum that one mask covers."""
SPILLED_ROWS = 128
"""The rows that pass over a stretch of the wide factor while it is in the L1 cache."""
_UNSPILLED_ROWS = 1024
"""The same for a sum of one stretch, which has no totals to keep."""
_STRETCH_BYTES = L1_BYTES * 3 // 4
_NARROWEST, _WIDEST = 8, 12
"""The vectors of a panel: enough to hide a multiply-add's latency, and few enough for registers."""
_MISPREDICT_CYCLES = 20
_LEAST_CYCLES = 40_000
"""A quicker product would not repay the sample."""
_DENSEST = 0.65
"""A cap on the guesses, which are too kind to this way where two threads share a core."""
_DENSEST_IF_LAGGING = 0.39
"""The cap where loads lag. A dense tile needs far fewer loads, unless it has a single row."""
_TALLEST = 3
"""Rows that skip together share their loads, and skip nearly as much if zeros come in runs."""
_DENSEST_IF_TALL = 0.75
"""Each step of such a tile is as quick as a dense one's, and the rest repays the marking."""
_TYPICAL_TIME = 0.75
"""Of the dense way's, with half of the terms skipped."""
_KEEPS_ZEROS = Broadcast | Reshape | Transpose | Slice | Gather | Concat | Repack


class Factors(NamedTuple):
    narrow: Node
    """The same along a row of the result. Its zeros are skipped."""
    wide: Node
    """The same for all rows."""


@dataclass(frozen=True)
class SparsePlan(Plan):
    densest: float = 0
    """The share of steps that a row must visit, up to which it is expected to win."""
    tall: Tile = Tile(1, 1)  # noqa: RUF009
    """For adjacent rows whose zeros are alike, and maybe for a strip only. One row if unused."""
    densest_if_tall: float = 0
    """The same share as `densest`, for that tile."""
    is_one_stretch: bool = False
    """Whether a longer sum is unlikely, and is left to the dense way."""
    masks_along_the_sum: bool = True
    """Whether the narrow factor's elements are adjacent along the sum, or else along the rows."""
    trusts_weights: bool = False
    """Whether the wide factor is a fixed weight, which is found finite when it is written."""
    cuts_anywhere: bool = False
    """Whether each row is a unit, so that threads can share even one block of a lone panel."""

    def factors(self, kernel: Kernel) -> Factors:
        return _factors(kernel, self.column)


def likely_zeros(roots: Sequence[Node]) -> dict[Node, Zeros]:
    found: dict[Node, Zeros] = {}
    for node in walk(roots):
        op = node.op
        if not is_float(node.dtype):
            found[node] = Zeros.RARE
        elif isinstance(op, Placeholder) and op.role == "data":
            found[node] = Zeros.IN_RUNS
        elif isinstance(op, _KEEPS_ZEROS) or is_a(node, "mul") or is_a(node, "neg"):
            found[node] = max(found[operand] for operand in node.operands)
        else:
            found[node] = Zeros.SCATTERED if _makes_zeros(node) else Zeros.RARE
    return found


def _makes_zeros(node: Node) -> bool:
    if is_a(node, "where") or is_a(node, "maximum"):
        return any(filled_with(x) == 0 for x in node.operands[-2:])
    return is_a(node, "relu") or (isinstance(node.op, Cast) and node.operands[0].dtype == "bool")


class _Product(NamedTuple):
    """Expected sizes, and guesses at what one row of one stretch costs."""

    rows: int
    vectors: int
    depth: int
    machine: Machine

    @property
    def is_long(self) -> bool:
        """One row waits for the cache instead of the arithmetic, so its size is what counts."""
        if self.rows == 1:
            return self.vectors * self.depth * self.machine.vector_bytes >= 2 * L1_BYTES
        return self.rows * self.vectors * self.depth / 2 >= _LEAST_CYCLES

    @property
    def fitting_vectors(self) -> int:
        """The widest panel of which a stretch stays in the L1 cache."""
        return _STRETCH_BYTES // (min(self.depth, STRETCH) * self.machine.vector_bytes)

    def break_even(self, widths: Sequence[int]) -> float:
        """The share of non-zeros at which panels of these widths are as quick as the dense tile."""
        steps, is_alone = min(self.depth, STRETCH), self.rows == 1
        load = 1 if is_alone else self.machine.load_cycles
        dense = steps * self.vectors * (1 if is_alone else 0.5)
        # Each multiply-add loads a vector, and each pass mispredicts a branch.
        full = sum(steps * max((width + 1) * load, FMA_LATENCY) for width in widths)
        fixed = sum(_MISPREDICT_CYCLES + width for width in widths)
        check = 0 if is_alone else full / min(self.rows, SPILLED_ROWS)
        return (dense - fixed - check) / full

    def best_panel(self, *, even: bool) -> tuple[float, int]:
        """With `even`, a short last panel costs as much as a whole one: a thread waits for it."""

        def widths(width: int) -> list[int]:
            starts = range(0, self.vectors, width)
            return [width if even else min(width, self.vectors - start) for start in starts]

        most = min(max(self.fitting_vectors, _NARROWEST), _WIDEST)
        choices = [self.vectors] if self.vectors <= most else [*range(_NARROWEST, most + 1, 2)]
        if self.vectors > 4 * most:  # a shorter last panel would double the code for little gain
            choices = [width for width in choices if self.vectors % width == 0] or choices
        return max((self.break_even(widths(width)), width) for width in choices)

    @property
    def gains_from_zeros(self) -> bool:
        """Whether it clearly would, if they were half of a factor."""
        return self.is_long and self.best_panel(even=True)[0] >= 0.55


def _factors(kernel: Kernel, column: int) -> Factors:
    a, b = kernel.totals[0].operands
    return Factors(b, a) if AXES[column] in a.free else Factors(a, b)


def _is_matrix_product(kernel: Kernel, plan: Plan) -> bool:
    """Of two stored factors, along one whole axis, into a fixed number of columns."""
    if plan.across or plan.outer or len(kernel.reduced) != 1 or not kernel.domain:
        return False
    if [isinstance(x.op, Load) for x in kernel.totals[0].operands] != [True, True]:
        return False
    narrow, wide = _factors(kernel, plan.column)
    return (
        kernel.reduced[0].start == 0
        and isinstance(kernel.domain[plan.column].stop, int)
        and AXES[plan.column] not in narrow.free
        and (plan.row is None or AXES[plan.row] not in wide.free)
    )


def _tall_tile(width: int, machine: Machine) -> Tile:
    """Each row's factor takes a register, and so does one vector at a time."""
    widest = (machine.registers - 1) // _TALLEST - 1
    strips = math.ceil(width / widest)
    return Tile(_TALLEST, math.ceil(width / strips))


def plan_sparse(
    kernel: Kernel, dense: Plan, machine: Machine, fixed: Container[Buffer]
) -> SparsePlan | None:
    """`fixed` has the weights that no step changes."""
    if not _is_matrix_product(kernel, dense):
        return None
    narrow, wide = _factors(kernel, dense.column)
    (summed,), columns = kernel.reduced, kernel.domain[dense.column].expected
    rows = Range(0, 1, 1) if dense.row is None else kernel.domain[dense.row]
    product = _Product(rows.expected, -(-columns // machine.lanes), summed.expected, machine)
    is_fixed = buffer_of(wide) in fixed
    # For one row, to check that the wide factor is finite would cost all that is saved.
    may_gain = buffer_of(narrow).zeros and (is_fixed or rows.expected > 1)
    if not may_gain or not product.gains_from_zeros:
        return None

    def apart(factor: Node, axis: Node) -> int:
        """0 unless its elements are evenly spaced along the axis."""
        return stride(factor.operands[0], axis, machine.lanes) or 0

    # Masks are made from whole vectors. As a factor in panels is then adjacent along some other
    # axis than the sum's, steps are evenly spaced all through it. Long steps collide in the cache.
    narrow_step, wide_step = (apart(factor, REDUCED_AXES[0]) for factor in (narrow, wide))
    along_the_sum = (
        narrow_step == 1 and isinstance(summed.stop, int) and not buffer_of(narrow).panels
    )
    along_rows = dense.row is not None and apart(narrow, AXES[dense.row]) == 1
    has_masks = along_the_sum or (along_rows and narrow_step > 1 and isinstance(rows.stop, int))
    is_compact = apart(wide, AXES[dense.column]) == 1 and 1 < wide_step <= _WIDEST * machine.lanes
    if not (has_masks and is_compact):
        return None

    densest, width = product.best_panel(even=dense.panels_first or rows.expected <= SPILLED_ROWS)
    is_lagging = machine.loads_lag and rows.expected > 1
    densest = min(densest, _DENSEST_IF_LAGGING if is_lagging else _DENSEST)
    rows_are_alike = not along_the_sum and buffer_of(narrow).zeros is Zeros.IN_RUNS
    is_tall = rows_are_alike and rows.expected > _TALLEST
    is_short_update = dense.panels_first and summed.expected <= STRETCH
    has_free_rows = along_the_sum and isinstance(rows.stop, Node)
    return SparsePlan(
        dense.column,
        dense.lanes,
        cycles=dense.cycles * _TYPICAL_TIME,
        tile=Tile(1, width),
        rows_ahead=dense.rows_ahead,
        row=dense.row,
        by_panel=True,
        block=1 if dense.row is None else _UNSPILLED_ROWS if is_short_update else SPILLED_ROWS,
        panels_first=dense.panels_first,
        backwards=is_short_update,
        densest=densest,
        tall=_tall_tile(width, machine) if is_tall else Tile(1, width),
        densest_if_tall=_DENSEST_IF_TALL if is_tall else densest,
        is_one_stretch=summed.is_bounded and summed.expected <= STRETCH,
        masks_along_the_sum=along_the_sum,
        trusts_weights=is_fixed,
        cuts_anywhere=is_fixed and has_free_rows and width == product.vectors,
    )
