"""Chooses how matrices lie in memory, so that a product streams through both of its operands.

A weight is kept in panels for as long as a session lasts, and so are its gradient and its moments.
Any other operand that is used often enough is copied into panels by a `Repack`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from graphc.ir.arrays import (
    Broadcast,
    Concat,
    Contract,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    fixed_size,
)
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Placeholder, as_dim
from graphc.ir.loops import Final, Loop, Table, changes
from graphc.ir.node import Node
from graphc.ir.program import Fma, placeholders
from graphc.ir.rows import Gather, Scatter
from graphc.llvm.plan.channels import channel_axes, product_of_windows
from graphc.llvm.plan.convolutions import Margined
from graphc.llvm.plan.formulas import Panels, Repack
from graphc.llvm.plan.inlining import keeps_long_axes, keeps_rows
from graphc.llvm.plan.machine import L1_BYTES, LINE_BYTES, Machine
from graphc.llvm.plan.sizes import Sizes
from graphc.llvm.plan.sums import chunk_rows
from graphc.llvm.plan.tiling import STEPS_IN_REGISTERS, register_tile
from graphc.passes.convolutions import convolution
from graphc.passes.fission import NARROW

_USES_TO_TRANSPOSE = 6
"""Below this many rows, dot products along the contiguous axis beat transposing the operand."""
_USES_TO_COMPACT = 64
"""From this many uses of each element, a copy repays itself in cache misses alone."""
_MIDDLING_ROWS = range(3, 256)
"""Too many for dot products across a weight, and too few to repay transposing it."""
_STEPS_IN_CACHE = 128
"""A sum of no more steps finds a transposed operand's lines still cached for its next tile."""
_TERMS_TO_COMPACT = 1 << 17
"""For each row of the result. Fewer do not repay a copy of a transposed narrow factor."""
_COLLIDING_ROW_BYTES = 1024
"""Rows that lie a multiple of this apart put a whole column into a few sets of the cache."""
_GIVEN = Placeholder | Constant | Table | Final
_IN_ANY_LAYOUT = (Elementwise | Cast | Fma | Reduce | Broadcast | Reshape | Transpose | Slice) | (
    Concat | Gather | Scatter | Table | Loop | Final
)


def choose_layouts(
    roots: Sequence[Node], sizes: Sizes, machine: Machine
) -> tuple[list[Node], dict[Node, Panels]]:
    """The graph with `Repack`s put in, and the layout of each node that is not row-major."""
    nodes = walk(roots)
    old_layouts = _image_layouts(nodes, machine) | _weight_layouts(nodes, sizes, machine)
    repacks = {
        node: _operand_layouts(node, node.op, old_layouts, sizes, machine)
        for node in nodes
        if isinstance(node.op, Contract)
    }
    compact = {
        node.operands[position]: panels
        for node, chosen in repacks.items()
        for position, panels in chosen.items()
        if panels.axis == 1 == node.operands[position].rank - 1
    }
    new: dict[Node, Node] = {}
    layouts: dict[Node, Panels] = {}
    for node in nodes:
        operands = [new[operand] for operand in node.operands]
        wanted: dict[int, Panels | None] = dict(repacks.get(node, {}))
        if node.op == Reduce("sum", (0,)) and node.operands[0] in compact:
            wanted[0] = compact[node.operands[0]]  # so that the copy may be all that is stored
        elif isinstance(node.op, Reshape) and operands[0] in layouts and not keeps_long_axes(node):
            wanted[0] = None
        for position, panels in wanted.items():
            operands[position] = Repack(panels)(operands[position])
            if panels:
                layouts[operands[position]] = panels
        new[node] = node.with_operands(operands)
        if node in old_layouts and isinstance(node.op, Reshape) and not keeps_long_axes(node):
            new[node] = Repack(old_layouts[node])(new[node])  # the view would lie as its operand
        if isinstance(node.op, Margined) and node not in old_layouts and operands[0] in layouts:
            layouts[new[node]] = layouts[operands[0]]
        if node in old_layouts:
            layouts[new[node]] = old_layouts[node]
    return [new[root] for root in roots], layouts


def _image_layouts(nodes: list[Node], machine: Machine) -> dict[Node, Panels]:
    """With its channels innermost, an image is a single panel."""
    layouts = {}
    for node, axis in channel_axes(nodes, machine).items():
        size, is_computed = node.shape[axis], not isinstance(node.op, _GIVEN)
        is_last = all(dim == 1 for dim in node.shape[axis + 1 :])
        if isinstance(size, int) and size > 1 and is_computed and not is_last:
            layouts[node] = Panels(axis, size + row_padding(size, machine))
    return layouts


def _kernel_panels(node: Node, sizes: Sizes, machine: Machine) -> tuple[Node, Panels] | None:
    """If it is a convolution: its kernel, in panels of the channels that it makes."""
    found, product = convolution(node), product_of_windows(node, machine)
    if not found or not product:
        return None
    kernel, labels = found.kernel
    if product.channel not in labels or product.channel not in found.out:
        return None
    axis, rows = labels.index(product.channel), node.shape[found.out.index(found.space[-1])]
    if not isinstance(columns := kernel.shape[axis], int):
        return None
    tile = register_tile(sizes(rows), machine.vectors(columns), machine)
    return kernel, Panels(axis, tile.vectors * machine.lanes)


def _untransposed(x: Node, panels: Panels) -> tuple[Node, Panels]:
    if not isinstance(x.op, Transpose):
        return x, panels
    return x.operands[0], panels._replace(axis=x.op.axes[panels.axis])


def _collide(row_size: int, machine: Machine) -> bool:
    return row_size > 0 and row_size * machine.element_bytes % _COLLIDING_ROW_BYTES == 0


def row_padding(size: int, machine: Machine) -> int:
    """What lets a row end with a whole vector. A long row also keeps the next one aligned."""
    if _collide(size, machine):
        return LINE_BYTES // machine.element_bytes
    rest = size % machine.lanes
    if not rest or 3 * (machine.lanes - rest) <= size:
        return -size % machine.lanes
    return (1 << (rest - 1).bit_length()) - rest


def reshaped_in_place(roots: Sequence[Node]) -> set[Node]:
    """The nodes whose memory is also read in rows of another length, and so can hold no padding."""
    reshapes = (node for node in walk(roots) if isinstance(node.op, Reshape))
    return {x.operands[0] for x in reshapes if not (keeps_long_axes(x) or keeps_rows(x))}


def stored_by_columns(roots: Sequence[Node], sizes: Sizes, machine: Machine) -> set[Node]:
    """The narrow values along a scan of few examples, whose vectors must run from row to row."""
    nodes = walk(roots)
    loops = [x for x in nodes if isinstance(x.op, Loop) and sizes.examples <= machine.lanes]
    lengths = {as_dim(loop.operands[0].operands[2]) for loop in loops}
    lengths |= {size for loop in loops for table in changes(loop) for size in table.shape[:1]}
    # Products want rows, and other ops may count on them.
    by_rows = {
        x
        for node in nodes
        if not isinstance(node.op, _IN_ANY_LAYOUT)
        or (isinstance(node.op, Reshape) and not keeps_long_axes(node))
        for x in (node, *node.operands)
    }
    weights = {x.shape for x in placeholders(roots, "variable").values()}

    def is_narrow(node: Node) -> bool:
        if node.rank < 2 or node.shape[0] not in lengths or node.shape in weights:
            return False
        rows, size, last = sizes(node.shape[0]), fixed_size(node.shape[1:]), sizes(node.shape[-1])
        return node.dtype != "int64" and 1 < size <= NARROW < rows and last % machine.lanes > 0

    return set(filter(is_narrow, nodes)) - by_rows


def _is_matrix(node: Node) -> bool:
    return node.rank == 2 and all(isinstance(dim, int) and dim > 1 for dim in node.shape)


def _summed_axes(nodes: list[Node]) -> set[tuple[Node, int]]:
    """The operands of products, each with an axis that is summed over."""
    return {
        (x, axis)
        for node in nodes
        if isinstance(node.op, Contract)
        for x, labels in zip(node.operands, (node.op.left, node.op.right), strict=True)
        for axis, label in enumerate(labels)
        if label in node.op.summed
    }


def _learned_panels(
    weight: Node, axis: int, rows: int, is_crossed: bool, machine: Machine
) -> Panels | None:
    """None if its update takes clearly fewer vectors along its other axis.

    Its forward product then runs across it, or on a transposed copy. A middling number of rows
    hardly repays that, unless a backward product would otherwise do the same (`is_crossed`).
    """
    columns, depth = (fixed_size([weight.shape[i]]) for i in (axis, 1 - axis))
    vectors = machine.vectors(columns)
    limit = 0.7 if rows in _MIDDLING_ROWS and not is_crossed else 0.85
    if machine.vectors(depth) * columns < limit * vectors * depth:
        return None
    height, width = register_tile(rows, vectors, machine)
    if rows == 1 and (panels := -(-vectors // width)) > 1:
        width = -(-vectors // (panels + panels % 2))  # so that two threads have equal halves
    elif height == 1 < rows and vectors * depth * machine.vector_bytes > L1_BYTES:
        width = max(width // 2, 1)  # or each row would fetch the weight again
    return Panels(axis, width * machine.lanes)


def _weight_layouts(nodes: list[Node], sizes: Sizes, machine: Machine) -> dict[Node, Panels]:
    """A weight's first suitable product decides for all that is joined to it by elementwise ops."""
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, Elementwise | Fma) and (_is_matrix(node) or node.rank > 2):
            for operand in node.operands:
                if operand.shape == node.shape:
                    neighbours[node].append(operand)
                    neighbours[operand].append(node)

    def weights_joined_to(x: Node) -> list[Node]:
        family = walk([x], lambda member: neighbours[member])
        roles = {member.op.role for member in family if isinstance(member.op, Placeholder)}
        return family if roles == {"variable"} else []

    layouts: dict[Node, Panels] = {}
    summed = _summed_axes(nodes)
    for node in nodes:
        if kernel := _kernel_panels(node, sizes, machine):
            weight, panels = _untransposed(*kernel)
            if panels.axis == 0 and weight.rank > 2 and weight not in layouts:
                layouts |= dict.fromkeys(weights_joined_to(weight), panels)
            continue
        if not isinstance(node.op, Contract) or not node.op.out:
            continue
        for x, labels in zip(node.operands, (node.op.left, node.op.right), strict=True):
            column = node.op.out[-1]
            if x in layouts or not _is_matrix(x) or set(labels) - set(node.op.summed) != {column}:
                continue
            if not (family := weights_joined_to(x)):
                continue
            axis, rows = labels.index(column), sizes.elements(node.shape[:-1])
            if len(family) == 1:
                tile = register_tile(rows, machine.vectors(sizes(node.shape[-1])), machine)
                layouts[x] = Panels(axis, tile.vectors * machine.lanes)
            elif learned := _learned_panels(x, axis, rows, (x, axis) in summed, machine):
                layouts |= dict.fromkeys(family, learned)
    return layouts


def _operand_layouts(
    node: Node,
    op: Contract,
    layouts: dict[Node, Panels],
    sizes: Sizes,
    machine: Machine,
) -> dict[int, Panels]:
    """The operands to repack, for a product whose vectors run along its result's innermost axis."""

    def innermost(x: Node) -> int:
        if isinstance(x.op, Slice):
            return innermost(x.operands[0])
        if x in layouts:
            return layouts[x].axis
        is_stack_of_columns = x.rank > 2 and x.shape[-1] == 1
        return x.rank - 1 - is_stack_of_columns

    if kernel := _kernel_panels(node, sizes, machine):
        weight, panels = _untransposed(*kernel)
        return {} if layouts.get(weight) == panels else {node.operands.index(kernel[0]): kernel[1]}
    if node.rank < 2 or len(op.summed) != 1:
        return {}
    labels, dims = (op.left, op.right), op.sizes(*node.operands)
    column = op.out[innermost(node)]
    wide = int(column in op.right)
    if column in labels[1 - wide] or dims[column] == 1:
        return {}
    if not isinstance(dims[column], int) or chunk_rows(node, sizes):
        return {}
    columns, depth = sizes(dims[column]), sizes(dims[op.summed[0]])
    rows = sizes.elements(dims[label] for label in op.out if label not in labels[wide])
    tile = register_tile(rows, machine.vectors(columns), machine)
    chosen = {}

    b, axis, width = node.operands[wide], labels[wide].index(column), tile.vectors * machine.lanes
    is_reread = rows >= _USES_TO_COMPACT and depth > STEPS_IN_REGISTERS
    is_scattered = b.rank == 2 and b not in layouts and columns > width and is_reread
    uses_to_transpose = _USES_TO_TRANSPOSE if b.rank == 2 else _USES_TO_COMPACT
    if is_scattered if innermost(b) == axis else rows >= uses_to_transpose:
        chosen[wide] = Panels(axis, width)

    a = node.operands[1 - wide]
    is_transposed = a.rank == 2 and labels[1 - wide][0] in op.summed and a not in layouts
    if is_transposed and depth > _STEPS_IN_CACHE and min(rows, columns) >= _USES_TO_COMPACT:
        is_unpadded = isinstance(a.op, Placeholder) and a.op.role != "variable"
        if depth * columns >= _TERMS_TO_COMPACT or (is_unpadded and _collide(rows, machine)):
            chosen[1 - wide] = Panels(1, math.lcm(tile.rows, machine.lanes))  # copied by vectors
    return chosen
