"""Chooses a second loop nest for a product, which skips the zeros of one factor.

About half of what passes a ReLU is zero, forward and backward, and so is much of many inputs. Which
nest is taken is decided at run time, from a sample of that factor.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from graphc.ir.arrays import Broadcast, Concat, Reshape, Slice, Transpose, filled_with
from graphc.ir.elementwise import Cast, is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Node, is_float
from graphc.ir.rows import Gather
from graphc.llvm.plan.cost import CHAINS, TASK_CYCLES, cost, step_cycles
from graphc.llvm.plan.formulas import AXES, REDUCED_AXES, Buffer, Load, Repack, buffer_of, stride
from graphc.llvm.plan.machine import L1_BYTES, Machine
from graphc.llvm.plan.nests import LoopNest, Simd, Skipping, Tile
from graphc.llvm.plan.statements import Kernel, Range

STRETCH = 64
"""The steps of a sum that one mask covers."""
SPILLED_ROWS = 128
"""The rows that pass over a stretch of the wide factor while it is in the L1 cache."""
_WIDEST = 12
"""The vectors of a panel, which must all fit the registers."""
_MISPREDICT_CYCLES = 20
"""Each row pays them in each stretch, as no CPU can foresee where its loop ends."""
_LEAST_CYCLES = 10 * TASK_CYCLES
"""A quicker product would not repay the sample."""
_DENSEST_ROW = 0.65
"""As `Core.densest_skipped`, for one row, which waits for the cache on any core."""
_KEEPS_ZEROS = Broadcast | Reshape | Transpose | Slice | Gather | Concat | Repack


def often_zero(roots: Sequence[Node]) -> set[Node]:
    """The floats that may well hold many zeros: data, and what has passed a ReLU or a mask."""
    found: set[Node] = set()
    for node in walk(roots):
        is_data = isinstance(node.op, Placeholder) and node.op.role == "data"
        keeps = isinstance(node.op, _KEEPS_ZEROS) or is_a(node, "mul") or is_a(node, "neg")
        inherits = keeps and not found.isdisjoint(node.operands)
        if is_float(node.dtype) and (is_data or inherits or _makes_zeros(node)):
            found.add(node)
    return found


def _makes_zeros(node: Node) -> bool:
    if is_a(node, "where") or is_a(node, "maximum"):
        return any(filled_with(x) == 0 for x in node.operands[-2:])
    return is_a(node, "relu") or (isinstance(node.op, Cast) and node.operands[0].dtype == "bool")


def factors(kernel: Kernel, simd: Simd) -> tuple[Node, Node]:
    """A product's narrow factor, which is the same along a row of the result, and its wide one."""
    a, b = kernel.totals[0].operands
    return (b, a) if AXES[simd.axis] in a.free else (a, b)


def is_one_stretch(kernel: Kernel) -> bool:
    """Whether a longer sum is unlikely, and is left to the dense nest."""
    return kernel.reduced[0].is_bounded and kernel.reduced[0].expected <= STRETCH


def skipping_nest(
    kernel: Kernel, dense: LoopNest, machine: Machine, fixed: Container[Buffer]
) -> LoopNest | None:
    """If it could clearly beat the dense one. `fixed` has the weights that no step changes."""
    if not _is_matrix_product(kernel, dense):
        return None
    simd, blocks = dense.simd, dense.blocks
    narrow, wide = factors(kernel, simd)
    (summed,), rows = kernel.reduced, kernel.domain[blocks.axis] if blocks else Range(0, 1, 1)
    is_fixed = buffer_of(wide) in fixed
    # For one row, to check that the wide factor is finite would cost all that is saved.
    if not buffer_of(narrow).is_often_zero or not (is_fixed or rows.expected > 1):
        return None

    def apart(factor: Node, axis: Node) -> int:
        """0 unless its elements are evenly spaced along the axis."""
        return stride(factor.operands[0], axis, machine.lanes) or 0

    # Masks are made from whole vectors. As a factor in panels is then adjacent along some other
    # axis than the sum's, steps are evenly spaced all through it. Long steps collide in the cache.
    step, wide_step = (apart(factor, REDUCED_AXES[0]) for factor in (narrow, wide))
    along_the_sum = step == 1 and isinstance(summed.stop, int) and not buffer_of(narrow).panels
    along_rows = blocks and apart(narrow, AXES[blocks.axis]) == 1 and isinstance(rows.stop, int)
    is_compact = apart(wide, AXES[simd.axis]) == 1 and 1 < wide_step <= _WIDEST * machine.lanes
    if not is_compact or not (along_the_sum or (along_rows and step > 1)):
        return None

    vectors = machine.vectors(kernel.domain[simd.axis].expected)
    cuts_rows = blocks is not None and not kernel.writes_panels and rows.expected > SPILLED_ROWS
    width = _panel_vectors(vectors, summed.expected, machine, cuts_rows)
    densest = _break_even(rows.expected, vectors, width, summed.expected, machine)
    if densest is None:
        return None
    if blocks:  # with one stretch there are no totals to keep, so an update's block can be long
        is_long = kernel.writes_panels and is_one_stretch(kernel)
        blocks = blocks._replace(rows=8 * SPILLED_ROWS if is_long else SPILLED_ROWS)
    skipping = Skipping(densest, along_the_sum, is_fixed)
    nest = LoopNest(simd, Tile(1, width), blocks, skipping=skipping)
    return nest._replace(cycles=cost(kernel, nest, machine))


def _is_matrix_product(kernel: Kernel, nest: LoopNest) -> bool:
    """Of two stored factors, along one whole axis, into a fixed number of columns."""
    if nest.simd.across or nest.outer_axes(kernel) or len(kernel.reduced) != 1 or not kernel.domain:
        return False
    if [isinstance(x.op, Load) for x in kernel.totals[0].operands] != [True, True]:
        return False
    narrow, wide = factors(kernel, nest.simd)
    return (
        kernel.reduced[0].start == 0
        and isinstance(kernel.domain[nest.simd.axis].stop, int)
        and AXES[nest.simd.axis] not in narrow.free
        and (nest.blocks is None or AXES[nest.blocks.axis] not in wide.free)
    )


def _panel_vectors(vectors: int, depth: int, machine: Machine, cuts_rows: bool) -> int:
    """As many as leave a stretch in L1, since each panel marks the rows again.

    Unless threads can cut the rows, one would wait for the others after a short last panel.
    """
    fitting = L1_BYTES * 3 // 4 // (min(max(depth, 1), STRETCH) * machine.vector_bytes)
    most = min(max(fitting, CHAINS), _WIDEST)
    widths = [max(vectors, 1)] if vectors <= most else range(CHAINS, most + 1, 2)
    if cuts_rows and vectors <= 4 * most:  # with more, a short panel is not worth its code
        return widths[-1]
    return min(widths, key=lambda width: (-vectors % width, -width))


def _break_even(rows: int, vectors: int, width: int, depth: int, machine: Machine) -> float | None:
    """The share of non-zeros up to which skipping wins, unless that is too small to hope for."""
    if rows == 1:  # it waits for the cache instead of the arithmetic, so its size is what counts
        machine, per_vector = machine._replace(core=machine.core._replace(load_cycles=1)), 1.0
        is_long = vectors * depth * machine.vector_bytes >= 2 * L1_BYTES
    else:
        per_vector, is_long = 0.5, rows * vectors * depth / 2 >= _LEAST_CYCLES
    if not is_long:
        return None
    steps, panels = min(depth, STRETCH), -(-vectors // width)
    full = panels * steps * step_cycles(1, width, machine)
    first_row = full / min(rows, SPILLED_ROWS) if rows > 1 else 0  # it skips nothing
    dense = steps * vectors * per_vector
    share = (dense - panels * (_MISPREDICT_CYCLES + width) - first_row) / full
    attainable = per_vector / machine.core.load_cycles
    most = machine.core.densest_skipped if rows > 1 else _DENSEST_ROW
    return min(share, most) if share >= 0.6 * attainable else None
