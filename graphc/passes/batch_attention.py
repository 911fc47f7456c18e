"""Batching of fused attention: each row of the frame is a segment of queries, with its keys."""

from __future__ import annotations

from graphc.ir.arrays import concat, reshape
from graphc.ir.fused_attention import FusedAttention
from graphc.ir.leaves import iota
from graphc.ir.node import Node
from graphc.ir.rows import gather
from graphc.passes.frames import Batched, Frame, fixed, ragged
from graphc.passes.spaces import widen


def attention(frame: Frame, node: Node, op: FusedAttention) -> Batched:
    space = frame.space.extend(ragged(node.shape[:-3]))
    length = node.rank - 3  # the place of that axis in each operand
    queries, keys = (space.child(x.shape[length]) for x in node.operands[:2])
    rows = [
        reshape(frame.rows(x), [(keys if is_by_key else queries).size, *x.shape[length + 1 :]])
        for x, is_by_key in zip(node.operands, op.is_by_key, strict=True)
    ]
    columns = [
        x for side in (queries, keys) for x in (gather(side.starts, iota(space.size)), side.counts)
    ]
    mixed = op(*rows, concat([widen(x, 2) for x in columns], 1))
    shape = [frame.space.extend(ragged(node.shape)).size, *fixed(node.shape)]
    return Batched(reshape(mixed, shape), node.shape, frame.space)
