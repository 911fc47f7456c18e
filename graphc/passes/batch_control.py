"""Batching of control flow: each body runs in rounds, over just the rows that are live.

A scan's round is a position, a fold's a depth, a while loop's a step. A branch needs no loop: it is
a ragged axis of length 0 or 1.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.ir.arrays import full, reduce, reshape
from graphc.ir.elementwise import cast, eq, maximum, where
from graphc.ir.example import Branch, Checked, Fold, InOrder, Scan, While, halves
from graphc.ir.graph import fresh_tag
from graphc.ir.leaves import as_node, constant, iota
from graphc.ir.loops import (
    Live,
    Remaining,
    final,
    iterate,
    loop,
    new_round,
    round_rows,
    table,
)
from graphc.ir.node import Node, Shape
from graphc.ir.program import placeholders
from graphc.ir.rows import depths, gather, inverse, offsets, ranks, scatter
from graphc.passes.frames import Batched, Frame, fixed, ragged
from graphc.passes.spaces import Segments, Space, widen

CHILD_CHECK = Checked("a child in `fold` (which must be an earlier row, or -1)", wrap=False)


def _take(stored: Node, source: Space, shape: Shape, space: Space, index: Node) -> Batched:
    """For each row of `space`, the rows `index` of a value of `shape` that is held in `source`."""
    rows = gather(stored, space.follow(index, source, ragged(shape)))
    return Batched(rows, index.shape[1:] + shape, space)


def _put(frame: Frame, value: Node, target: Space, index: Node) -> Node:
    """`value` sent from each of the frame's rows to the row `index` of `target`."""
    dims = ragged(value.shape)
    rows = frame.space.follow(index, target, dims)
    return scatter(frame.rows(value), rows, target.extend(dims).size)


def _report(frame: Frame, faults: Node, space: Space) -> None:
    worst = scatter(faults, space.rows_in(frame.space), frame.space.size, "max")
    frame.report(maximum(worst, 0))


class _Rounds:
    """A `Loop` over `items`, each of which is computed in the round that `keys` gives it.

    `tally` is the same keys in any order. Loops that share it have the same rounds. With none, the
    items have a round each, in their order or in reverse, and so need no sorting.
    """

    def __init__(self, frame: Frame, items: Segments, keys: Node, tally: Node | None) -> None:
        self.frame, self.items = frame, items
        if tally is None:
            count, bounds, self.rank = items.size, iota(items.size + 1), keys
        else:
            count = maximum(reduce(tally, "max"), -1) + 1
            bounds = offsets(scatter(full(tally.shape, 1, "int64"), tally, count))
            self.rank = ranks(keys, bounds)
        self.packed = Space(items.size, items, keys if tally is None else inverse(self.rank))
        self.round = new_round(count, bounds, items.size)
        self.rows = round_rows(self.round)
        self.live = Space(self.rows.shape[0], self.packed, self.rows)
        self.increments: dict[Node, Node] = {}

        # State lives in slots: one for each packed item, then a spare for each row of the frame.
        self.end = as_node(items.size)
        slot = iota(items.size + frame.space.size)
        owner = gather(self.packed.rows_in(frame.space), where(slot < self.end, slot, 0))
        owner = where(slot < self.end, owner, slot - self.end)
        self.slots = Space(slot.shape[0], frame.space, owner)
        self.spare = iota(frame.space.size) + self.end

    def this_round(self, by_item: Node) -> Node:
        return gather(gather(by_item, self.packed.up), self.rows)

    def slot_of(self, item: Node, exists: Node, otherwise: Node) -> Node:
        return where(exists, gather(self.rank, where(exists, item, 0)), otherwise)

    def enter(self, scope: Node, bound: Mapping[Node, Batched]) -> Frame:
        position = Batched(self.this_round(self.items.position), (), self.live)
        return self.frame.inner(self.live, self.end > 0, {scope: position, **bound})

    def collect(self, increment: Node) -> Node:
        """A new table that starts from zeros."""
        collected = table(self.round, full(increment.shape, 0, increment.dtype))
        self.increments[collected] = increment
        return collected

    def close(self, body: Frame) -> Node:
        if body.fault is None:
            return loop(self.round, self.increments)
        faults = self.collect(scatter(body.fault, self.rows, self.items.size))
        region = loop(self.round, self.increments)
        _report(self.frame, final(region, faults), self.packed)
        return region

    def stacked(self, stored: Node, source: Space, shape: Shape) -> Batched:
        """The packed values of all items, back in their order, as a value of `shape`."""
        space, length = self.frame.space, shape[0]
        if isinstance(length, int):
            return _take(stored, source, shape[1:], space, reshape(self.rank, [space.size, length]))
        return Batched(_take(stored, source, shape[1:], self.items, self.rank).node, shape, space)


def _scan(
    frame: Frame,
    scope: Node,
    items: Segments,
    carried: Sequence[Node],
    ys: Sequence[tuple[Node, Shape]] = (),
    reverse: bool = False,
) -> list[Batched]:
    """An item's slot holds the carry that it starts from, and the spare holds the last carry."""
    is_alone = frame.space.size == 1
    lengths = as_node(items.size) if is_alone else gather(items.counts, items.up)
    remaining = lengths - 1 - items.position
    done, to_do = (remaining, items.position) if reverse else (items.position, remaining)
    rounds = _Rounds(frame, items, done, None if is_alone else items.position)
    if is_alone:
        first, following = full([1], 0, "int64"), rounds.rows + 1
    else:
        start = gather(items.starts, iota(frame.space.size)) + (items.counts - 1 if reverse else 0)
        first = rounds.slot_of(start, items.counts > 0, rounds.spare)
        successor = iota(items.size) + (-1 if reverse else 1)
        following = rounds.this_round(rounds.slot_of(successor, to_do > 0, items.up + rounds.end))

    carries, nexts = halves(carried)
    tables = [table(rounds.round, _put(frame, c.operands[1], rounds.slots, first)) for c in carries]
    bound = {
        carry: _take(stored, rounds.slots, carry.shape, rounds.live, rounds.rows)
        for carry, stored in zip(carries, tables, strict=True)
    }
    body = rounds.enter(scope, bound)
    for stored, value in zip(tables, nexts, strict=True):
        rounds.increments[stored] = _put(body, value, rounds.slots, following)
    outputs = [rounds.collect(_put(body, y, rounds.packed, rounds.rows)) for y, _ in ys]
    region = rounds.close(body)
    return [
        _take(final(region, stored), rounds.slots, carry.shape, frame.space, rounds.spare)
        for carry, stored in zip(carries, tables, strict=True)
    ] + [
        rounds.stacked(final(region, stored), rounds.packed, shape)
        for (_, shape), stored in zip(ys, outputs, strict=True)
    ]


def scan(frame: Frame, node: Node, op: Scan) -> list[Batched]:
    scope, length, *rest = node.operands
    dim = iota(length).shape[0]
    ys = [(y, (dim, *y.shape)) for y in rest[2 * op.carries :]]
    return _scan(frame, scope, frame.space.child(dim), rest[: 2 * op.carries], ys, op.reverse)


def fold(frame: Frame, node: Node, op: Fold) -> list[Batched]:
    """An item's slot holds its state, and the spare holds `empty`."""
    scope, children, *rest = node.operands
    length, arity = children.shape
    items = frame.space.child(length)
    local = reshape(frame.rows(children), [items.size, arity])
    exists = (local >= 0) & (local < widen(items.position, 2))
    bad = cast(~exists & ~eq(local, -1), "int64")
    _report(frame, reduce(bad * frame.code(CHILD_CHECK), "max", [1]), items)
    child = where(exists, local + widen(gather(items.starts, items.up), 2), -1)
    depth = depths(child)
    rounds = _Rounds(frame, items, depth, depth)
    slots = rounds.this_round(rounds.slot_of(child, exists, widen(items.up + rounds.end, 2)))

    stacks, states = halves(rest)
    empties = [_put(frame, stack.operands[1], rounds.slots, rounds.spare) for stack in stacks]
    tables = [table(rounds.round, empty) for empty in empties]
    bound = {
        stack: _take(stored, rounds.slots, stack.shape[1:], rounds.live, slots)
        for stack, stored in zip(stacks, tables, strict=True)
    }
    body = rounds.enter(scope, bound)
    for stored, state in zip(tables, states, strict=True):
        rounds.increments[stored] = _put(body, state, rounds.slots, rounds.rows)
    region = rounds.close(body)
    return [
        rounds.stacked(final(region, stored), rounds.slots, (length, *state.shape))
        for state, stored in zip(states, tables, strict=True)
    ]


class _Steps:
    """An `Iterate` over the rows of `space` for which `start` holds. It counts their steps."""

    def __init__(self, space: Space, start: Node) -> None:
        self.space = space
        self.remaining = Remaining(fresh_tag())(Segments(space, cast(start, "int64")).up)
        self.rows = Live()(self.remaining)
        self.counts = table(self.remaining, full([space.size], 0, "int64"))
        self.step = gather(self.counts, self.rows)

    def run(
        self, frame: Frame, scope: Node, live: Space, carried: Mapping[Node, tuple[Node, Node]]
    ) -> tuple[Frame, dict[Node, Node]]:
        """The body, and each table's write. `carried` has each carry's first and next value."""
        tables = {carry: table(self.remaining, first) for carry, (first, _) in carried.items()}
        bound = {c: _take(t, self.space, c.shape, live, self.rows) for c, t in tables.items()}
        bound[scope] = Batched(self.step, (), live)
        body = frame.inner(live, self.remaining > 0, bound)
        body.differentiable = False
        writes = {t: _put(body, carried[c][1], self.space, self.rows) for c, t in tables.items()}
        writes[self.counts] = scatter(self.step + 1, self.rows, self.space.size)
        return body, writes

    def close(self, frame: Frame, body: Frame, keep: Node, writes: dict[Node, Node]) -> list[Node]:
        """The last value of each table in `writes`. A row that fails a check stops there."""
        if body.fault is None:
            region = iterate(self.remaining, keep, writes)
        else:
            faults = table(self.remaining, full([frame.space.size], 0, "int64"))
            failed = {faults: scatter(body.fault, body.space.up, frame.space.size)}
            region = iterate(self.remaining, keep & eq(body.fault, 0), writes | failed)
            frame.report(final(region, faults))
        return [final(region, stored) for stored in writes]


def while_loop(frame: Frame, node: Node, op: While) -> list[Batched]:
    """Iterating keeps no history. For a gradient, the counted steps are replayed as a scan."""
    scope, start, again, *carried = node.operands
    space, (carries, nexts) = frame.space, halves(carried)
    steps = _Steps(space, frame.rows(start))
    values = {c: (frame.rows(c.operands[1]), new) for c, new in zip(carries, nexts, strict=True)}
    body, writes = steps.run(frame, scope, Space(steps.remaining, space, steps.rows), values)
    *lasts, counts = steps.close(frame, body, body.rows(again), writes)
    # Inside another region, a weight may also come in by that region's carry.
    if frame.differentiable and (node.free or placeholders([node], "variable")):
        results = _scan(frame, scope, Segments(space, counts), carried)
    else:
        results = [Batched(x, carry.shape, space) for x, carry in zip(lasts, carries, strict=True)]
    return [*results, Batched(counts, (), space)]


def in_order(frame: Frame, node: Node, op: InOrder) -> list[Batched]:
    """One live row, which visits each example in turn."""
    scope, *carried = node.operands
    examples, (carries, nexts) = frame.space, halves(carried)
    if examples.size == 1:
        bound = {carry: frame[carry.operands[1]] for carry in carries}
        bound[scope] = Batched(constant(0, "int64"), (), None)
        body = frame.inner(examples, constant(True, "bool"), bound)
        lasts = [body.rows(value) for value in nexts]
        if body.fault is not None:
            frame.report(body.fault)
    else:
        count = as_node(examples.size)
        steps = _Steps(Space(1, examples, iota(1)), reshape(count > 0, [1]))
        values = {
            carry: (reshape(frame[carry.operands[1]].node, [1, *fixed(carry.shape)]), new)
            for carry, new in zip(carries, nexts, strict=True)
        }
        body, writes = steps.run(frame, scope, Space(steps.remaining, examples, steps.step), values)
        lasts = steps.close(frame, body, steps.step + 1 < count, writes)[:-1]
    return [Batched(reshape(x, x.shape[1:]), x.shape[1:], None) for x in lasts]


def branch(frame: Frame, node: Node, op: Branch) -> list[Batched]:
    scope, taken, *values = node.operands
    takers = Segments(frame.space, cast(frame.rows(taken), "int64"))
    step = Batched(constant(0, "int64"), (), None)
    body = frame.inner(takers, as_node(takers.size) > 0, {scope: step})
    results = [Batched(_put(body, x, frame.space, takers.up), x.shape, frame.space) for x in values]
    if body.fault is not None:
        _report(frame, body.fault, takers)
    return results
