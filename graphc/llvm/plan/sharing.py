"""Decides which kernels threads may share. Their sizes at run time decide whether they do."""

from __future__ import annotations

import math

from graphc.llvm.plan.cost import TASK_CYCLES
from graphc.llvm.plan.nests import LoopNest
from graphc.llvm.plan.sizes import ROWS_PER_EXAMPLE
from graphc.llvm.plan.statements import Kernel, expected_points


def visits_pairs(kernel: Kernel, examples: int) -> bool:
    """Whether it runs along two ragged axes. Chunks and joined axes add only a little to one."""
    open_spans = (x for x in kernel.domain + kernel.reduced if not isinstance(x.stop, int))
    return expected_points(open_spans) > 4 * ROWS_PER_EXAMPLE * examples


def is_worth_sharing(kernel: Kernel, nest: LoopNest) -> bool:
    sizes = [span.expected for span in kernel.spans]
    units = math.prod(sizes[axis] for axis in nest.outer_axes(kernel))
    if nest.cuts_panels(kernel):
        units *= -(-sizes[nest.simd.axis] // nest.panel_width)
    if nest.blocks:
        units *= -(-sizes[nest.blocks.axis] // nest.blocks.rows)
    is_open = any(not isinstance(span.stop, int) for span in kernel.domain)
    return nest.cycles >= 2 * TASK_CYCLES and (is_open or units > 1) and not kernel.collides
