"""Chooses what a product prefetches: what it will soon read, but the CPU cannot foresee."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.llvm.plan.formulas import AXES, REDUCED_AXES, Load, stride
from graphc.llvm.plan.machine import L2_BYTES, LINE_BYTES, Machine
from graphc.llvm.plan.nests import LoopNest, Prefetch
from graphc.llvm.plan.statements import Kernel

_LONG_ROW, _LONG_STREAMED_ROW = 128, 32
"""Elements. Shorter rows are close enough together for the CPU to prefetch by itself."""
_STEPS_AHEAD = 8
"""As long as a line takes to come from L2."""


def prefetches(kernel: Kernel, nest: LoopNest, machine: Machine) -> Iterator[Prefetch]:
    assert nest.blocks is not None
    depth, height, width = kernel.reduced[0].stop, nest.tile.rows, nest.panel_width
    if len(kernel.reduced) != 1 or not isinstance(depth, int):
        return
    for position, factor in enumerate(kernel.totals[0].operands):
        if not isinstance(factor.op, Load):
            continue
        buffer, (offset,) = factor.op.buffer, factor.operands
        if depth < (_LONG_STREAMED_ROW if buffer.is_streamed else _LONG_ROW):
            continue
        row, step = (stride(offset, x, 1) for x in (AXES[nest.blocks.axis], REDUCED_AXES[0]))
        if (row, step) == (depth + buffer.spare_after(depth), 1):
            yield Prefetch(position, depth * height, height)  # the rows of the next tile
        is_in_step = buffer.panels is not None and buffer.panels.width == step == width
        if is_in_step and buffer.row_bytes > 2 * L2_BYTES and not nest.blocks.panels_first:
            share = -(-width // (nest.blocks.rows // height))  # of the next panel, for each tile
            yield Prefetch(position, depth * width, share, per_tile=depth * share)
            if width * machine.element_bytes > LINE_BYTES:  # the CPU would fall behind
                yield Prefetch(position, _STEPS_AHEAD * width, width, into_l1=True)
