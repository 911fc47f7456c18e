"""Plans the loops whose bodies are small enough to keep their carries in registers.

Kernel by kernel, such a loop would spend its rounds on calls, indices and trips to memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import reduce
from operator import add, or_

from graphc.ir.arrays import filled_with
from graphc.ir.elementwise import is_a
from graphc.ir.graph import schedule, walk
from graphc.ir.loops import Round, changes, round_rows, takes_one_row, terms
from graphc.ir.node import Node, is_float
from graphc.ir.rows import Scatter
from graphc.llvm.plan.cost import instructions, is_long_chain, op_cost
from graphc.llvm.plan.elements import Elements
from graphc.llvm.plan.formulas import Load, known, loads
from graphc.llvm.plan.machine import Machine
from graphc.llvm.plan.sizes import Sizes
from graphc.llvm.plan.statements import Burst, Queue, Recurrence, Store
from graphc.llvm.plan.unrolling import LANE, ROW, Unrolled, UnsuitableError

_ROUND_OF_KERNELS = 160
"""The time that a round of kernels spends on calls and on memory, in instructions."""
_LONGEST_BODY = 2000
"""Instructions, with those that only vectors run. More would take seconds to compile."""
_IN_FLIGHT = 600
"""Instructions that keep a core busy. A shorter body runs on two or four vectors at once."""
_WIDEST_CARRY = 4
"""Vectors. More hide the wait for memory anyway."""

Additions = dict[tuple[Node, ...], Node]
"""What a row adds to a table, by index."""


class SmallLoops:
    """Each method takes a loop whose tables have buffers, and gives None if it is not small."""

    def __init__(self, elements: Elements, sizes: Sizes, machine: Machine) -> None:
        self.elements, self.sizes, self.machine = elements, sizes, machine

    def recurrence(self, region: Node) -> Recurrence | None:
        """For a `Loop`. Carries that are whole vectors stay so, unless the body mixes lanes."""
        lasts = {table.shape[-1] for table in changes(region) if table.rank > 1}
        widths = [self.machine.lanes * n for n in range(1, _WIDEST_CARRY + 1)]
        for width in [*lasts.intersection(widths), 0]:
            with suppress(UnsuitableError):
                assert isinstance(width, int)
                return self._recurrence(region, width)
        return None

    def _recurrence(self, region: Node, width: int) -> Recurrence:
        round_ = region.operands[0]
        assert isinstance(round_.op, Round)
        body, reverse = Unrolled(round_, self.elements, width), round_.op.reverse
        additions = {table: _additions(table, x, body) for table, x in changes(region).items()}
        read = set(loads(value for added in additions.values() for value in added.values()))
        before, after = (ROW + 1, ROW) if reverse else (ROW, ROW + 1)
        stores, carried = [], {}
        for table, added in additions.items():
            buffer = self.elements.buffers[table]
            is_chain = takes_one_row(round_) and all(index[:1] == (after,) for index in added)
            for index, value in added.items():
                if is_filled_by_rounds(table, changes(region)[table]):
                    stores.append(Store(buffer[index], _plus_zero(value)))
                elif is_chain and (source := buffer[[before, *index[1:]]]) in read:
                    carried[source] = _next_carry(table, source, buffer[index], value, reverse)
                    stores.append(Store(buffer[index], carried[source]))
                else:
                    stores.append(Store(buffer[index], value, "sum"))

        work = instructions(x for store in stores for x in (store.place, store.value))
        work *= max(self.machine.vectors(width), 1)
        if work * (1 if takes_one_row(round_) else self.sizes.examples) > _to_beat(region):
            raise UnsuitableError
        if width and not all(LANE in store.place.free for store in stores):
            raise UnsuitableError
        total = round_.operands[2]
        cycles = self.sizes(total) * work // 2
        return Recurrence(carried, stores, cycles, self.elements.at(total), reverse, max(width, 1))

    def burst(self, region: Node, queue: Queue) -> Burst | None:
        """For an `Iterate`."""
        remaining, buffers = region.operands[0], self.elements.buffers
        body, stores, carried = Unrolled(remaining, self.elements), [], {}
        try:
            keep = body[region.operands[1]].item()
            for table, write in changes(region).items():
                for index, value in body.sent(write):
                    if index[0] is ROW:
                        carried[buffers[table][index]] = value
                    else:  # only the one row that visits the examples in order does this
                        stores.append(Store(buffers[table][index], value))
        except UnsuitableError:
            return None

        results = [keep, *carried.values(), *(x for store in stores for x in store[:2])]
        nodes = walk(results, lambda x: () if x in carried else x.operands)
        varying = _dependents(nodes, carried)
        counts = [x for x, new in carried.items() if x.dtype == "int64" and new is x + 1]
        # A load cannot run ahead: beyond the last step, its index may be out of range.
        serial = _dependents(nodes, {x for x in varying if isinstance(x.op, Load)} - {*counts})
        rows = next(iter(changes(region))).shape[0]
        has_many_rows = rows != 1 and self.sizes.examples > 1
        work, waited = (sum(op_cost(x.op) for x in part) for part in (varying, serial))
        if work > _LONGEST_BODY or waited > _to_beat(region) * (2 if has_many_rows else 1):
            return None

        def inputs(part: set[Node]) -> list[Node]:
            inner = (node for node in nodes if node in part and node not in carried)
            operands = (x for node in inner for x in node.operands)
            return [x for x in dict.fromkeys([*results, *operands]) if x not in part]

        costly = _dependents(nodes, set(filter(is_long_chain, varying)))
        vectors = max(n for n in (1, 2, 4) if n == 1 or n * work <= _IN_FLIGHT)
        lanes, alone = self.machine.lanes, waited + (work - waited) / self.machine.lanes
        fewest = min(round(vectors * work / max(alone, 1)), vectors * lanes)
        return Burst(
            carried,
            stores,
            cycles=work // 2 + 1,
            keep=keep,
            invariants=[x for x in inputs(varying) if ROW in x.free],
            counts=counts,
            multiples=[x for x in nodes if _is_multiple(x, counts)],
            ahead=[x for x in inputs(serial) if x in costly],
            width=vectors * lanes,
            fewest=max(fewest, 1) if has_many_rows else None,
            is_shared=has_many_rows and self.sizes(rows) >= 2 * vectors * lanes,
            queue=queue,
        )


def is_filled_by_rounds(table: Node, change: Node) -> bool:
    """Whether each round writes just its own rows, so that the table needs no zeros first."""
    binder, initial = table.operands
    if not isinstance(binder.op, Round) or change.op != Scatter("sum") or filled_with(initial) != 0:
        return False
    return change.operands[1:] == (round_rows(binder), binder.operands[2])


def _to_beat(region: Node) -> int:
    """The instructions of a round of kernels, which take each of its small arrays in one vector."""
    steps = schedule(region.operands, region.operands[0])
    return _ROUND_OF_KERNELS + sum(op_cost(step.op) for step in steps)


def _is_multiple(formula: Node, counts: Container[Node]) -> bool:
    return (
        is_a(formula, "mul") and formula.operands[0] in counts and bool(known(formula.operands[1]))
    )


def _dependents(nodes: Sequence[Node], sources: Container[Node]) -> set[Node]:
    """Those of `nodes`, which are in order, that are among the sources or depend on one."""
    found: set[Node] = set()
    for node in nodes:
        if node in sources or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _additions(table: Node, increment: Node, body: Unrolled) -> Additions:
    addends: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
    for term in terms(increment):
        is_sent = term.op == Scatter("sum")
        if not is_sent and not takes_one_row(table.operands[0]):
            raise UnsuitableError
        for index, value in body.sent(term) if is_sent else body.elements(term):
            addends[tuple(index)].append(value)
    join = or_ if table.dtype == "bool" else add
    return {index: reduce(join, values) for index, values in addends.items()}


def _next_carry(table: Node, carry: Node, place: Node, value: Node, reverse: bool) -> Node:
    """`place + value`, in a form that lets the next round wait for the fewest additions."""
    initial = table.operands[1]
    is_first_row = isinstance(initial.op, Scatter) and filled_with(initial.operands[1]) == 0
    if filled_with(initial) != 0 and (reverse or not is_first_row):
        return place | value if table.dtype == "bool" else reduce(add, terms(value), place)
    return value if carry in terms(value) else _plus_zero(value)  # a sum with a carry is not -0


def _plus_zero(value: Node) -> Node:
    """What a blank table makes of it, which turns -0 into 0."""
    return value + 0 if is_float(value.dtype) else value
