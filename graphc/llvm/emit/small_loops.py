"""Emits the loops that keep their carries in registers. Each function takes what its loop reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from graphc.ir.node import Node
from graphc.llvm.emit.builder import KINDS, Count, Function, Local, Module, Value
from graphc.llvm.emit.evaluate import Evaluator, Point, Position
from graphc.llvm.plan.formulas import Buffer, buffer_of
from graphc.llvm.plan.statements import Burst, Recurrence
from graphc.llvm.plan.unrolling import LANE, ROW

_BURST_CYCLES = 32_000_000
"""Only between bursts can the calling thread look for Ctrl-C."""
_CYCLES_PER_ROW = 64
"""More of them for each live row, since all are visited once between bursts."""
_HERE = Point({})


def recurrence_function(module: Module, loop: Recurrence, lanes: int) -> str:
    fn = Function(module, ["ptr noalias"] * len(loop.reads))
    entry = Evaluator(fn, dict(zip(loop.reads, fn.parameters, strict=True)).__getitem__, lanes)
    count, width = entry.count(loop.rows), loop.width

    def at(number: Count) -> Point:
        row = Position(count - 1 - number if loop.reverse else number)
        return Point({ROW: row, LANE: Position(0)}, LANE, width, width, width)

    carries = {place: Local(entry.fork()(place, at(0))) for place in loop.carried}
    for number in fn.range(0, count):
        evaluator, point = entry.fork(), at(number)
        for place, carry in carries.items():
            evaluator.assume(place, point, carry.get())
        evaluator.store_all(loop.stores, point)
        for place, carry in carries.items():
            carry.set(evaluator(loop.carried[place], point))
    return module.define(fn, "recurrence")


def burst_function(module: Module, loop: Burst, lanes: int) -> str:
    counters = loop.queue.taken, loop.queue.rounds
    fn = Function(module, ["ptr" if x in counters else "ptr noalias" for x in loop.reads])
    pointer = dict(zip(loop.reads, fn.parameters, strict=True)).__getitem__
    if loop.has_many_rows:
        with fn.when(pointer(loop.queue.length).load("i64") >= loop.width):
            _Lanes(fn, pointer, loop, loop.width, lanes).run()
            fn.leave()
    _Lanes(fn, pointer, loop, 1, lanes).run()
    return module.define(fn, "burst")


class _Round(Evaluator):
    """Evaluates formulas from the values of some, each of which has a lane for every row."""

    def __init__(
        self, fn: Function, pointer: Callable[[Buffer], Value], given: Mapping[Node, Value]
    ) -> None:
        super().__init__(fn, pointer, 1)
        for formula, value in given.items():
            self.assume(formula, _HERE, value)

    def value(self, formula: Node) -> Value:
        return self(formula, _HERE)

    def addresses(self, place: Node) -> list[Value]:
        start, offsets = self.pointer(buffer_of(place)), self.value(place.operands[0])
        return [start.at(offsets.lane(i), KINDS[place.dtype]) for i in range(offsets.width)]

    def _load(self, place: Node, point: Point) -> Value:
        scalars = [address.load(KINDS[place.dtype]) for address in self.addresses(place)]
        return self.fn.pack(scalars, len(scalars))


class _Lanes:
    """One thread's part of a burst. It stops when a lane finds no row, so no lane is ever idle.

    The lanes' state lies on the stack, where one can be indexed. LLVM holds it in registers for as
    long as all go on.
    """

    def __init__(
        self, fn: Function, pointer: Callable[[Buffer], Value], loop: Burst, width: int, lanes: int
    ) -> None:
        self.fn, self.pointer, self.loop, self.width = fn, pointer, loop, width
        self.lanes = lanes
        self.count = pointer(loop.queue.length).load("i64")
        self.nexts = loop.carried | {x: x + x.operands[1] for x in loop.multiples if width > 1}
        formulas = [*self.nexts, *loop.invariants]
        self.slots = {x: fn.stack(KINDS[x.dtype], width) for x in formulas}
        self.tickets = fn.stack("i64", width)
        """Where each lane's row stands in the queue."""
        self.next, self.end, self.vacant, self.rounds = (
            Local(fn.constant(value, "i64")) for value in (0, 0, 0, 0)
        )
        self.vacant.set(self.all_lanes)

    @property
    def all_lanes(self) -> int:
        """A bit for each, as a signed integer."""
        return -1 if self.width == 64 else (1 << self.width) - 1

    def run(self) -> None:
        fn, queue = self.fn, self.loop.queue
        vectors = -(-self.width // self.lanes)
        most = (self.count * _CYCLES_PER_ROW + _BURST_CYCLES) // (self.loop.cycles * vectors)
        with fn.repeat() as go_on_if:
            for lane in self.each(self.vacant.get()):
                self.fill(lane)
            go_on_if(self.vacant.get().eq(0) & (self.rounds.get() < most))
            self.vacant.set(self.advance(most) ^ self.all_lanes)
            for lane in self.each(self.vacant.get()):
                self.pointer(queue.is_live).at(self.save(lane)).store(fn.constant(0, "i1"))
        for lane in self.each(self.vacant.get() ^ self.all_lanes):
            self.save(lane)
        self.pointer(queue.rounds).fetch_add(self.rounds.get() * vectors)

    def each(self, bits: Value) -> Iterator[Count]:
        """Use with `for`: the lanes whose bits are set."""
        left = Local(bits)
        with self.fn.repeat() as go_on_if:
            go_on_if((bits := left.get()).ne(0))
            is_set = self.fn.constant(1, "i1")
            yield self.fn.call("llvm.cttz.i64", [bits, is_set], "i64") if self.width > 1 else 0
            left.set(bits & (bits - 1))

    def of_row(self, ticket: Value) -> _Round:
        row = self.pointer(self.loop.queue.rows).at(ticket, "i64").load("i64")
        return _Round(self.fn, self.pointer, {ROW: row})

    def fill(self, lane: Count) -> None:
        with self.fn.when(self.next.get().eq(self.end.get())):
            self.next.set(self.pointer(self.loop.queue.taken).fetch_add(self.width))
            self.end.set(self.next.get() + self.width)
        with self.fn.when((ticket := self.next.get()) < self.count):
            self.next.set(ticket + 1)
            self.vacant.set(self.vacant.get() ^ (self.fn.constant(1, "i64") << lane))
            self.tickets.at(lane, "i64").store(ticket)
            row = self.of_row(ticket)
            for formula, slot in self.slots.items():
                slot.at(lane, KINDS[formula.dtype]).store(row.value(formula))

    def save(self, lane: Count) -> Value:
        """Puts a lane's carries back in their tables, and returns its ticket."""
        row = self.of_row(ticket := self.tickets.at(lane, "i64").load("i64"))
        for place in self.loop.carried:
            kind = KINDS[place.dtype]
            row.addresses(place)[0].store(self.slots[place].at(lane, kind).load(kind))
        return ticket

    def state(self) -> dict[Node, Value]:
        width = self.width
        return {x: slot.load(KINDS[x.dtype], width, width) for x, slot in self.slots.items()}

    def advance(self, most: Value) -> Value:
        """Takes rounds until a lane finishes. Returns a bit for each lane that goes on."""
        fn, loop = self.fn, self.loop
        ahead = self.look_ahead() if self.width == 1 and loop.ahead else {}
        first = self.rounds.get()
        stop = first + loop.width if ahead else most
        with fn.repeat(is_hot=True) as go_on_if:
            number = self.rounds.get()
            early = {
                x: at.at(number - first, KINDS[x.dtype]).load(KINDS[x.dtype])
                for x, at in ahead.items()
            }
            body = _Round(fn, self.pointer, self.state() | early)
            news = {place: body.value(new) for place, new in self.nexts.items()}
            keep = body.value(loop.keep).splat(self.width).bitcast(f"i{self.width}", 1).widened()
            for place, value, *_ in loop.stores:
                body.addresses(place)[0].store(body.value(value))
            for place, new in news.items():
                self.slots[place].store(new.splat(self.width))
            self.rounds.set(number + 1)
            go_on_if(keep.eq(self.all_lanes) & (number + 1 < stop))
        return keep

    def look_ahead(self) -> dict[Node, Value]:
        """Where each costly value lies for the next rounds of a lone row."""
        state, width = self.state(), self.loop.width
        state |= {x: state[x] + self.fn.vector(range(width), "i64") for x in self.loop.counts}
        rounds = _Round(self.fn, self.pointer, state)
        places = {x: self.fn.stack(KINDS[x.dtype], width) for x in self.loop.ahead}
        for formula, place in places.items():
            place.store(rounds.value(formula))
        return places
