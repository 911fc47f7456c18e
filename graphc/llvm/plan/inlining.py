"""Decides which nodes are stored. The rest are computed inside each kernel that uses them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphc.ir.arrays import (
    Broadcast,
    Contract,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    filled_with,
    fixed_size,
)
from graphc.ir.elementwise import Cast, Elementwise, is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Iota
from graphc.ir.node import Node
from graphc.ir.program import Fma, Program
from graphc.ir.rows import Gather, Indices, PairCount, Scatter, Window
from graphc.ir.sliding import Unfold
from graphc.llvm.plan.convolutions import Flip
from graphc.llvm.plan.cost import is_long_chain, op_cost
from graphc.llvm.plan.formulas import Repack
from graphc.llvm.plan.sizes import Sizes
from graphc.llvm.plan.sums import summed_dims

_VIEWS = Broadcast | Reshape | Transpose | Slice | Gather | Unfold | Flip
_INLINABLE = Elementwise | Cast | Fma | Iota | Window | PairCount | _VIEWS

_BEYOND_CACHE = 1 << 20
"""Elements. A result this large costs more to write and read back than to compute again."""
_CHEAP, _CHEAP_BEYOND_CACHE = 3, 48
"""The most instructions that are repeated for a second use."""
_SHORT_PRODUCT = 12
"""Terms. A deeper product takes longer to compute again than to read back."""
_SMALL_MATRIX = 3072
"""Elements. Without a tile, each row of a product reads them all, so they must stay in L1."""
_DEEPEST = 40
"""Inlined nodes on one path. Writing a formula recurses through them."""


def keeps_long_axes(reshape: Node) -> bool:
    """Whether a reshape only adds and drops axes of size 1."""
    before, after = reshape.operands[0].shape, reshape.shape
    return [dim for dim in before if dim != 1] == [dim for dim in after if dim != 1]


def keeps_rows(reshape: Node) -> bool:
    """Whether a reshape leaves the last axis as it is, and so any padding after it."""
    before, after = reshape.operands[0].shape, reshape.shape
    return before[-1:] == after[-1:] != (1,)


def is_run(index: Node) -> bool:
    """Whether an index is consecutive rows, which take no work to find and never collide."""
    is_shifted = is_a(index, "add") and not index.operands[1].shape
    return isinstance((index.operands[0] if is_shifted else index).op, Window | Iota)


def _counts_as_elementwise(product: Node, op: Contract, sizes: Sizes) -> bool:
    """Whether it takes very many short rows through one small matrix."""
    dims = summed_dims(product)
    is_short = len(dims) == 1 and isinstance(dims[0], int) and 0 < dims[0] <= _SHORT_PRODUCT
    if not is_short or sizes.elements(product.shape) < _BEYOND_CACHE:
        return False
    sides = zip(product.operands, (op.left, op.right), strict=True)
    wide, *more = (x for x, labels in sides if op.out[-1] in labels)
    return not more and wide.rank == 2 and sizes.elements(wide.shape) <= _SMALL_MATRIX


def stored_nodes(program: Program, sizes: Sizes) -> set[Node]:
    nodes = walk([*program.roots, *program.updates])
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in dict.fromkeys(node.operands):
            users[operand].append(node)
    results, new_values = set(program.roots), set(program.updates.values())

    stored: set[Node] = set()
    cost: dict[Node, int] = defaultdict(int)
    depth: dict[Node, int] = defaultdict(int)
    for node in nodes:
        own = _own_cost(node, sizes)
        if own is None or any(_needs_memory(user, node) for user in users[node]):
            stored.add(node)
            continue
        total = own + sum(cost[operand] for operand in set(_inputs(node)))
        height = 1 + max((depth[operand] for operand in node.operands), default=0)
        cheap = _CHEAP_BEYOND_CACHE if sizes.elements(node.shape) >= _BEYOND_CACHE else _CHEAP
        is_shared = len(users[node]) + (node in results) > 1
        is_reread = any(_rereads(user, node, sizes) for user in users[node])
        # A cheap scalar is computed once a kernel wherever it is used.
        is_scalar = all(dim == 1 for dim in node.shape)
        limit = 0 if is_reread and not is_scalar else cheap if is_shared or is_reread else total
        # Storing a new moment fuses it with the weight that reads it, so both can change in place.
        if total > limit or (is_shared and node in new_values) or height > _DEEPEST:
            stored.add(node)
        else:
            cost[node], depth[node] = total, height

    def is_reduced(product: Node) -> bool:
        reached = walk(users[product], lambda x: () if x in stored else users[x])
        return any(isinstance(x.op, Reduce | Scatter | Contract) for x in reached)

    # A product's own tile is quicker, and an elementwise user rides in its epilogue.
    return stored | {x for x in nodes if isinstance(x.op, Contract) and not is_reduced(x)}


def _inputs(node: Node) -> Sequence[Node]:
    """The operands that an element is computed from, which excludes sizes."""
    if isinstance(node.op, Iota | Window | PairCount):
        return ()
    return node.operands[:1] if isinstance(node.op, Broadcast | Reshape) else node.operands


def _own_cost(node: Node, sizes: Sizes) -> int | None:
    """None if the node cannot be computed one element at a time."""
    if isinstance(node.op, Contract) and _counts_as_elementwise(node, node.op, sizes):
        return fixed_size(summed_dims(node))
    if isinstance(node.op, Constant):
        return 0 if fixed_size(node.shape) == 1 else None
    if isinstance(node.op, Gather):
        index = node.operands[1]
        is_by_element = node.shape == index.shape != () and not is_run(index)
        return 4 if is_by_element and filled_with(index) is None else 0
    if is_run(node):
        return 0
    if not isinstance(node.op, _INLINABLE):
        return None
    # Waiting on `exp` and its kin takes longer than any trip to memory.
    return _CHEAP_BEYOND_CACHE + 1 if is_long_chain(node) else op_cost(node.op)


def _needs_memory(user: Node, node: Node) -> bool:
    if isinstance(user.op, Repack) and user.op.panels and user.op.panels.axis != node.rank - 1:
        return not isinstance(node.op, _VIEWS)
    if isinstance(user.op, Reshape):
        return node is user.operands[0] and not keeps_long_axes(user)
    return isinstance(user.op, Indices) and not isinstance(user.op, Window) and node.rank > 0


def _rereads(user: Node, node: Node, sizes: Sizes) -> bool:
    """Whether `user` would evaluate each element of `node` many times."""
    if user.free - node.free:
        return True
    if isinstance(user.op, Contract):
        terms = sizes.elements([*user.shape, *summed_dims(user)])
        return terms >= 2 * max(sizes.elements(node.shape), 1)
    if isinstance(user.op, Unfold):
        return any(stencil.overlaps for stencil in user.op.stencils)
    if isinstance(user.op, Gather):
        return node is user.operands[0] or user.shape != node.shape
    if isinstance(user.op, Scatter):
        return node is not user.operands[0] and node.shape != user.operands[0].shape
    is_wider = sizes.elements(user.shape) > sizes.elements(node.shape)
    return is_wider and isinstance(user.op, Elementwise | Fma | Broadcast)
