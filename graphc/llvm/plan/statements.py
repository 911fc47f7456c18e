"""A schedule: the statements that one step of a program runs, in order."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from graphc.ir.arrays import Reduction, fixed_size
from graphc.ir.graph import walk
from graphc.ir.leaves import numpy_dtype
from graphc.ir.node import Dim, DType, Node
from graphc.llvm.plan.formulas import AXES, Buffer, Load, Total, buffer_of, loads

EXAMPLE = AXES[0]
"""The only axis of a kernel's domain on which the extents of the others may depend."""


class Range(NamedTuple):
    """The span of a loop, as formulas."""

    start: Dim
    stop: Dim
    expected: int
    """A guess at its length, for choosing tiles."""
    is_bounded: bool = True
    """Whether the guess is also the most that it is likely to be."""


def expected_points(spans: Iterable[Range]) -> int:
    return math.prod(span.expected for span in spans)


class Store(NamedTuple):
    place: Node
    """The load that would read the element back."""
    value: Node
    combine: Reduction | None = None
    """How the value joins what is there, unless it replaces it."""
    collides: bool = False
    """Whether two elements may go to one place, so that threads cannot share the work."""


@dataclass(eq=False, frozen=True)
class Kernel:
    """For each point of `domain`: take the totals over `reduced`, then make the stores."""

    domain: tuple[Range, ...]
    reduced: tuple[Range, ...]
    stores: list[Store]
    inner_stores: Sequence[Store] = ()
    """Made at each point of `reduced` too, once the totals have taken their terms there."""

    @property
    def all_stores(self) -> list[Store]:
        return [*self.inner_stores, *self.stores]

    @property
    def spans(self) -> tuple[Range, ...]:
        """The domain, or for a scalar, one axis of length 1."""
        return self.domain or (Range(0, 1, 1),)

    @property
    def places(self) -> list[Node]:
        return [store.place for store in self.stores]

    @property
    def terms(self) -> list[Node]:
        """The formulas that are evaluated at each point of `reduced`."""
        inner = [x for store in self.inner_stores for x in (store.place, store.value)]
        return [term for total in self.totals for term in total.operands] + inner

    @property
    def is_in_place(self) -> bool:
        return not set(self.reads).isdisjoint(self.writes)

    @property
    def writes_panels(self) -> bool:
        return any(buffer_of(place).panels for place in self.places)

    @property
    def collides(self) -> bool:
        return any(store.collides for store in self.stores)

    @property
    def is_product(self) -> bool:
        return any(total.op == Total("dot") for total in self.totals)

    @property
    def is_by_example(self) -> bool:
        return any(isinstance(x.stop, Node) and EXAMPLE in x.stop.free for x in self.domain)

    @cached_property
    def _formulas(self) -> list[Node]:
        """All that is evaluated. A store's place is not: only its offset."""
        ends = [end for span in self.domain + self.reduced for end in (span.start, span.stop)]
        used = [x for store in self.all_stores for x in (*store.place.operands, store.value)]
        return walk(used + [end for end in ends if isinstance(end, Node)])

    @cached_property
    def totals(self) -> list[Node]:
        return [node for node in self._formulas if isinstance(node.op, Total)]

    @cached_property
    def loads(self) -> list[Node]:
        return [node for node in self._formulas if isinstance(node.op, Load)]

    @cached_property
    def sizes(self) -> list[Node]:
        """The loads of lone integers that it leaves unchanged."""
        lone = [x for x in self.loads if x.dtype == "int64" and not buffer_of(x).shape]
        return [x for x in lone if not x.free and buffer_of(x) not in self.writes]

    @cached_property
    def reads(self) -> list[Buffer]:
        combined = [store.place for store in self.stores if store.combine]
        return list(dict.fromkeys(map(buffer_of, self.loads + combined)))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer_of(store.place) for store in self.all_stores))

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(self.writes + self.reads))

    def signature(self) -> Hashable:
        """Equal for kernels that differ only in which buffers they take, and so can share code."""
        numbers: dict[object, int] = {x: i for i, x in enumerate([*self.buffers, *self._formulas])}

        def entry(node: Node) -> Hashable:
            op = node.op
            head = (
                (numbers[op.buffer], node.dtype, op.buffer.layout) if isinstance(op, Load) else op
            )
            return head, *(numbers[operand] for operand in node.operands)

        spans = [
            [tuple((numbers[x],) if isinstance(x, Node) else x for x in span) for span in group]
            for group in (self.domain, self.reduced)
        ]
        stores = [
            (entry(s.place), numbers[s.value], s.combine, s.collides) for s in self.all_stores
        ]
        return tuple(map(tuple, [map(entry, self._formulas), stores, *spans]))


def _buffers(*sizes: Dim) -> list[Buffer]:
    return [buffer_of(load) for load in loads(size for size in sizes if isinstance(size, Node))]


class Lines(NamedTuple):
    """How a routine that runs along an axis sees its operand: as rows, cut into segments."""

    dtype: DType
    rows: int
    """For each place along the operand's first axis."""
    columns: int
    length: int | None
    """Of each segment, or None if the rows' positions say."""
    reverse: bool


@dataclass(eq=False)
class Routine:
    """One of the sequential routines. It takes its options, its buffers, then its sizes."""

    name: str
    inputs: list[Buffer]
    writes: list[Buffer]
    sizes: list[Dim]
    options: tuple[Lines, ...] = ()

    @property
    def reads(self) -> list[Buffer]:
        return self.inputs + _buffers(*self.sizes)


@dataclass(eq=False)
class SmallLoop:
    """A loop whose body is formulas for one row, so that its carries stay in registers."""

    carried: dict[Node, Node]
    """The load of each carry, with its value in the next round."""
    stores: list[Store]
    cycles: int

    @property
    def buffers(self) -> list[Buffer]:
        used = [*self.carried, *self.carried.values(), *(x for s in self.stores for x in s[:2])]
        return list(dict.fromkeys(_buffers(*used)))


@dataclass(eq=False)
class Recurrence(SmallLoop):
    """A whole `Loop`, which makes its stores for each of `rows` in turn. `cycles` is for all."""

    rows: Node
    reverse: bool
    width: int
    """Of each value: 1, or the size of a last axis along which it is a vector."""

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(self.buffers + _buffers(self.rows)))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer_of(store.place) for store in self.stores))


class Queue(NamedTuple):
    """The live rows of an `Iterate`, from which the threads of a `Burst` take theirs."""

    rows: Buffer
    length: Buffer
    is_live: Buffer
    """For each: it starts true, and is cleared when the row finishes."""
    taken: Buffer
    rounds: Buffer
    """How many all threads have run. Like `taken`, it starts at 0."""


@dataclass(eq=False)
class Burst(SmallLoop):
    """Rounds of an `Iterate`, for some milliseconds. `cycles` is for one round of a vector.

    Each of `width` lanes has a row, and takes the next one when that finishes.
    Very few rows go one at a time, and vectors then compute `ahead` for `width` rounds at once.
    """

    keep: Node
    invariants: list[Node]
    """What differs from row to row, but not from round to round."""
    counts: list[Node]
    """The carries that go up by 1 in each round."""
    multiples: list[Node]
    """Of counts, by constants. Lanes keep them by adding: few CPUs multiply vectors of int64."""
    ahead: list[Node]
    """What is costly and depends on no other carry, as noise does."""
    width: int
    fewest: int | None
    """The live rows that repay lanes, or None if there will hardly be several."""
    is_shared: bool
    queue: Queue

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.queue, *self.buffers, *_buffers(self.keep)]))

    @cached_property
    def writes(self) -> list[Buffer]:
        places = [*self.carried, *(store.place for store in self.stores)]
        return list(dict.fromkeys([*map(buffer_of, places), *self.queue[2:]]))


@dataclass(eq=False)
class Repeat:
    """Runs `body` with `counter` at each of `count` values, or with no count, while it is not 0."""

    counter: Buffer
    count: Dim | None
    reverse: bool
    body: list[Statement]
    writes: list[Buffer]
    """The buffers from outside that it changes."""
    reads: list[Buffer] = field(init=False)

    def __post_init__(self) -> None:
        inside = {buffer for statement in self.body for buffer in statement.writes}
        used = _buffers(self.count or 0) + [b for part in self.body for b in needs(part)]
        self.reads = list(dict.fromkeys([b for b in used if b not in inside] + self.writes))


@dataclass(eq=False)
class ParallelLoops:
    """Loops of which none reads what another writes, so that each can have a thread."""

    loops: list[Repeat]

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for loop in self.loops for buffer in loop.writes]


@dataclass(eq=False)
class Halt:
    """Ends the call if the flag is set. No variable changes before it."""

    reads: list[Buffer]
    writes: list[Buffer] = field(default_factory=list)


Statement: TypeAlias = Kernel | Routine | Recurrence | Burst | Repeat | ParallelLoops | Halt


def needs(statement: Statement) -> list[Buffer]:
    """What a statement reads, and what the sizes of the buffers that it writes are read from."""
    return statement.reads + _buffers(*(buffer.rows or 0 for buffer in statement.writes))


class Footprint:
    """The buffers that some statements touch, which tells what may be moved past them."""

    def __init__(self, used: Iterable[Buffer] = ()) -> None:
        self._used, self._written = set(used), set[Buffer]()

    def add(self, statement: Statement) -> None:
        self._used.update(needs(statement), statement.writes)
        self._written.update(statement.writes)

    def clashes_with(self, statement: Statement) -> bool:
        overwrites = not self._used.isdisjoint(statement.writes)
        return overwrites or not self._written.isdisjoint(needs(statement))


def flatten(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Repeat):
            yield from flatten(statement.body)
        elif isinstance(statement, ParallelLoops):
            yield from flatten(statement.loops)


@dataclass(eq=False, frozen=True)
class Port:
    """A buffer that is this step's part of one of the caller's arrays."""

    role: str
    """`data`, `step` or `output`."""
    name: str
    axis: str | None
    buffer: Buffer

    @cached_property
    def stride(self) -> int:
        """The bytes of one row along `axis`, or of one step's value."""
        shape = self.buffer.shape if self.axis is None else self.buffer.shape[1:]
        return fixed_size(shape) * numpy_dtype(self.buffer.dtype).itemsize


@dataclass
class Schedule:
    statements: list[Statement]
    ports: list[Port]
    sizes: dict[str, Buffer]
    variables: dict[str, Buffer]
    constants: dict[Node, Buffer]

    @cached_property
    def fixed_weights(self) -> dict[Buffer, str]:
        """The variables that no step changes, with their names."""
        written = {buffer for statement in self.statements for buffer in statement.writes}
        return {buffer: name for name, buffer in self.variables.items() if buffer not in written}
