"""The rule for fused attention and its gradient: one op over the lanes laid end to end."""

from __future__ import annotations

from graphc.ir.arrays import reshape
from graphc.ir.fused_attention import AttentionGradient, FusedAttention
from graphc.ir.leaves import as_node, constant
from graphc.ir.node import Node
from graphc.ir.rows import gather, inverse
from graphc.passes.vectorize.frame import Frame, masked
from graphc.passes.vectorize.layout import Rows, Value


def attention(frame: Frame, node: Node, op: FusedAttention | AttentionGradient) -> Value:
    (*arrays, segments), lanes = node.operands, frame.lanes
    valid = frame.valid(segments, node)
    if valid is None and not any(map(frame.varies, node.operands)):
        return Value(op(*(frame[x].node for x in node.operands)), False)

    def form(x: Node) -> Rows:
        return Rows(lanes, frame.padded(x.shape[0]), True)

    def places(x: Node) -> Node:
        return form(x).stored(form(x).end_to_end(form(x).length))

    def joined(x: Node, value: Node) -> Node:
        return (
            form(x).stored(value)
            if lanes.first
            else gather(form(x).stored(value), inverse(places(x)))
        )

    q, k = arrays[isinstance(op, AttentionGradient) :][:2]
    strides = [
        as_node(form(x).length) * constant(np_row, "int64")
        for x, np_row in ((q, (1, 0, 0, 0)), (k, (0, 0, 1, 0)))
    ]
    stride = lanes.aligned(Value(reshape(strides[0] + strides[1], [1, 4]), False), 2)
    moved = frame.spread(masked(segments, valid)) + lanes.numbers(2) * stride
    mixed = op(*(joined(x, frame.spread(x)) for x in arrays), joined(segments, moved))
    return Value(form(node).loaded(mixed if lanes.first else gather(mixed, places(node))), True)
