"""Moving work out of loops, so that many small products become one large one.

Assumes a simplified batched graph. Guarantees that a loop keeps only the tables that are read, that
products of values known before the loop are made before it, and that sums over all its rows, such
as weight gradients, are made after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from graphc.ir.arrays import (
    Broadcast,
    Concat,
    Contract,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    filled_with,
    full,
    reshape,
)
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.graph import rewrite, schedule, substitute, walk
from graphc.ir.leaves import iota
from graphc.ir.loops import Final, Loop, Table, changes, final, loop, table, terms, with_changes
from graphc.ir.node import Node, Op, is_float
from graphc.ir.rows import Gather, Window, gather, scatter
from graphc.ir.sliding import Unfold

ROW_WISE = Elementwise | Cast | Broadcast | Reshape | Transpose | Slice | Concat | Reduce | Contract


def prune(roots: Sequence[Node]) -> list[Node]:
    """Drop the tables that no result depends on."""
    while True:
        read: dict[Node, list[Node]] = defaultdict(list)
        for node in walk(roots):
            if isinstance(node.op, Final):
                read[node.operands[0]].append(node.op.table_of(node.operands[0]))
        needed = {region: _needed(region, tables) for region, tables in read.items()}
        if all(len(keys) == len(changes(region)) for region, keys in needed.items()):
            return list(roots)

        def drop(node: Node, operands: list[Node], needed: dict[Node, set[Op]] = needed) -> Node:
            new = node.with_operands(operands)
            if node not in needed:
                return new
            return with_changes(
                new, {t: x for t, x in changes(new).items() if t.op in needed[node]}
            )

        roots = rewrite(roots, drop)


def _needed(region: Node, tables: list[Node]) -> set[Op]:
    written, binder = changes(region), region.operands[0]

    def sources(node: Node) -> Sequence[Node]:
        return [written[node]] if node in written else node.operands if binder in node.free else ()

    head = with_changes(region, {}).operands
    return {node.op for node in walk([*head, *tables], sources) if node in written}


def lift(roots: Sequence[Node]) -> list[Node]:
    return rewrite_loops(roots, _lifted)


def rewrite_loops(roots: Sequence[Node], finals: Callable[[Node], dict[Node, Node]]) -> list[Node]:
    """Replace each `Loop`, innermost first. `finals` gives the last value of each of its tables."""
    results: dict[Node, dict[Op, Node]] = {}

    def rule(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Final) and isinstance(operands[0].op, Loop):
            if operands[0] not in results:
                results[operands[0]] = {t.op: x for t, x in finals(operands[0]).items()}
            return results[operands[0]][Table(node.op.key)]
        return node.with_operands(operands)

    return rewrite(roots, rule)


def _lifted(region: Node) -> dict[Node, Node]:
    round_, increments = region.operands[0], changes(region)
    unchanged = {t: t.operands[1] for t, x in increments.items() if filled_with(x) == 0}
    changing = [stored for stored in increments if stored not in unchanged]
    totals = substitute([increments[stored] for stored in changing], unchanged)
    body = _Body(loop(round_, dict(zip(changing, totals, strict=True))))
    return unchanged | body.finals()


class _Body:
    def __init__(self, region: Node) -> None:
        self.region = region
        self.round = region.operands[0]
        self.steps = schedule(region.operands, self.round)
        windows = (
            x for x in self.steps if isinstance(x.op, Window) and x.operands[1] is self.round
        )
        self.rows = next(windows, None)
        self.whole: dict[Node, Node] = {}
        """For each value that is known before the loop and has this round's rows: all its rows."""
        self.hoisted: dict[Node, Node] = {}
        if self.rows is not None:
            self._find_hoistable(self.rows)

    def _has_rows(self, node: Node) -> bool:
        """Whether the first axis, and no other, is this round's rows."""
        varies = any(
            isinstance(dim, Node) and dim.free - self.region.free for dim in node.shape[1:]
        )
        return self.rows is not None and node.shape[:1] == self.rows.shape and not varies

    def _find_hoistable(self, rows: Node) -> None:
        total = self.round.operands[2]
        self.whole[rows] = iota(total)
        for node in self.steps:
            if not isinstance(node.op, ROW_WISE | Gather) or not self._has_rows(node):
                continue
            inputs = list(node.operands)
            if isinstance(node.op, Broadcast | Reshape):
                inputs[1:] = [total if size is rows.shape[0] else size for size in inputs[1:]]
            if isinstance(node.op, Gather) and inputs[0] in self.whole:
                continue
            if all(x in self.whole or x.free <= self.region.free for x in inputs):
                self.whole[node] = node.op(*(self.whole.get(x, x) for x in inputs))
                # Cheap float work stays: a table for it would cost more than it saves.
                is_index = not is_float(node.dtype) and rows not in inputs
                if isinstance(node.op, Contract) or is_index or self.hoisted.keys() & set(inputs):
                    self.hoisted[node] = gather(self.whole[node], rows)

    def _sums_rows(self, term: Node) -> bool:
        if isinstance(term.op, Reshape):
            return not any(x.free for x in term.operands[1:]) and self._sums_rows(term.operands[0])
        if not all(self._has_rows(operand) for operand in term.operands):
            return False
        if any(isinstance(operand.op, Unfold) for operand in term.operands):  # never stored
            return False
        if isinstance(term.op, Contract):
            return term.op.left[0] == term.op.right[0] and term.op.left[0] in term.op.summed
        return isinstance(term.op, Reduce) and term.op.kind == "sum" and 0 in term.op.axes

    def finals(self) -> dict[Node, Node]:
        increments = changes(self.region)
        read = {step.operands[0] for step in self.steps if isinstance(step.op, Gather)}
        sunk = {
            stored: [term for term in terms(total) if stored not in read and self._sums_rows(term)]
            for stored, total in increments.items()
        }
        kept = {}
        for stored, total in increments.items():
            if rest := [term for term in terms(total) if term not in sunk[stored]]:
                kept[stored] = reduce(add, rest)

        # What a sunk sum needs from inside the loop is stored, row by row.
        plain = {x: t for t, x in kept.items() if not sunk[t] and filled_with(t.operands[1]) == 0}
        stores: dict[Node, Node] = {}
        for term in (_unshaped(term) for found in sunk.values() for term in found):
            for operand in term.operands:
                if operand not in self.whole and operand not in stores:
                    assert self.rows is not None
                    write = scatter(operand, self.rows, self.round.operands[2])
                    new = table(self.round, full(write.shape, 0, write.dtype))
                    stores[operand] = plain.get(write, new)
                    kept[stores[operand]] = write

        totals = substitute(list(kept.values()), self.hoisted)
        region = loop(self.round, dict(zip(kept, totals, strict=True)))
        whole = self.whole | {operand: final(region, t) for operand, t in stores.items()}
        results = {}
        for stored in increments:
            results[stored] = final(region, stored) if stored in kept else stored.operands[1]
            for term in sunk[stored]:
                inner = _unshaped(term)
                results[stored] += reshape(
                    inner.op(*(whole[x] for x in inner.operands)), term.shape
                )
        return results


def _unshaped(node: Node) -> Node:
    return node.operands[0] if isinstance(node.op, Reshape) else node
