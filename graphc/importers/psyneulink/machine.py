"""Runs imperative code on numbers that are partly known, and leaves the rest as a graph.

Code reads and writes slots. What is known stays in Python, so a branch on it costs nothing, and
a short loop is unrolled. A branch on data selects between the slots' values, a loop on data becomes
a `while_loop`, and a slot that one trial leaves to the next becomes a state.

Which slots a loop must carry is known only after its body has run. So a trial is traced again and
again, each time adding to a `Plan`, until one trace finds nothing new. That one is the result.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphc.control import while_loop
from graphc.importers.psyneulink.components import Unsupported
from graphc.importers.psyneulink.traced import (
    Signal,
    Traced,
    array,
    both,
    copied,
    either,
    is_identical,
    is_ragged,
    negated,
    node_of,
    truth,
    value_of,
)
from graphc.ir.node import Node
from graphc.value import Value

Slot: TypeAlias = Any
"""Any key. Its first value comes from the function that the machine is given."""

MOST_ROUNDS = 1_000_000
"""A loop without a limit of its own is given up after so many, so that a sweep cannot hang."""

_MOST_UNROLLED = 12
_TRIAL, _BRANCH, _OVERRAN = "trial", "branch", "overran"


class Plan:
    """What earlier traces found at each site: a loop, the branches, or the end of the trial."""

    def __init__(self) -> None:
        self.changed: dict[Hashable, dict[Slot, Signal]] = {_TRIAL: {}}
        """The slots that a trial or a rolled loop changes, with zeros in the form of each."""
        self.needed: dict[Hashable, set[Slot]] = defaultdict(set)
        """The slots that are read on the other side of a site."""
        self.is_settled = False


class _Dropped(NamedTuple):
    """Stands for a value that was not taken across a site, since nothing was known to read it."""

    site: Hashable
    slot: Slot
    zeros: Signal
    sources: tuple[Any, ...] = ()


class Machine:
    """One trace of a trial. `first` gives the value with which a slot starts."""

    def __init__(self, plan: Plan, first: Callable[[Slot], Any]) -> None:
        self._plan, self._first = plan, first
        self._slots: ChainMap[Slot, Any] = ChainMap({_OVERRAN: False})
        self._facts: dict[Node, bool] = {}
        self._guard: Signal = True
        self._states: dict[Slot, list[Value]] = {}
        self._depth = 0
        plan.is_settled = True

    @property
    def is_unconditional(self) -> bool:
        """Whether the present code runs outside all loops and branches on data."""
        return not self._depth

    def begin(self, state: Callable[[Slot, list[Signal]], list[Value]]) -> None:
        """`state` makes a state from each vector of a slot's first value."""
        for slot, zeros in self._plan.changed[_TRIAL].items():
            if slot in self._plan.needed[_TRIAL]:
                self._states[slot] = state(slot, _vectors(self._first(slot), zeros))
                self._slots[slot] = _rebuilt(zeros, iter(self._states[slot]))
            else:
                self._slots[slot] = _Dropped(_TRIAL, slot, zeros)

    def end(self) -> list[tuple[Value, Value]]:
        """Each state with its next value."""
        written = {slot: x for slot, x in self._slots.items() if slot != _OVERRAN}
        self._note_changes(_TRIAL, written, self._first)
        forms = self._plan.changed[_TRIAL]
        return [
            (state, value_of(new))
            for slot, states in self._states.items()
            for state, new in zip(states, _vectors(self.result(slot), forms[slot]), strict=True)
        ]

    def get(self, slot: Slot) -> Any:
        return self._read(self.entry(slot))

    def result(self, slot: Slot) -> Signal:
        """A slot's value, or NaN if a loop was given up."""
        overran, value = self.get(_OVERRAN), self.get(slot)
        return value if overran is False or _is_boolean(value) else np.where(overran, np.nan, value)

    def entry(self, slot: Slot) -> Any:
        """What a slot holds, for `set` alone. Unlike `get`, it does not count as reading."""
        return self._slots[slot] if slot in self._slots else self._first(slot)

    def set(self, slot: Slot, value: Any) -> None:
        self._slots[slot] = value

    def increment(self, slot: Slot, by: Callable[[], Signal] = lambda: 1) -> None:
        """A count that nothing reads costs nothing."""
        if not isinstance(count := self.entry(slot), _Dropped):
            self.set(slot, count + by())

    def decided(self, condition: Signal) -> Signal:
        """A `bool` wherever the enclosing loops and branches settle it."""
        condition = truth(condition)
        if isinstance(condition, bool):
            return condition
        return self._facts.get(node_of(condition), condition)

    def when(self, condition: Signal, action: Callable[[], object]) -> None:
        condition = self.decided(condition)
        if isinstance(condition, bool):
            if condition:
                action()
            return
        with self._inside(both(self._guard, condition)) as written:
            self._assume(condition)
            action()
        for slot, new in written.items():
            if not _is_same(old := self.entry(slot), new):
                if slot in self._plan.needed[_BRANCH] or slot == _OVERRAN:
                    old = _like(self._read(old), _zeros(new))
                    self.set(slot, np.where(condition, self._read(new), old))
                else:
                    self.set(slot, _Dropped(_BRANCH, slot, _zeros(new), (old, new)))

    def provided(self, condition: Signal, test: Callable[[], Signal]) -> Signal:
        """Python's `condition and test()`, for a test that may write."""
        outcomes = [False]
        self.when(condition, lambda: outcomes.append(self.decided(test())))
        return both(self.decided(condition), outcomes[-1])

    def peek(self, test: Callable[[], Signal]) -> Signal | None:
        """What `test` would give now, or None if it would write."""
        with self._inside(self._guard) as written:
            outcome = truth(test())
        return None if written else outcome

    def loop(
        self,
        site: Hashable,
        test: Callable[[], Signal],
        body: Callable[[], object],
        *,
        starts: bool = False,
        limit: float = np.inf,
    ) -> None:
        """`while test(): body()`. With `starts`, the first round needs no test.

        `limit` is a number of rounds by which `test` is known to fail.
        """
        going = starts or self.decided(test())
        for _ in range(1 if site in self._plan.changed else _MOST_UNROLLED):
            if going is True:
                body()
                going = self.decided(test())
        if going is not False:
            overran = self._roll(site, going, test, body)
            if limit > MOST_ROUNDS:
                self.set(_OVERRAN, either(self.get(_OVERRAN), overran))

    def _roll(
        self, site: Hashable, going: Signal, test: Callable[[], Signal], body: Callable[[], object]
    ) -> Signal:
        """The remaining rounds as a `while_loop`. Returns whether it was given up."""
        forms = dict(self._plan.changed.setdefault(site, {}))
        carried = [slot for slot in forms if slot in self._plan.needed[site] or slot == _OVERRAN]
        dropped = {x: _Dropped(site, x, forms[x], (self.entry(x),)) for x in forms}
        is_endless = []

        def pack() -> list[list[Value]]:
            return [[*map(value_of, _vectors(self.get(slot), forms[slot]))] for slot in carried]

        def unpack(carry: list[list[Value]]) -> None:
            self._slots.update(dropped)
            for slot, vectors in zip(carried, carry, strict=True):
                self.set(slot, _rebuilt(forms[slot], iter(vectors)))

        def step(carry: Any) -> Any:
            with self._inside(True):
                unpack(carry[1])
                if isinstance(holds := self.peek(test), Traced):
                    self._assume(holds)
                with self._inside(True) as written:
                    body()
                    again, new = truth(test()), pack()
                is_endless.append(again is True)
                self._note_changes(site, written, self.entry)
            return value_of(again), new

        start = value_of(both(self._guard, going)), pack()
        (unfinished, last), _ = while_loop(lambda x: x[0], step, start, max_steps=MOST_ROUNDS)
        unpack(last)
        if is_endless[-1]:
            raise Unsupported("it would run forever")
        return Traced(unfinished)

    @contextmanager
    def _inside(self, guard: Signal) -> Iterator[dict[Slot, Any]]:
        """Collects what is written meanwhile, and leaves the slots as they were."""
        outer = self._slots, self._facts, self._guard, self._depth
        written: dict[Slot, Any] = {}
        self._slots, self._facts = self._slots.new_child(written), dict(self._facts)
        self._guard, self._depth = guard, self._depth + 1
        try:
            yield written
        finally:
            self._slots, self._facts, self._guard, self._depth = outer

    def _assume(self, condition: Traced) -> None:
        self._facts |= {node_of(condition): True, node_of(negated(condition)): False}

    def _note_changes(
        self, site: Hashable, written: dict[Slot, Any], before: Callable[[Slot], Any]
    ) -> None:
        forms = self._plan.changed[site]
        for slot, new in written.items():
            is_change = slot in forms or not _is_same(before(slot), new)
            if is_change and not is_identical(forms.get(slot), zeros := _zeros(new)):
                forms[slot], self._plan.is_settled = zeros, False

    def _read(self, entry: Any) -> Any:
        """For a dropped value it gives a stand-in, and sees to it that the next trace has it."""
        if not isinstance(entry, _Dropped):
            return entry
        self._plan.is_settled = False
        pending, seen = [entry], set()
        for source in pending:
            if isinstance(source, _Dropped) and id(source) not in seen:
                seen.add(id(source))
                self._plan.needed[source.site].add(source.slot)
                pending += source.sources
        return copied(entry.zeros)


def _is_same(a: Any, b: Any) -> bool:
    is_dropped = isinstance(a, _Dropped) or isinstance(b, _Dropped)
    return a is b or (not is_dropped and is_identical(a, b))


def _is_boolean(x: Signal) -> bool:
    return not is_ragged(x) and (value_of(x) if isinstance(x, Traced) else array(x)).dtype == bool


def _zeros(x: Any) -> Signal:
    if isinstance(x, _Dropped):
        return x.zeros
    return np.zeros_like(array(x), bool if _is_boolean(x) else float)


def _like(x: Signal, zeros: Signal) -> Signal:
    """PsyNeuLink starts some values in a shape other than the one that running gives them."""
    x = array(x)
    if is_ragged(zeros):
        return array([_like(x[i % len(x)] if x.ndim else x, y) for i, y in enumerate(zeros)])
    x = x.reshape(zeros.shape) if x.size == zeros.size else np.broadcast_to(x, zeros.shape)
    return x.astype(zeros.dtype)


def _vectors(x: Signal, zeros: Signal) -> list[Signal]:
    x = _like(x, zeros)
    if x.ndim <= 1 and not is_ragged(x):
        return [x]
    return [vector for pair in zip(x, zeros, strict=True) for vector in _vectors(*pair)]


def _rebuilt(zeros: Signal, vectors: Iterator[Value]) -> Traced:
    if zeros.ndim <= 1 and not is_ragged(zeros):
        return Traced(next(vectors))
    return Traced([_rebuilt(item, vectors) for item in zeros])
