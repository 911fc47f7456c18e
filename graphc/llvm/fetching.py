"""Plans what a product prefetches: what it will soon read, but the CPU cannot foresee."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphc.ir.node import Node
from graphc.llvm.formulas import REDUCED_AXES, Load, buffer_of, stride
from graphc.llvm.statements import Kernel
from graphc.llvm.target import L2_BYTES, LINE_BYTES, Machine

_LONG_ROW, _LONG_STREAMED_ROW = 128, 32
"""Elements. Shorter rows are close enough together for the CPU to prefetch by itself."""
_STEPS_AHEAD = 8


class Stream(NamedTuple):
    """A place that moves through a factor. Distances are elements past the first of a tile's."""

    factor: int
    lead: int
    per_step: int
    per_tile: int = 0
    """For each tile above this one in its block of rows."""
    into_l1: bool = False

    def lines(self, step: int, element_bytes: int) -> range:
        """How far past its place at step 0 are the cache lines that it enters at this step."""
        line, start = LINE_BYTES // element_bytes, step * self.per_step
        return range(start + -start % line, start + self.per_step, line)


def _stored_factors(kernel: Kernel) -> Iterator[tuple[int, Node, int]]:
    """Each with its position and its length, if the sum has a fixed one that is long."""
    depth = kernel.reduced[0].stop
    if len(kernel.reduced) != 1 or not isinstance(depth, int):
        return
    for position, factor in enumerate(kernel.totals[0].operands):
        if isinstance(factor.op, Load):
            least = _LONG_STREAMED_ROW if factor.op.buffer.is_streamed else _LONG_ROW
            if depth >= least:
                yield position, factor, depth


def next_rows(kernel: Kernel, row: Node, height: int, machine: Machine) -> Iterator[Stream]:
    """Where long rows lie end to end, a tile fetches those of the next."""
    for position, factor, depth in _stored_factors(kernel):
        steps = [stride(factor.operands[0], x, machine.lanes) for x in (row, REDUCED_AXES[0])]
        if steps == [depth + buffer_of(factor).spare_after(depth), 1]:
            yield Stream(position, depth * height, height)


def next_panel(kernel: Kernel, width: int, tiles: int, machine: Machine) -> Iterator[Stream]:
    """Of a matrix that is too large for the L2 cache, a block's tiles each fetch a share."""
    for position, factor, depth in _stored_factors(kernel):
        buffer, apart = buffer_of(factor), stride(factor.operands[0], REDUCED_AXES[0], 1)
        is_in_step = buffer.panels is not None and buffer.panels.width == apart == width
        if is_in_step and buffer.row_bytes > 2 * L2_BYTES:
            share = -(-width // tiles)
            yield Stream(position, depth * width, share, per_tile=depth * share)
            if width * machine.element_bytes > LINE_BYTES:  # the CPU would fall behind
                yield Stream(position, _STEPS_AHEAD * width, width, into_l1=True)
