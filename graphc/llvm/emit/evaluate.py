"""Emits the instructions that evaluate formulas, for one element or for a vector of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from graphc.ir.elementwise import Cast, Elementwise, is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant
from graphc.ir.node import Dim, Node
from graphc.ir.program import Fma
from graphc.llvm.emit.bounded import shortened
from graphc.llvm.emit.builder import KINDS, Count, Function, Value
from graphc.llvm.emit.elementwise import EMITTERS, cast, combine
from graphc.llvm.emit.shuffles import transposed
from graphc.llvm.plan.cost import is_long_chain
from graphc.llvm.plan.formulas import (
    Axis,
    Buffer,
    InPanel,
    Load,
    Panel,
    buffer_of,
    computed,
    known,
    stride,
)
from graphc.llvm.plan.statements import Store

Reader: TypeAlias = Callable[[Count], Iterator[Value]]
_Terms: TypeAlias = tuple[tuple[Value, int], ...]


class Position(NamedTuple):
    """`base + offset` along an axis, where `base` is known to be a multiple of `multiple`."""

    base: Count
    offset: int = 0
    multiple: int = 1

    def moved(self, amount: int) -> Position:
        return self._replace(offset=self.offset + amount)

    def keeps_step_with(self, width: int) -> bool:
        """Whether the tile at `base` starts a panel of this width, or lies inside one."""
        lies_inside = width % self.multiple == 0 and self.offset < self.multiple
        return lies_inside or self.multiple % width == 0


class Point(NamedTuple):
    """Where a formula is evaluated: at `length` consecutive positions along `axis`."""

    positions: Mapping[Node, Position]
    axis: Node | None = None
    length: int = 1
    width: int = 1
    """The size of the vectors that hold them. The other lanes hold no meaning."""
    extent: int = 0
    """The size of `axis`, if it is fixed."""

    def reach(self, buffer: Buffer) -> int:
        """How many adjacent elements to load or store: a whole vector, if the rest is padding."""
        fits = self.length < self.width <= self.length + buffer.spare_after(self.extent)
        return self.width if fits else self.length

    def lane(self, number: int) -> Point:
        if self.axis is None:
            return self
        return Point({**self.positions, self.axis: self.positions[self.axis].moved(number)})


class Evaluator:
    """Serves one straight run of code, and evaluates nothing twice in it.

    That is all there is to register tiling: the elements of a tile share what they have in common.
    """

    def __init__(self, fn: Function, pointer: Callable[[Buffer], Value], lanes: int) -> None:
        self.fn, self.pointer, self.lanes = fn, pointer, lanes
        self._known: dict[Hashable, Value] = {}

    def fork(self) -> Evaluator:
        """For a run of code that comes after all that this one has evaluated so far."""
        later = Evaluator(self.fn, self.pointer, self.lanes)
        later._known = dict(self._known)
        return later

    def _key(self, formula: Node, point: Point) -> Hashable:
        spread = point[1:] if point.axis in formula.free and point.width > 1 else None
        return formula, spread, *(point.positions.get(axis) for axis in formula.free)

    def assume(self, formula: Node, point: Point, value: Value) -> None:
        self._known[self._key(formula, point)] = value

    def count(self, size: Dim, positions: Mapping[Node, Position] | None = None) -> Count:
        fixed = known(size)
        if fixed is not None:
            return fixed
        assert isinstance(size, Node)
        return self(size, Point(positions or {}))

    def __call__(self, formula: Node, point: Point) -> Value:
        keys: dict[Node, Hashable] = {}

        def missing(node: Node) -> tuple[Node, ...]:
            keys[node] = self._key(node, point)
            return () if keys[node] in self._known or isinstance(node.op, Load) else node.operands

        for node in walk([formula], missing):
            if keys[node] not in self._known:
                operands = [self._known[keys[x]] for x in missing(node)]
                self._known[keys[node]] = self._emit(node, operands, point)
        return self._known[keys[formula]]

    def spread(self, formula: Node, point: Point) -> Value:
        """As a vector, even if it is the same in all lanes."""
        value = self(formula, point)
        if (value, point.width) not in self._known:
            self._known[value, point.width] = value.splat(max(point.width, value.width))
        return self._known[value, point.width]

    def interleave(self, formulas: Sequence[Node], points: Sequence[Point]) -> None:
        """Evaluate the costly functions for several vectors as one wide vector.

        LLVM splits each of its operations in place, so that the long dependent chains of the
        vectors advance together instead of clogging the core one after the other. The short
        ends of several rows also come to share a register.
        """
        points = sorted(points, key=lambda point: -point.width)
        if len(points) == 1 or points[0].width == 1:
            return
        for node in computed(formulas):
            if is_long_chain(node) and points[0].axis in node.free:
                parts = [self(node.operands[0], x).splat(max(x.width, 2)) for x in points]
                wide, start = self._emit(node, [self.fn.join(parts)], points[0]), 0
                for point, part in zip(points, parts, strict=True):
                    self.assume(node, point, wide.shuffle(range(start, start + point.width)))
                    start += part.width

    def transpose(self, place: Node, points: Sequence[Point]) -> None:
        """Load a vector for each of several rows, where it is the rows that are adjacent in memory.

        Each lane then takes one short load, instead of one for every row.
        """
        first, height, kind = points[0], len(points), KINDS[place.dtype]
        runs = [
            self._address(place, first.lane(min(lane, first.length - 1))).load(kind, height, height)
            for lane in range(first.width)
        ]
        for point, vector in zip(points, transposed(runs), strict=True):
            self.assume(place, point, vector)

    def _emit(self, node: Node, operands: list[Value], point: Point) -> Value:
        op, fn = node.op, self.fn
        match op:
            case Constant():
                return fn.constant(op.array.item(), KINDS[op.dtype])
            case Axis():
                base, offset, _ = point.positions[node]
                first = fn.constant(base + offset if offset else base, "i64")
                is_spread = node is point.axis and point.width > 1
                return first + fn.vector(range(point.width), "i64") if is_spread else first
            case Panel():
                return operands[0] // op.width
            case InPanel():
                return operands[0] % op.width
            case Load():
                return self._load(node, point)
            case Elementwise() | Cast() if value := shortened(node, operands[0]):
                return value
            case Elementwise():
                return EMITTERS[op.name](*operands)
            case Cast():
                return cast(operands[0], KINDS[op.dtype])
            case Fma():
                return operands[0].fma(*operands[1:])
        raise NotImplementedError(f"no instructions for {op.label}")

    def _linear(self, offset: Node, point: Point) -> tuple[_Terms, int]:
        """`offset` as multiples of run-time values, and a constant."""
        op, operands = offset.op, offset.operands
        if (fixed := known(offset)) is not None:
            return (), fixed
        if isinstance(op, Axis):
            base, moved, _ = point.positions[offset]
            return ((), base + moved) if isinstance(base, int) else (((base, 1),), moved)
        if is_a(offset, "add"):
            (left, a), (right, b) = (self._linear(operand, point) for operand in operands)
            return left + right, a + b
        if is_a(offset, "mul") and (factor := known(operands[1])) is not None:
            terms, fixed = self._linear(operands[0], point)
            return tuple((value, times * factor) for value, times in terms), fixed * factor
        if isinstance(op, Panel | InPanel):
            start = point.positions.get(operands[0])
            if start is not None and start.keeps_step_with(op.width):
                return self._in_panels(offset, op, start)
        return ((self(offset, point), 1),), 0

    def _in_panels(self, offset: Node, op: Panel | InPanel, start: Position) -> tuple[_Terms, int]:
        """From the tile's corner, the same distances serve wherever the tile is."""
        panels, within = divmod(start.offset, op.width)
        if isinstance(op, InPanel) and start.multiple % op.width == 0:
            return (), within
        corner = self(offset, Point({offset.operands[0]: Position(start.base)}))
        return ((corner, 1),), within if isinstance(op, InPanel) else panels

    def _split_address(self, place: Node, point: Point) -> tuple[Value, int]:
        """A pointer that the elements of a tile share, and how many elements on this one lies."""
        buffer, kind = buffer_of(place), KINDS[place.dtype]
        terms, fixed = self._linear(place.operands[0], point)
        if (buffer, terms) not in self._known:
            address = self.pointer(buffer)
            for value, times in terms:
                address = address.at(value if times == 1 else value * times, kind)
            self._known[buffer, terms] = address
        return self._known[buffer, terms], fixed

    def _address(self, place: Node, point: Point) -> Value:
        shared, fixed = self._split_address(place, point)
        return shared.at(fixed, KINDS[place.dtype]) if fixed else shared

    def _addresses(self, place: Node, point: Point) -> tuple[list[Value], int | None]:
        """The stride, after one address if it is 0 or 1, else one for each lane."""
        step = (
            stride(place.operands[0], point.axis, self.lanes)
            if point.axis and point.width > 1
            else 0
        )
        lanes = 1 if step in (0, 1) else point.length
        return [self._address(place, point.lane(lane)) for lane in range(lanes)], step

    def _load(self, place: Node, point: Point) -> Value:
        addresses, step = self._addresses(place, point)
        kind = KINDS[place.dtype]
        if step == 1:
            return addresses[0].load(kind, point.reach(buffer_of(place)), point.width)
        scalars = [address.load(kind) for address in addresses]
        return scalars[0] if step == 0 else self.fn.pack(scalars, point.width)

    def reader(self, place: Node, points: Sequence[Point], axis: Node) -> Reader:
        """Loads `place` some steps along `axis` from each point, with nothing left to hoist."""
        kind, apart = KINDS[place.dtype], stride(place.operands[0], axis, self.lanes)
        assert apart is not None
        starts = [self._split_address(place, point.lane(0)) for point in points]
        uses = Counter(shared for shared, _ in starts)

        def read(steps: Count) -> Iterator[Value]:
            moved = {shared: shared.at(steps * apart, kind) for shared in uses}
            if self.fn.module.target.core.splits_indexed_loads:
                moved |= {x: moved[x].in_register() for x in uses if uses[x] > 1}
            for point, (shared, fixed) in zip(points, starts, strict=True):
                varies = point.axis in place.free
                sizes = (point.reach(buffer_of(place)), point.width) if varies else (1, 1)
                yield moved[shared].at(fixed, kind).load(kind, *sizes)

        return read

    def prefetch(self, place: Node, point: Point, ahead: Count, *, into_l1: bool = False) -> None:
        """Start to fetch what lies `ahead` elements past `place`."""
        self._address(place, point.lane(0)).at(ahead, KINDS[place.dtype]).prefetch(into_l1=into_l1)

    def store_all(self, stores: Sequence[Store], point: Point) -> None:
        """Every value comes first, since it may read what another replaces."""
        values = [self(store.value, point) for store in stores]
        for store, value in zip(stores, values, strict=True):
            self._store(store, value, point)

    def _store(self, store: Store, value: Value, point: Point) -> None:
        addresses, step = self._addresses(store.place, point)
        if step == 1:
            reach = point.reach(buffer_of(store.place))
            if store.combine:
                old = addresses[0].load(value.kind, reach, point.width)
                value = combine(store.combine, old, value)
            if (
                value.is_float
                and is_a(store.value, "where")
                and store.place in store.value.operands
            ):
                # Or LLVM would make a masked store, which takes some CPUs ten times as long.
                value = value.intrinsic("arithmetic.fence")
            addresses[0].store(value.splat(point.width), reach)
            return
        for lane in range(point.length):
            address, scalar = addresses[lane if step != 0 else 0], value.lane(lane)
            if store.combine:
                scalar = combine(store.combine, address.load(value.kind), scalar)
            address.store(scalar)
