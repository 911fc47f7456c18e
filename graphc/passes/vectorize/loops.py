"""The rules for loops. One runs while any lane has a round, and masks the others' changes."""

from __future__ import annotations

import operator
from functools import reduce as fold

from graphc.ir import loops
from graphc.ir.arrays import broadcast, reduce, reshape
from graphc.ir.elementwise import cast, where
from graphc.ir.leaves import as_node, iota
from graphc.ir.loops import Final, Iterate, Live, Loop, Remaining, Round, Table, changes, terms
from graphc.ir.node import Node
from graphc.ir.rows import Scatter, gather, offsets, row, scatter
from graphc.passes.vectorize.frame import Frame, Mask, both, masked
from graphc.passes.vectorize.layout import Value
from graphc.passes.vectorize.rows import scattered


def round_(frame: Frame, node: Node, op: Round) -> Value:
    """All lanes are in the same round. If their bounds differ, each works out its own window."""
    own_count, bounds, own_total = node.operands
    count, total = as_node(frame.padded(own_count)), as_node(frame.padded(own_total))
    if frame[bounds].varies:
        return Value(op(count, iota(count + 1), count), False)
    return Value(op(count, frame[bounds].node, total), False)


def table(frame: Frame, node: Node, op: Table) -> Value:
    """It is held in the form of its rows, since only a gather may read it."""
    binder, initial = node.operands
    stored = frame.rows(node).stored(frame.spread(initial))
    if isinstance(binder.op, Round):
        return Value(op(frame[binder].node, stored), True)
    size = stored.shape[0]
    rows = iota(size + 1)  # the last takes the writes that are masked
    return Value(op(_one_row(binder), gather(stored, where(rows < size, rows, 0))), True)


def final(frame: Frame, node: Node, op: Final) -> Value:
    (region,) = node.operands
    form, stored = frame.rows(op.table_of(region)), op(frame[region].node)
    if isinstance(region.op, Iterate):
        stored = gather(stored, iota(form.size))
    return Value(form.loaded(stored), True)


def loop(frame: Frame, node: Node, op: Loop) -> Value:
    binder = node.operands[0]

    def added(stored: Node, term: Node) -> Node:
        if term.op == Scatter("sum"):
            form = frame.rows(stored, term.operands[1])
            return scattered(frame, term, form, frame.live(binder, term))
        return frame.rows(stored).stored(frame.spread(masked(term, frame.live(binder))))

    increments = {
        frame[stored].node: fold(operator.add, [added(stored, term) for term in terms(total)])
        for stored, total in changes(node).items()
    }
    return Value(loops.loop(frame[binder].node, increments), True)


# An `Iterate` becomes one with a single row, and each lane keeps its live rows in two more tables.


def _one_row(remaining: Node) -> Node:
    return remaining.op(iota(1))


def _live_rows(remaining: Node) -> Node:
    return Table(-1)(remaining, remaining.operands[0])


def _live_count(frame: Frame, remaining: Node) -> Node:
    count = as_node(remaining.operands[0].shape[0])
    return Table(-2)(remaining, reshape(masked(count, frame.live(count)), [1]))


def remaining(frame: Frame, node: Node, op: Remaining) -> Value:
    return frame[row(_live_count(frame, node), 0)]


def live(frame: Frame, node: Node, op: Live) -> Value:
    (count,) = node.operands
    return frame[gather(_live_rows(count), iota(count))]


def iterate(frame: Frame, node: Node, op: Iterate) -> Value:
    """A lane that should not be here at all leaves after one round, whatever its values are."""
    count, keep = node.operands[:2]

    def write(stored: Node, values: Node, index: Node, valid: Mask) -> tuple[Node, Node]:
        form, spare = frame.rows(stored), frame[stored].node.shape[0]
        rows = form.places(frame[index])
        if valid is not None:
            rows = where(frame.lanes.aligned(frame[valid], 1), rows, as_node(form.size))
        flat = form._replace(length=frame.padded(index.shape[0]))
        new = scatter(flat.stored(frame.spread(values)), flat.stored(rows), spare)
        return frame[stored].node, new

    writes = []
    for stored, change in changes(node).items():
        values, index, _ = change.operands
        valid = both(frame.within(index, [0]), frame.live(count, change))
        writes.append(write(stored, values, index, valid))

    stays = both(keep, frame.within(keep, [0]), frame.live(count, node), frame.going)
    assert stays is not None
    places, left = offsets(cast(stays, "int64")), reduce(cast(stays, "int64"), "sum")
    writes.append(write(_live_rows(count), Live()(count), gather(places, iota(count)), stays))
    writes.append(write(_live_count(frame, count), reshape(left, [1]), iota(1), None))
    binder = _one_row(count)
    again = broadcast(reduce(frame[left].node, "max") > 0, [binder])
    return Value(loops.iterate(binder, again, dict(writes)), True)
