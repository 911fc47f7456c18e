"""The rules for ops that move rows by index, and for those that compute the indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.ir import rows
from graphc.ir.arrays import full, identity
from graphc.ir.elementwise import cast, maximum, minimum, where
from graphc.ir.leaves import as_node, iota
from graphc.ir.loops import Table
from graphc.ir.node import Dim, Node, Op
from graphc.passes.vectorize.frame import Frame, Mask, both, masked
from graphc.passes.vectorize.layout import Rows, Value

Rule = Callable[[Frame, Node, Any], Value]


def in_range(frame: Frame, index: Node, size: Dim, live: Mask) -> Value:
    """An index that is safe to follow in every lane, also in rows that count for nothing."""
    if frame[index].varies:
        return frame[masked(index, both(frame.within(index, range(index.rank)), live))]
    if isinstance(size, Node) and size.free and frame.varies(size):  # no lane may be live
        last = as_node(frame.padded(size)) - 1
        return Value(maximum(minimum(frame[index].node, last), 0), False)
    return frame[index]  # the longest lane has all of its rows


def gather(frame: Frame, node: Node, op: rows.Gather) -> Value:
    own, index = node.operands
    x, form = frame[own], frame.rows(own, index)
    at = in_range(frame, index, own.shape[0], frame.live(node))
    if not x.varies:
        found = rows.gather(x.node, at.node)
        return Value(form.unlaid(found, index.rank) if at.varies else found, at.varies)
    stored = x.node if isinstance(own.op, Table) else form.stored(x.node)
    return Value(form.unlaid(rows.gather(stored, form.places(at)), index.rank), True)


def scattered(frame: Frame, node: Node, form: Rows, live: Mask) -> Node:
    """A `Scatter` of the rows that count, in the given form."""
    (values, index, _), op = node.operands, node.op
    assert isinstance(op, rows.Scatter)
    valid = both(frame.within(values, range(index.rank)), live)
    values = masked(values, valid, identity(op.kind, node.dtype))
    at = form.places(in_range(frame, index, node.shape[0], live))
    return rows.scatter(form.laid(frame.spread(values), index.rank), at, form.size, op.kind)


def scatter(frame: Frame, node: Node, op: rows.Scatter) -> Value:
    values, index, size = node.operands
    if not any(map(frame.varies, (values, index, *index.shape))):
        at = in_range(frame, index, node.shape[0], None)
        return Value(op(frame[values].node, at.node, as_node(frame.padded(size))), False)
    form = frame.rows(node, index)
    sums_segments = form.flat and isinstance(index.op, rows.Owners) and op.kind == "sum"
    if sums_segments and node.dtype == "float32" and frame.lanes.has_float64:
        # Backends no longer see segments, and would let a long one swamp its float32 total.
        return frame[cast(op(cast(values, "float64"), index, size), node.dtype)]
    return Value(form.loaded(scattered(frame, node, form, frame.live(node))), True)


def unless_shared(rule: Rule) -> Rule:
    """An index op is left as it is if nothing about it varies."""

    def checked(frame: Frame, node: Node, op: Op) -> Value:
        dims = [dim for operand in node.operands for dim in operand.shape]
        if any(map(frame.varies, [*node.operands, *dims])):
            return rule(frame, node, op)
        return Value(op(*(frame[operand].node for operand in node.operands)), False)

    return checked


def window(frame: Frame, node: Node, op: rows.Window) -> Value:
    """Bounds that are shared serve every lane that has this round, however many it has."""
    if not any(map(frame.varies, node.operands)):
        return Value(op(*(frame[operand].node for operand in node.operands)), False)
    bounds, part, size = node.operands
    return frame[rows.gather(bounds, part) + iota(size)]


@unless_shared
def offsets(frame: Frame, node: Node, op: rows.Offsets) -> Value:
    """One running sum over the lanes laid end to end, less what came before each."""
    lengths = node.operands[0]
    form = Rows(frame.lanes, frame.padded(lengths.shape[0]), True)
    counted = frame.spread(masked(lengths, frame.valid(lengths, node)))
    sums = rows.offsets(rows.scatter(counted, form.end_to_end(form.length), form.size))
    ends, starts = map(form.end_to_end, (frame.padded(node.shape[0]), 1))
    return Value(rows.gather(sums, ends) - rows.gather(sums, starts), True)


@unless_shared
def owners(frame: Frame, node: Node, op: rows.Owners) -> Value:
    """A row's segment is the last that starts at or before it."""
    starts, size = node.operands
    begun = rows.offsets(rows.scatter(full(starts.shape, 1, "int64"), starts, size + 1))
    return frame[rows.gather(begun, iota(size) + 1) - 1]


@unless_shared
def pair_count(frame: Frame, node: Node, op: rows.PairCount) -> Value:
    pair_starts, examples, _ = node.operands
    return frame[rows.row(pair_starts, examples.shape[0])]


@unless_shared
def ranks(frame: Frame, node: Node, op: rows.Ranks) -> Value:
    """One sort by lane and then by key, in which a lane's padding has its last key."""
    (keys, bounds, size), lanes = node.operands, frame.lanes
    form, last = Rows(lanes, frame.padded(size), True), as_node(frame.padded(bounds.shape[0]))
    valid = frame.valid(keys, node)
    own = frame.spread(keys)
    own = own if valid is None else where(lanes.aligned(frame[valid], 1), own, last)
    joint = form.stored(own + lanes.numbers(1) * (last + 1))
    tally = rows.scatter(full(joint.shape, 1, "int64"), joint, (last + 1) * lanes.width)
    places = form.loaded(rows.ranks(joint, rows.offsets(tally)))
    return Value(places - lanes.numbers(1) * as_node(form.length), True)


@unless_shared
def inverse(frame: Frame, node: Node, op: rows.Inverse) -> Value:
    permutation, size = node.operands
    return frame[rows.scatter(iota(size), permutation, size)]


@unless_shared
def depths(frame: Frame, node: Node, op: rows.Depths) -> Value:
    """The lanes' trees are one forest, in which children are still earlier rows."""
    children, size = node.operands
    form = Rows(frame.lanes, frame.padded(size), True)
    exists = both(children >= 0, frame.valid(children, node))
    assert exists is not None
    joint = where(frame.spread(exists), form.places(frame[children]), -1)
    return Value(form.loaded(rows.depths(form.stored(joint))), True)
