"""The rules for ops that run or slide along an axis."""

from __future__ import annotations

from dataclasses import replace

from graphc.ir.along import Along
from graphc.ir.arrays import transpose
from graphc.ir.node import Node
from graphc.ir.rows import gather, inverse
from graphc.ir.sliding import Sliding
from graphc.passes.vectorize.frame import Frame, masked
from graphc.passes.vectorize.layout import Rows, Value


def along(frame: Frame, node: Node, op: Along) -> Value:
    own, *segments = node.operands
    x, lanes = frame[own], frame.lanes
    if not segments:
        return Value(
            replace(op, axis=lanes.axis(op.axis) if x.varies else op.axis)(x.node), x.varies
        )
    # Each row of padding is a segment of its own.
    positions = frame[masked(segments[0], frame.valid(segments[0], node))]
    if not positions.varies:
        if not x.varies:
            return Value(op(x.node, positions.node), False)
        form = frame.rows(own)
        return Value(form.loaded(op(form.stored(x.node), positions.node)), True)
    form = Rows(lanes, frame.padded(own.shape[0]), True)
    operands = [form.stored(lanes.spread(value)) for value in (x, positions)]
    if lanes.first:
        return Value(form.loaded(op(*operands)), True)
    places = form.stored(form.end_to_end(form.length))
    joined = op(*(gather(operand, inverse(places)) for operand in operands))
    return Value(form.loaded(gather(joined, places)), True)


def sliding(frame: Frame, node: Node, op: Sliding) -> Value:
    """Rows of padding become zeros, as the margin is. Lanes that are last let the taps pass."""
    (own,) = node.operands
    x, lanes = frame[masked(own, frame.within(own, op.axes))], frame.lanes
    if not x.varies or lanes.first:
        axes = tuple(map(lanes.axis, op.axes)) if x.varies else op.axes
        return Value(replace(op, axes=axes)(x.node), x.varies)
    rank = min(own.rank, node.rank)
    result = op(transpose(x.node, [*range(rank), own.rank, *range(rank, own.rank)]))
    return Value(transpose(result, [*range(rank), *range(rank + 1, node.rank + 1), rank]), True)
