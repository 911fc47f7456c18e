"""Chooses each kernel's loop nest: which axis fills the vectors, the tile, the order of tiles."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.llvm.fetching import Stream, next_panel, next_rows
from graphc.llvm.formulas import (
    AXES,
    REDUCED_AXES,
    Buffer,
    InPanel,
    Load,
    buffer_of,
    computed,
    is_long_chain,
    op_cost,
    stride,
)
from graphc.llvm.statements import Kernel, Range, expected_points
from graphc.llvm.target import L1_BYTES, L2_BYTES, Machine

INTERLEAVED = 5
"""Vectors whose long chains of instructions advance together."""
FMA_LATENCY = 4
_CHAINS = 8
"""Independent sums that keep two pipelined units busy."""
_UNROLLED_FMAS = 64
_MOST_UNROLLED_TOTALS = 24
"""With more, LLVM spills some of them in an unrolled loop."""
_STEPS_WRITTEN_OUT = 6
"""A loop over so few costs about as much to enter and leave as its steps take."""
STEPS_IN_REGISTERS = 3
"""So few of a panel stay in registers from row to row, and a taller tile would push them out."""
_WORTH_UNROLLING = 8000
"""Cycles. A quicker kernel would not repay the time to compile it."""


class Tile(NamedTuple):
    """`rows × vectors` totals, held in registers for the whole of a reduction."""

    rows: int
    vectors: int

    @property
    def loads(self) -> float:
        """For each multiply-add."""
        return 1 / self.rows + 1 / self.vectors


def _step_cycles(rows: int, vectors: int) -> float:
    """One step of a tile, on a core that does two multiply-adds and two loads a cycle."""
    return max(rows * vectors / 2, (rows + vectors) / 2, FMA_LATENCY) if rows and vectors else 0


def covering_cycles(tile: Tile, rows: int, vectors: int) -> float:
    """For one step of the sum over a whole result, edges included. Loads are never quite free."""
    heights = {tile.rows: rows // tile.rows, rows % tile.rows: 1}
    widths = {tile.vectors: vectors // tile.vectors, vectors % tile.vectors: 1}
    total = sum(m * n * _step_cycles(r, v) for r, m in heights.items() for v, n in widths.items())
    outruns_l2 = tile.rows <= 2 and rows > 4  # it needs a new vector of the wide factor every cycle
    return total * (1 + 0.1 * tile.loads) * (1.15 if outruns_l2 else 1)


def register_tile(rows: int, columns: int, machine: Machine, width: int = 0) -> Tile:
    """The tile that covers a product's result in the fewest cycles.

    It is `width` vectors wide, if any such tile fits the registers.
    """
    rows, vectors = max(rows, 1), max(-(-columns // machine.lanes), 1)

    def cycles(tile: Tile) -> tuple[float, int, float]:
        unevenness = 1.06 if tile.vectors == 3 and vectors % 3 else 1  # of the usual widths
        return covering_cycles(tile, rows, vectors) * unevenness, -tile.rows, tile.loads

    widest = 5 if rows == 2 else 4  # more rows would read the wide factor too often
    candidates = [
        Tile(r, v)
        for v in range(1, min(vectors, _CHAINS) + 1)
        for r in range(1, min(rows, _CHAINS) + 1)
        if r == 1 or (r * v + v + 1 <= machine.registers and (v <= widest or v == width))
    ]
    return min([tile for tile in candidates if tile.vectors == width] or candidates, key=cycles)


@dataclass(frozen=True)
class Plan:
    """A unit of work is one point of `outer`, and if `by_panel`, one panel of one block of rows."""

    column: int
    """The axis of the domain that vectors run along. A panel is a tile's width of it."""
    lanes: int
    across: bool = False
    """Whether totals are taken with vectors along the reduction, whose lanes are then combined."""
    cycles: float = 0
    """A guess at the time that the kernel takes at its expected sizes."""
    tile: Tile = Tile(1, 1)  # noqa: RUF009
    spills: bool = False
    """Whether totals pass through the stack, so that one row's stores serve for the whole tile."""
    rows_ahead: tuple[Stream, ...] = ()
    panels_ahead: tuple[Stream, ...] = ()
    transposes: bool = False
    """Whether it copies from an array in which the tile's rows are adjacent."""
    in_order: bool = False
    """Whether each total must take its terms one after the other."""
    has_twin: bool = False
    """Whether another plan may be taken instead at run time, and must give the same bits."""
    unroll: int = 1
    """The steps that a full tile takes in each pass of its loop; if `across`, the vectors."""
    usual_depth: int = 0
    """Unless it is 0, a sum of just so many steps is written out, in a second copy of the nest."""
    row: int | None = None
    outer: tuple[int, ...] = ()
    by_panel: bool = False
    block: int = 1
    evens_blocks: bool = False
    """Whether its blocks shrink to be about equal and even in number, for threads to share."""
    panels_first: bool = False
    """Whether a panel's blocks are consecutive units, so that a thread keeps the same panels."""
    backwards: bool = False
    """Whether each span of units goes from last to first, to start on what is still cached."""
    is_shared: bool = False
    """Whether threads may take spans of its units."""
    tasks: int = 0
    """Into how many spans they are cut, if that must agree with other kernels."""


def partial_sums(kernel: Kernel, points: int) -> int:
    """Into how many interleaved parts to split each total, where `points` of them are in flight.

    Each step of a sum waits for the one before, so a few long sums leave the core idle.
    """
    start, _, length, _ = kernel.reduced[-1]
    if not isinstance(start, int):
        return 1
    wanted = -(-_CHAINS // (points * len(kernel.totals)))
    is_short = _instructions(x for total in kernel.totals for x in total.operands) <= _CHAINS
    return max(min(wanted, math.isqrt(length)), 1) if is_short else 1


def rows_together(kernel: Kernel, vectors: float, most: int) -> int:
    """How many rows to finish at once, so as to have chains to interleave. It divides `most`."""
    has_chain = any(map(is_long_chain, computed(store.value for store in kernel.stores)))
    if not has_chain or not _may_repeat(kernel):
        return 1
    fitting = [n for n in range(2, most + 1) if most % n == 0 and n * vectors <= INTERLEAVED]
    return max(fitting, default=1)


def _may_repeat(kernel: Kernel) -> bool:
    """Whether it does no harm to store a row twice."""
    return set(kernel.reads).isdisjoint(kernel.writes)


def domain_of(kernel: Kernel) -> tuple[Range, ...]:
    return kernel.domain or (Range(0, 1, 1),)


def panel_vectors(kernel: Kernel, plan: Plan, buffers: Container[Buffer]) -> int:
    """The width of the panels into which any of these buffers is cut along the plan's vectors."""
    for place in [*(store.place for store in kernel.stores), *kernel.loads]:
        if buffer_of(place) in buffers:
            for node in walk(place.operands):
                if isinstance(node.op, InPanel) and node.operands[0] is AXES[plan.column]:
                    return node.op.width // plan.lanes if plan.lanes > 1 else 0
    return 0


def _work(formulas: Iterable[Node], axis: Node, span: Range, lanes: int) -> float:
    """Instructions for each element, when vectors of `lanes` run along `axis`."""
    length = max(span.expected, 1)
    total = 0.0
    for node in computed(formulas):
        if not isinstance(node.op, Load):
            total += op_cost(node.op)
        elif stride(node.operands[0], axis, lanes) in (0, 1):
            total += 1
        else:
            total += 1.5 * min(lanes, length)
    passes = -(-length // lanes) if span.is_bounded else length // lanes + length % lanes
    return total * passes / length


def _candidates(kernel: Kernel, machine: Machine) -> Iterable[Plan]:
    domain, totals = domain_of(kernel), kernel.totals
    terms = [term for total in totals for term in total.operands]
    results = [x for store in kernel.stores for x in (store.place, store.value)]
    terms += [x for store in kernel.passing for x in (store.place, store.value)]
    elements = expected_points(domain)
    depth = expected_points(kernel.reduced)
    first = 1 if kernel.is_by_example else 0  # no vector runs across examples of unequal extents
    for column in _stored_in_panels(kernel) or reversed(range(first, len(domain))):
        axis, span = AXES[column], domain[column]
        lanes = 1 if axis in _bounding_axes(kernel) else machine.lanes
        each = _work(results, axis, span, lanes) + depth * _work(terms, axis, span, lanes)
        yield Plan(column, lanes, cycles=elements * each / 2)
        if totals:
            last = len(kernel.reduced) - 1
            inner = _work(terms, REDUCED_AXES[last], kernel.reduced[last], machine.lanes)
            lanes = lanes if _instructions(terms) <= 8 else 1
            each = _work(results, axis, span, lanes) + depth * inner + 3 * len(totals)
            yield Plan(column, lanes, across=True, cycles=elements * each / 2)


def _stored_in_panels(kernel: Kernel) -> list[int]:
    """The axis along which a product's result is cut, if it is."""
    places = [store.place for store in kernel.stores] if kernel.is_product else []
    cut = {node.operands[0] for node in walk(places) if isinstance(node.op, InPanel)}
    return [number for number in range(len(kernel.domain)) if AXES[number] in cut]


def _bounding_axes(kernel: Kernel) -> set[Node]:
    """The axes that any span depends on. A tile cannot extend along them."""
    ends = [end for span in kernel.domain + kernel.reduced for end in (span.start, span.stop)]
    return {axis for end in ends if isinstance(end, Node) for axis in end.free}


def _instructions(formulas: Iterable[Node]) -> int:
    return sum(isinstance(node.op, Load) or op_cost(node.op) for node in computed(formulas))


def plan_kernel(kernel: Kernel, machine: Machine) -> Plan:
    if transposing := _transposing_copy(kernel, machine):
        return transposing
    plan = min(_candidates(kernel, machine), key=lambda candidate: candidate.cycles)
    if kernel.passing and plan.across:
        return _across_in_passing(kernel, plan, machine)
    domain, totals, axis = domain_of(kernel), kernel.totals, AXES[plan.column]
    others = [number for number in range(len(domain)) if number != plan.column]
    columns = domain[plan.column]
    vectors = max(-(-columns.expected // plan.lanes), 1) if isinstance(columns.stop, int) else 1
    places = [store.place for store in kernel.stores]
    writes_panels = any(buffer_of(place).panels for place in places)

    if kernel.is_product and plan.lanes > 1:
        wide = [term for term in totals[0].operands if axis in term.free]
        fixed = _bounding_axes(kernel) | {x for term in wide for x in term.free}
        rows = [number for number in others if AXES[number] not in fixed]
        if rows and len(wide) == 1 and plan.across:
            return replace(
                plan, row=rows[-1], outer=tuple(set(others) - {rows[-1]}), by_panel=True, block=16
            )
        depth = expected_points(kernel.reduced)
        if rows and len(wide) == 1 and 3 * depth > _instructions(s.value for s in kernel.stores):
            return _product(kernel, replace(plan, row=rows[-1]), vectors, writes_panels, machine)

    formulas = [x for total in totals for x in total.operands] or [s.value for s in kernel.stores]
    most = 1 if plan.across or plan.lanes == 1 else _CHAINS // len(totals) if totals else 4
    most = min(most, (320 if totals else 120) // max(_instructions(formulas), 1))
    stored = 0 if plan.across else panel_vectors(kernel, plan, kernel.buffers)
    width = max(min(vectors, most), 1)
    if 0 < stored <= 2 * most and (writes_panels or not others):
        width = stored
    elif 0 < stored < width < vectors:
        width -= width % stored  # or each vector would have to work out its panel
    plan = replace(plan, tile=Tile(1, width))
    if len(others) == 1 and any(isinstance(x.op, InPanel) and axis in x.free for x in walk(places)):
        return replace(plan, row=others[0], by_panel=True, block=256, panels_first=True)
    is_narrow = isinstance(columns.stop, int) and vectors <= most
    if others and is_narrow and not plan.across and not _bounding_axes(kernel):
        tallest = min(domain[others[-1]].expected, 4)
        if (height := rows_together(kernel, columns.expected / plan.lanes, tallest)) > 1:
            plan = replace(plan, tile=Tile(height, vectors), row=others[-1], block=8 * height)
            return replace(plan, outer=tuple(others[:-1]), by_panel=True)
    return replace(plan, outer=tuple(others), by_panel=not others)


def _across_in_passing(kernel: Kernel, plan: Plan, machine: Machine) -> Plan:
    """A column goes through a whole panel at a time, since stores to adjacent places are quicker.

    Each column's sum and factor take two registers, and half are left for the panel's vectors.
    Where a good part of the weight fits the L1 cache, the forward product has left its end there.
    """
    weight = buffer_of(kernel.passing[0].place)
    vectors = weight.panels.width // machine.lanes if weight.panels else 1
    lanes = min(machine.lanes, machine.registers // 4)
    backwards = L1_BYTES < weight.row_bytes <= 4 * L1_BYTES
    return replace(plan, lanes=lanes, unroll=vectors, by_panel=True, backwards=backwards)


def _transposing_copy(kernel: Kernel, machine: Machine) -> Plan | None:
    """Its tile is as tall as 16 bytes are long, since shuffles within those are the cheapest."""
    (place, value, combine, collides), *more = kernel.stores
    is_copy = isinstance(value.op, Load) and not (more or combine or collides)
    if not is_copy or not _may_repeat(kernel):
        return None
    height = 16 // machine.element_bytes
    for column, row in permutations(range(len(kernel.domain)), 2):
        steps = [
            stride(x.operands[0], AXES[axis], machine.lanes)
            for x, axis in [(place, column), (value, row), (value, column)]
        ]
        rows, columns = (kernel.domain[axis].expected for axis in (row, column))
        if steps[:2] == [1, 1] and steps[2] not in (0, 1) and min(rows, columns) >= height:
            cycles = expected_points(kernel.domain) / 2
            outer = tuple(n for n in range(len(kernel.domain)) if n not in (row, column))
            plan = Plan(column, machine.lanes, cycles=cycles, transposes=True, outer=outer)
            tile = Tile(height, min(-(-columns // machine.lanes), 2))
            return replace(plan, tile=tile, row=row, by_panel=True, block=256, panels_first=True)
    return None


def _unrolling(tile: Tile, depth: int) -> int:
    """Counting costs issue slots, which are short on a narrow core or one that is shared."""
    totals = tile.rows * tile.vectors
    steps = min(_UNROLLED_FMAS // totals, depth // 4, 8) if totals <= _MOST_UNROLLED_TOTALS else 1
    return 1 << max(steps.bit_length() - 1, 0)


def _is_over_few_examples(kernel: Kernel) -> bool:
    summed, *more = kernel.reduced
    is_open = summed.start == 0 and isinstance(summed.stop, Node)
    return not more and is_open and summed.is_bounded and summed.expected <= _STEPS_WRITTEN_OUT


def _product(
    kernel: Kernel, plan: Plan, vectors: int, writes_panels: bool, machine: Machine
) -> Plan:
    assert plan.row is not None
    rows, depth = kernel.domain[plan.row].expected, expected_points(kernel.reduced)
    factors = _instructions(kernel.totals[0].operands)
    stored = panel_vectors(kernel, plan, kernel.buffers)
    tile = register_tile(rows, vectors * plan.lanes, machine, stored)
    usual_depth = depth if _is_over_few_examples(kernel) else 0
    if 0 < usual_depth <= STEPS_IN_REGISTERS:  # its steps take the registers that rows would
        tile = Tile(1, register_tile(depth, vectors * plan.lanes, machine, stored).vectors)
    if factors > 8:  # computing a factor outweighs the product, so do it as seldom as possible
        tile = Tile(max(min(rows, machine.registers - 4), 1), 1)

    # A block of rows stays in cache while the panels pass over it.
    row_bytes = max(depth, 1) * machine.element_bytes
    is_small = row_bytes * vectors * plan.lanes <= 2 * L1_BYTES
    budget = L1_BYTES // 4 if is_small and not writes_panels else L2_BYTES * 3 // 8
    blocks = max(-(-rows * row_bytes // budget), 1)
    tiles_in_block = max(-(-rows // (blocks * tile.rows)), 1)
    panels_ahead = tuple(next_panel(kernel, tile.vectors * plan.lanes, tiles_in_block, machine))

    outer = tuple(n for n in range(len(kernel.domain)) if n not in (plan.row, plan.column))
    tiles = expected_points(kernel.domain[n] for n in outer) * rows / tile.rows * vectors
    steps = depth * (_step_cycles(*tile) / tile.vectors + (factors - 2) / 2)
    epilogue = _instructions(store.value for store in kernel.stores)
    is_fixed = isinstance(kernel.domain[plan.row].stop, int)
    cycles = tiles * (steps + tile.rows * epilogue / 2)
    return replace(
        plan,
        tile=tile,
        in_order=usual_depth > 0,  # too short to repay partial sums
        usual_depth=usual_depth,
        unroll=_unrolling(tile, depth) if cycles > _WORTH_UNROLLING and factors <= 4 else 1,
        rows_ahead=tuple(next_rows(kernel, AXES[plan.row], tile.rows, machine)),
        panels_ahead=() if writes_panels else panels_ahead,
        spills=tile.rows > 1 and (epilogue > 6 or not (is_fixed or _may_repeat(kernel))),
        outer=outer,
        by_panel=True,
        block=tiles_in_block * tile.rows,
        evens_blocks=blocks > 1 and not (is_small or writes_panels or panels_ahead),
        panels_first=writes_panels,
        cycles=cycles,
    )
