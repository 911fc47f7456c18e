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
    if loop.fewest:
        with fn.when(pointer(loop.queue.length).load("i64") >= loop.fewest):
            _Lanes(fn, pointer, loop, loop.width).run(loop.fewest, loop.width // lanes)
            fn.leave()
    if loop.fewest != 1:
        _Lanes(fn, pointer, loop, 1).run(1, 1)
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
    """One thread's part of a burst.

    The lanes' state lies on the stack, where one can be indexed. LLVM holds it in registers for as
    long as all go on. An idle lane runs some row in vain, so its loads are in range without a mask.
    """

    def __init__(
        self, fn: Function, pointer: Callable[[Buffer], Value], loop: Burst, width: int
    ) -> None:
        self.fn, self.pointer, self.loop, self.width = fn, pointer, loop, width
        self.length = pointer(loop.queue.length).load("i64")
        self.nexts = loop.carried | {x: x + x.operands[1] for x in loop.multiples if width > 1}
        self.slots = {x: fn.stack(KINDS[x.dtype], width) for x in [*self.nexts, *loop.invariants]}
        self.tickets = fn.stack("i64", width)
        """Where each lane's row stands in the queue."""
        self.next, self.end = Local(fn.constant(0, "i64")), Local(fn.constant(0, "i64"))
        """The tickets that this thread has drawn and not yet used."""
        self.busy, self.rounds = Local(fn.constant(0, "i64")), Local(fn.constant(0, "i64"))

    def run(self, fewest: int, vectors: int) -> None:
        """Until time is up, or fewer than `fewest` lanes are busy."""
        fn, queue = self.fn, self.loop.queue
        most = (self.length * _CYCLES_PER_ROW + _BURST_CYCLES) // (self.loop.cycles * vectors)
        freed = Local(fn.constant(-1, "i64").shift_in_zeros(64 - self.width))
        with fn.repeat() as go_on_if:
            for lane in self.each(freed.get()):
                self.fill(lane)
            busy = self.busy.get()
            is_full_enough = fn.call("llvm.ctpop.i64", [busy], "i64") >= fewest
            go_on_if(is_full_enough & (self.rounds.get() <= most))
            self.busy.set(self.advance(busy, most))
            freed.set(busy ^ self.busy.get())
            for lane in self.each(freed.get()):
                self.pointer(queue.is_live).at(self.save(lane)).store(fn.constant(0, "i1"))
        for lane in self.each(self.busy.get()):
            self.save(lane)
        self.pointer(queue.rounds).fetch_add(self.rounds.get() * vectors)

    def each(self, bits: Value) -> Iterator[Count]:
        """Use with `for`: the lanes whose bits are set."""
        left, is_set = Local(bits), self.fn.constant(1, "i1")
        with self.fn.repeat() as go_on_if:
            go_on_if((bits := left.get()).ne(0))
            yield self.fn.call("llvm.cttz.i64", [bits, is_set], "i64") if self.width > 1 else 0
            left.set(bits & (bits - 1))

    def of_row(self, ticket: Value) -> _Round:
        row = self.pointer(self.loop.queue.rows).at(ticket, "i64").load("i64")
        return _Round(self.fn, self.pointer, {ROW: row})

    def fill(self, lane: Count) -> None:
        with self.fn.when(self.next.get().eq(self.end.get())):
            self.next.set(self.pointer(self.loop.queue.taken).fetch_add(self.width))
            self.end.set(self.next.get() + self.width)
        ticket = self.next.get()
        self.next.set(ticket + 1)
        self.busy.set(self.busy.get() | (ticket < self.length).to("i64") << lane)
        self.tickets.at(lane, "i64").store(ticket)
        row = self.of_row(ticket.at_most(self.length - 1))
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

    def advance(self, busy: Value, most: Value) -> Value:
        """Takes rounds until a busy lane finishes. Returns a bit for each that goes on."""
        fn, loop, first = self.fn, self.loop, self.rounds.get()
        ahead = self.look_ahead() if self.width == 1 else {}
        with fn.repeat(is_hot=True) as go_on_if:
            given, number = self.state(), self.rounds.get()
            for formula, start in ahead.items():
                kind = KINDS[formula.dtype]
                given[formula] = start.at(number - first, kind).load(kind)
            body = _Round(fn, self.pointer, given)
            news = {formula: body.value(new) for formula, new in self.nexts.items()}
            keep = body.value(loop.keep).splat(self.width).bitcast(f"i{self.width}", 1).widened()
            for place, value, *_ in loop.stores:
                body.addresses(place)[0].store(body.value(value))
            for formula, new in news.items():
                self.slots[formula].store(new.splat(self.width))
            self.rounds.set(number + 1)
            has_time = number + 1 < (first + loop.width if ahead else most)
            go_on_if((keep & busy).eq(busy) & has_time)
        return keep & busy

    def look_ahead(self) -> dict[Node, Value]:
        """Where each costly value lies for the next rounds of a lone row."""
        state, width = self.state(), self.loop.width
        state |= {x: state[x] + self.fn.vector(range(width), "i64") for x in self.loop.counts}
        rounds = _Round(self.fn, self.pointer, state)
        places = {x: self.fn.stack(KINDS[x.dtype], width) for x in self.loop.ahead}
        for formula, place in places.items():
            place.store(rounds.value(formula))
        return places
