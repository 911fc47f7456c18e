"""Chooses each kernel's loop nest: which axis fills the vectors, then the tile, then the blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import permutations

from graphc.ir.graph import walk
from graphc.ir.node import Node, is_float
from graphc.llvm.plan.cost import CHAINS, cost, covering_cycles, instructions
from graphc.llvm.plan.formulas import AXES, InPanel, Load, stride
from graphc.llvm.plan.machine import L1_BYTES, L2_BYTES, UNCACHED_BYTES, Machine
from graphc.llvm.plan.nests import GROUP, Blocks, LoopNest, Simd, Tile
from graphc.llvm.plan.prefetch import with_prefetches
from graphc.llvm.plan.statements import Kernel, expected_points

_SHORT_FORMULA = 8
"""Instructions. Several copies of a longer term would not fit the registers."""
STEPS_IN_REGISTERS = 3
"""So few steps of a wide factor stay in registers from one row to the next."""
_COPIED_ROWS = 256
"""The block of a copy into panels. So many cache lines stay in L1 from one panel to the next."""
_LONG_LINE = 4
"""Points. Of the axes with so many, the last is nearest in memory."""
_BRIEF_SUMS = range(16, 257)
"""Steps. A small tile takes them four at a time, or a busy host slows a recurrence by a fifth."""
_LONGEST_WHOLE_SUM = 2 * GROUP
"""Steps. With more, a block has too few rows to repay fetching each panel."""
_GRAND_TOTALS = 8192
"""Of the units that go abreast: 64 KiB of the stack, and an eighth of L2."""
_FEWEST_UNITS = 16
"""Of a product with a long sum. However few its panels, it is worth many threads."""


def choose_nest(kernel: Kernel, machine: Machine) -> LoopNest:
    nest = _transposing_copy(kernel, machine)
    if nest is None:
        simd = min(_simds(kernel, machine), key=lambda x: cost(kernel, LoopNest(x), machine))
        nest = _product(kernel, simd, machine) or _row_by_row(kernel, simd, machine)
    return nest._replace(cycles=cost(kernel, nest, machine))


def register_tile(rows: int, vectors: int, machine: Machine, width: int = 0) -> Tile:
    """The tile that covers a product's result in the fewest cycles.

    It is `width` vectors wide, if any such tile fits the registers.
    """
    rows, vectors = max(rows, 1), max(vectors, 1)

    def cycles(tile: Tile) -> tuple[float, int, int]:
        unevenness = 1.06 if tile.vectors == 3 and vectors % 3 else 1  # of the usual widths
        return covering_cycles(tile, rows, vectors, machine) * unevenness, -tile.rows, -tile.vectors

    widest = 5 if rows == 2 else 4  # more rows would read the wide factor too often
    candidates = [
        Tile(r, v)
        for v in range(1, min(vectors, CHAINS) + 1)
        for r in range(1, min(rows, CHAINS) + 1)
        if r == 1 or (r * v + v + 1 <= machine.core.registers and (v <= widest or v == width))
    ]
    return min([tile for tile in candidates if tile.vectors == width] or candidates, key=cycles)


def partial_sums(kernel: Kernel, points: int) -> int:
    """Into how many interleaved parts to split each total, where `points` of them are in flight.

    Each step of a sum waits for the one before, so a few long sums leave the core idle.
    """
    start, _, length, _ = kernel.reduced[-1]
    terms = (term for total in kernel.totals for term in total.operands)
    if not isinstance(start, int) or instructions(terms) > _SHORT_FORMULA:
        return 1
    return max(min(-(-CHAINS // (points * len(kernel.totals))), math.isqrt(length)), 1)


def _panel_cuts(places: list[Node]) -> dict[Node, int]:
    """The axes along which these loads' buffers are cut into panels, with the first one's width."""
    offsets = walk(place.operands[0] for place in places)
    return {x.operands[0]: x.op.width for x in reversed(offsets) if isinstance(x.op, InPanel)}


def _stored_vectors(kernel: Kernel, simd: Simd) -> int:
    """The width of the panels in which anything that the kernel touches lies along its vectors."""
    cuts = _panel_cuts([*kernel.places, *kernel.loads])
    return cuts.get(AXES[simd.axis], 0) // simd.lanes if simd.lanes > 1 else 0


def _bounding_axes(kernel: Kernel) -> set[Node]:
    """The axes that any span depends on. A tile cannot extend along them."""
    ends = [end for span in kernel.domain + kernel.reduced for end in (span.start, span.stop)]
    return {axis for end in ends if isinstance(end, Node) for axis in end.free}


def _vectors(kernel: Kernel, simd: Simd) -> int:
    """In a row, as far as a tile can count on them."""
    columns = kernel.spans[simd.axis]
    return max(-(-columns.expected // simd.lanes), 1) if isinstance(columns.stop, int) else 1


def _simds(kernel: Kernel, machine: Machine) -> Iterator[Simd]:
    first = 1 if kernel.is_by_example else 0  # no vector runs across examples of unequal extents
    cuts = _panel_cuts(kernel.places) if kernel.is_product else {}
    along_panels = [axis for axis in range(len(kernel.domain)) if AXES[axis] in cuts]
    if kernel.is_product and kernel.writes_panels and len(kernel.domain) > 2 and not cuts:
        offset = kernel.places[0].operands[0]  # of an image, whose channels are its one panel
        along_panels = [a for a in range(len(kernel.domain)) if stride(offset, AXES[a], 1) == 1]
    for axis in along_panels or reversed(range(first, len(kernel.spans))):
        lanes = 1 if AXES[axis] in _bounding_axes(kernel) else machine.lanes
        yield Simd(axis, lanes)
        if kernel.totals:
            yield Simd(axis, lanes if instructions(kernel.terms) <= _SHORT_FORMULA else 1, True)


def _product(kernel: Kernel, simd: Simd, machine: Machine) -> LoopNest | None:
    """If the rows of a tile can share the loads of one wide factor."""
    if not kernel.is_product or simd.lanes == 1 or kernel.inner_stores:
        return None
    wide = [term for term in kernel.totals[0].operands if AXES[simd.axis] in term.free]
    taken = _bounding_axes(kernel).union(*(term.free for term in wide))
    free = [axis for axis in range(len(kernel.domain)) if AXES[axis] not in taken]
    if not free or len(wide) != 1:
        return None
    if simd.across:
        return LoopNest(simd, blocks=Blocks(free[-1], 16))
    rows, depth = kernel.domain[free[-1]].expected, expected_points(kernel.reduced)
    if 3 * depth <= instructions(store.value for store in kernel.stores):
        return None  # what follows the sum outweighs it, as Adam's update of a few examples does

    vectors, stored = _vectors(kernel, simd), _stored_vectors(kernel, simd)
    tile, unroll = register_tile(rows, vectors, machine, stored), _few_examples(kernel)
    if unroll:  # its steps take the registers that rows would
        tile = Tile(1, register_tile(unroll, vectors, machine, stored).vectors)
    if instructions(kernel.terms) > _SHORT_FORMULA:  # so compute the wide factor seldom
        tile = Tile(max(min(rows, machine.core.registers - 4), 1), 1)

    nest = _in_blocks(kernel, LoopNest(simd, tile, unroll=unroll), free[-1], machine)
    if kernel.is_by_example:  # its addresses take more work than its sum, and steps can share that
        nest = nest._replace(stride=8 if tile.rows * tile.vectors <= CHAINS else 4)
    elif tile.rows * tile.vectors <= CHAINS and _has_brief_sum(kernel):
        nest = nest._replace(stride=4)
    return with_prefetches(kernel, nest, machine)


def _in_blocks(kernel: Kernel, nest: LoopNest, axis: int, machine: Machine) -> LoopNest:
    """A block of a product's rows stays in cache while the panels pass over it."""
    rows, vectors = kernel.domain[axis].expected, _vectors(kernel, nest.simd)
    depth, tile = max(expected_points(kernel.reduced), 1), nest.tile
    is_cut = rows > tile.rows and _has_sections(kernel)
    row_bytes = (GROUP if is_cut else depth) * machine.element_bytes
    # With the panels first, each one reads all the rows.
    panels_first = kernel.writes_panels and rows * depth * machine.element_bytes <= UNCACHED_BYTES
    panels_fit_l1 = row_bytes * vectors * nest.simd.lanes <= 2 * L1_BYTES
    is_small = panels_fit_l1 and not panels_first and not is_cut
    count = max(-(-rows * row_bytes // (L1_BYTES // 4 if is_small else L2_BYTES * 3 // 8)), 1)
    if is_cut:
        count = max(count, -(-_FEWEST_UNITS * tile.vectors // vectors))
    height = max(-(-rows // (count * tile.rows)), 1) * tile.rows
    abreast = max(_GRAND_TOTALS // (height * nest.panel_width), 1) if is_cut else 0
    return nest._replace(blocks=Blocks(axis, height, panels_first), abreast=abreast)


def _has_brief_sum(kernel: Kernel) -> bool:
    summed, *more = kernel.reduced
    return not more and isinstance(summed.stop, int) and summed.stop in _BRIEF_SUMS


def _has_sections(kernel: Kernel) -> bool:
    """Whether it takes one long sum of floats, over the same steps for every element."""
    summed, *more = kernel.reduced
    is_plain = not (more or _bounding_axes(kernel)) and summed.start == 0
    return is_plain and is_float(kernel.totals[0].dtype) and summed.expected > _LONGEST_WHOLE_SUM


def _few_examples(kernel: Kernel) -> int:
    """If it sums over a very small minibatch, the size of that. Otherwise 0."""
    (start, stop, expected, is_bounded), *more = kernel.reduced
    is_examples = not more and start == 0 and isinstance(stop, Node) and is_bounded
    return expected if is_examples and expected <= STEPS_IN_REGISTERS else 0


def _row_by_row(kernel: Kernel, simd: Simd, machine: Machine) -> LoopNest:
    if simd.across:  # with inner stores, half of the registers are left for a panel's vectors
        most = machine.core.registers // 4 if kernel.inner_stores else simd.lanes
        return LoopNest(simd._replace(lanes=min(simd.lanes, most)))
    totals, vectors, stored = kernel.totals, _vectors(kernel, simd), _stored_vectors(kernel, simd)
    formulas = [x for total in totals for x in total.operands] or [s.value for s in kernel.stores]
    # Enough independent chains to fill the core, in a loop that stays quick to compile.
    chains, longest = (CHAINS // len(totals), 320) if totals else (4, 120)
    most = min(chains, longest // max(instructions(formulas), 1)) if simd.lanes > 1 else 1
    others = [axis for axis in range(len(kernel.domain)) if axis != simd.axis]
    width = max(min(vectors, most), 1)
    if 0 < stored <= 2 * most and (kernel.writes_panels or not others):
        width = stored
    elif 0 < stored < width < vectors:
        width -= width % stored  # or each vector would have to work out its panel
    fills_panels = len(others) == 1 and AXES[simd.axis] in _panel_cuts(kernel.places)
    blocks = Blocks(others[0], _COPIED_ROWS, panels_first=True) if fills_panels else None
    if len(others) > 2 and vectors <= width and not _bounding_axes(kernel):
        # To find a point's coordinates takes divisions, which a loop along a line of them saves.
        line = max(reversed(others), key=lambda axis: min(kernel.domain[axis].expected, _LONG_LINE))
        blocks = Blocks(line, max(kernel.domain[line].expected, 1))
    return LoopNest(simd, Tile(1, width), blocks)


def _transposing_copy(kernel: Kernel, machine: Machine) -> LoopNest | None:
    """Its tile is as tall as 16 bytes are long, since shuffles within those are the cheapest."""
    (place, value, combine, collides), *more = kernel.stores
    if more or combine or collides or not isinstance(value.op, Load) or kernel.is_in_place:
        return None
    height = 16 // machine.element_bytes
    for column, row in permutations(range(len(kernel.domain)), 2):
        steps = [
            stride(x.operands[0], AXES[axis], machine.lanes)
            for x, axis in [(place, column), (value, row), (value, column)]
        ]
        rows, columns = (kernel.domain[axis].expected for axis in (row, column))
        if steps[:2] == [1, 1] and steps[2] not in (0, 1) and min(rows, columns) >= height:
            tile = Tile(height, min(machine.vectors(columns), 2))
            return LoopNest(Simd(column, machine.lanes), tile, Blocks(row, _COPIED_ROWS, True))
    return None
