"""The rules for ops on whole arrays. The lanes are one more axis, which each op carries along."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import arrays
from graphc.ir.arrays import identity
from graphc.ir.leaves import Iota, iota
from graphc.ir.node import Node, Op
from graphc.passes.vectorize.frame import Frame, masked
from graphc.passes.vectorize.layout import Value

_LANE_LABEL = -1


def same(frame: Frame, node: Node, op: Op) -> Value:
    return Value(node, False)


def count_up(frame: Frame, node: Node, op: Iota) -> Value:
    """Lanes agree on each row that they have."""
    return Value(iota(frame.padded(node.shape[0])), False)


def elementwise(frame: Frame, node: Node, op: Op) -> Value:
    operands = [frame[x] for x in node.operands]
    if not any(x.varies for x in operands):
        return Value(op(*(x.node for x in operands)), False)
    return Value(op(*(frame.lanes.aligned(x, node.rank) for x in operands)), True)


def broadcast(frame: Frame, node: Node, op: arrays.Broadcast) -> Value:
    x, shape, lanes = frame[node.operands[0]], frame.shape(node.shape), frame.lanes
    if not x.varies:
        return Value(arrays.broadcast(x.node, shape), False)
    return Value(arrays.broadcast(lanes.aligned(x, node.rank), lanes.shape(shape)), True)


def reshape(frame: Frame, node: Node, op: arrays.Reshape) -> Value:
    """Only the first axis has a size that may vary, so padding stays at the end."""
    x, shape = frame[node.operands[0]], frame.shape(node.shape)
    return Value(arrays.reshape(x.node, frame.lanes.shape(shape) if x.varies else shape), x.varies)


def _axes(frame: Frame, x: Value, own: Sequence[int]) -> list[int]:
    return [frame.lanes.axis(axis) if x.varies else axis for axis in own]


def transpose(frame: Frame, node: Node, op: arrays.Transpose) -> Value:
    x = frame[node.operands[0]]
    axes = _axes(frame, x, op.axes)
    if x.varies:
        axes = list(frame.lanes.beside(axes, 0 if frame.lanes.first else node.rank))
    return Value(arrays.transpose(x.node, axes), x.varies)


def slice_axis(frame: Frame, node: Node, op: arrays.Slice) -> Value:
    x = frame[node.operands[0]]
    (axis,) = _axes(frame, x, [op.axis])
    return Value(arrays.slice_axis(x.node, axis, op.start, op.stop), x.varies)


def concat(frame: Frame, node: Node, op: arrays.Concat) -> Value:
    if not any(frame[part].varies for part in node.operands):
        return Value(op(*(frame[part].node for part in node.operands)), False)
    parts = [frame.spread(part) for part in node.operands]
    return Value(arrays.concat(parts, frame.lanes.axis(op.axis)), True)


def reduce(frame: Frame, node: Node, op: arrays.Reduce) -> Value:
    (own,) = node.operands
    x = frame[masked(own, frame.within(own, op.axes), identity(op.kind, own.dtype))]
    return Value(arrays.reduce(x.node, op.kind, _axes(frame, x, op.axes)), x.varies)


def contract(frame: Frame, node: Node, op: arrays.Contract) -> Value:
    def labelled(own: Sequence[int], varies: bool) -> Sequence[int]:
        return frame.lanes.beside(own, _LANE_LABEL) if varies else own

    a, b = (
        frame[masked(x, frame.within(x, map(labels.index, op.summed)))]
        for x, labels in zip(node.operands, (op.left, op.right), strict=True)
    )
    left, right = labelled(op.left, a.varies), labelled(op.right, b.varies)
    varies = a.varies or b.varies
    return Value(arrays.contract(a.node, left, b.node, right, labelled(op.out, varies)), varies)
