"""Batching of the ops on sliding windows."""

from __future__ import annotations

from dataclasses import replace

from graphc.ir.arrays import transpose
from graphc.ir.leaves import as_node, iota
from graphc.ir.node import Node
from graphc.ir.rows import gather, scatter
from graphc.ir.sliding import Sliding
from graphc.passes.frames import Batched, Frame, fixed, ragged


def sliding(frame: Frame, node: Node, op: Sliding) -> Batched:
    """Along a ragged axis all examples make one signal, with zeros between them for margins."""
    (own,) = node.operands
    x = frame[own]
    if x.space is None:
        return Batched(op(x.node), node.shape, None)
    axis = next((a for a in op.axes if isinstance(own.shape[a], Node)), None)
    last = max((a for a, dim in enumerate(own.shape) if isinstance(dim, Node)), default=0)
    if axis is not None and axis != last:  # only the last ragged axis has consecutive rows
        swap = [{axis: last, last: axis}.get(a, a) for a in range(max(own.rank, node.rank))]
        swapped = replace(op, axes=tuple(swap[a] for a in op.axes))
        return frame[transpose(swapped(transpose(own, swap[: own.rank])), swap[: node.rank])]

    stored = replace(
        op, axes=tuple(0 if a == axis else 1 + len(fixed(own.shape[:a])) for a in op.axes)
    )
    gap = 0 if axis is None else max(op.along[axis].before, op.along[axis].after)
    lines = x.space.extend(ragged(own.shape)[:-1])
    if not gap or lines.size == 1:
        return Batched(stored(x.node), node.shape, x.space)
    rows = x.space.extend(ragged(own.shape))
    places = iota(rows.size) + rows.rows_in(lines) * gap
    signal = scatter(x.node, places, as_node(rows.size) + lines.size * gap)
    return Batched(gather(stored(signal), places), node.shape, x.space)
