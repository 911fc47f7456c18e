"""Chooses what a product prefetches: what it will soon read, but the CPU cannot foresee."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.llvm.plan.formulas import AXES, REDUCED_AXES, Load, buffer_of, stride
from graphc.llvm.plan.machine import LINE_BYTES, UNCACHED_BYTES, Machine
from graphc.llvm.plan.nests import GROUP, LoopNest, Prefetch
from graphc.llvm.plan.statements import Kernel

_LONG_ROW, _LONG_STREAMED_ROW = 128, 32
"""Elements. Shorter rows are close enough together for the CPU to prefetch by itself."""
_STEPS_AHEAD = 8
"""As long as a line takes to come from L2."""
_LINES_AHEAD = 3
"""Along rows that each step reads a little of. They are too many for the CPU to follow."""
_TILES_THAT_WAIT = 4
"""So few tiles use a chunk of the wide factor in less time than it takes to come from memory."""


def with_prefetches(kernel: Kernel, nest: LoopNest, machine: Machine) -> LoopNest:
    factors = kernel.totals[0].operands if len(kernel.reduced) == 1 else ()
    found = (
        fetch
        for position, factor in enumerate(factors)
        if isinstance(factor.op, Load)
        for fetch in _prefetches(kernel, position, nest, machine)
    )
    changed = sum(buffer.row_bytes for buffer in kernel.writes if buffer in kernel.reads)
    return nest._replace(prefetches=tuple(found), prefetches_stores=changed > UNCACHED_BYTES)


def _prefetches(
    kernel: Kernel, position: int, nest: LoopNest, machine: Machine
) -> Iterator[Prefetch]:
    assert nest.blocks is not None
    factor, (summed,) = kernel.totals[0].operands[position], kernel.reduced
    buffer, depth, line = buffer_of(factor), summed.stop, LINE_BYTES // machine.element_bytes
    height, width = nest.tile.rows, nest.panel_width
    axes = AXES[nest.blocks.axis], AXES[nest.simd.axis], REDUCED_AXES[0]
    row, column, step = (stride(factor.operands[0], axis, 1) for axis in axes)

    if step and 1 in (row, column) and not buffer.panels:  # each step reads a little of one row
        length = -(-(height if row else width) // line) * line
        spanned = step * summed.expected * machine.element_bytes
        is_chunk = summed.start != 0 and spanned * kernel.domain[0].expected > UNCACHED_BYTES
        waits = kernel.domain[nest.blocks.axis].expected <= _TILES_THAT_WAIT * height
        if spanned > UNCACHED_BYTES:
            yield Prefetch(position, length + _LINES_AHEAD * line, step, length)
        elif is_chunk and waits and column and step > width:
            yield Prefetch(position, summed.expected * step, step, length)  # the next chunk
    if not isinstance(depth, int):
        return
    if depth < (_LONG_STREAMED_ROW if buffer.is_streamed else _LONG_ROW):
        return
    if (row, step) == (depth + buffer.spare_after(depth), 1) and not nest.abreast:
        yield Prefetch(position, depth * height, height, height)  # the rows of the next tile
    is_in_step = buffer.panels is not None and buffer.panels.width == step == width
    if is_in_step and buffer.row_bytes > UNCACHED_BYTES and not nest.blocks.panels_first:
        share = -(-width // (nest.blocks.rows // height))  # of the next panel, for each tile
        per_tile = share * (GROUP if nest.abreast else depth)
        yield Prefetch(position, 0, share, share, per_tile, in_next_panel=True)
        if width > line:  # the CPU would fall behind
            yield Prefetch(position, _STEPS_AHEAD * width, width, width, into_l1=True)
