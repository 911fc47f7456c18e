"""Batching: from the graph of one example to the graph of a minibatch.

Assumes specialized per-example nodes. Guarantees a graph without per-example ops, in which a value
that is the same for all examples is computed once, and no row is computed that no example has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphc.ir import example
from graphc.ir.along import Argsort, Cumsum
from graphc.ir.arrays import (
    Broadcast,
    Concat,
    Contract,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    concat,
    contract,
    reduce,
    reshape,
    slice_axis,
    transpose,
)
from graphc.ir.derivatives import Perturbed
from graphc.ir.elementwise import (
    Cast,
    Elementwise,
    cast,
    eq,
    maximum,
    minimum,
    stop_gradient,
    where,
)
from graphc.ir.fused_attention import FusedAttention
from graphc.ir.indexed import Put, Take
from graphc.ir.leaves import (
    EXAMPLES,
    Constant,
    Iota,
    Placeholder,
    as_node,
    iota,
    lengths_column,
    placeholder,
)
from graphc.ir.node import Dim, Node, Shape, is_float, require
from graphc.ir.rows import Gather, gather, scatter
from graphc.ir.sliding import OverlapAdd, ReduceWindow, Unfold
from graphc.passes import (
    batch_attention,
    batch_control,
    batch_derivatives,
    batch_indexed,
    batch_sliding,
)
from graphc.passes.frames import Batched, Frame, align, expand, fixed, ragged, source_rows, spread
from graphc.passes.spaces import Examples, widen

_FEW = range(1, 5)
"""Elements among which a mask picks one sooner than an index does: it fills vectors, and its
gradient is no scatter."""


class Batcher:
    """Batches nodes on demand, for minibatches of `size` examples."""

    def __init__(self, size: Dim, *, differentiable: bool) -> None:
        examples = Examples(size, lambda dim: self._frame.rows(dim))
        self._frame: Frame = Frame(examples, _lower, differentiable)
        self.checks = self._frame.checks

    def rows(self, node: Node) -> Node:
        """The value for every example: `[examples, *shape]`, or flat rows if it is ragged."""
        return self._frame.rows(node)

    def shared(self, node: Node) -> Node:
        """A value that is the same for all examples."""
        value = self._frame[node]
        require(value.space is None, "the value differs between examples")
        return value.node

    def fault(self) -> Node | None:
        """For each example: 0, or k if it fails `checks[k - 1]` in the nodes batched so far."""
        return self._frame.fault


def _lower(frame: Frame, node: Node) -> Batched | list[Batched]:
    op = node.op
    if isinstance(op, _SHAREABLE) and not ragged(node.shape):
        operands = [frame[operand] for operand in node.operands]
        if all(operand.space is None for operand in operands):
            nodes = [operand.node for operand in operands]
            if isinstance(op, Elementwise | Contract):
                nodes = [_guarded(frame, operand) for operand in nodes]
            return Batched(op(*nodes), node.shape, None)
    return RULES[type(op)](frame, node, op)


def _guarded(frame: Frame, x: Node) -> Node:
    """Shared work in a region is done even if nobody enters. Then its 0 * NaN must stop here."""
    if frame.entered is None or not frame.differentiable or not is_float(x.dtype):
        return x
    return x if isinstance(x.op, Constant) else where(frame.entered, x, stop_gradient(x))


def _here(frame: Frame, node: Node, batched: Node) -> Batched:
    return Batched(batched, node.shape, frame.space)


def _stored_axes(shape: Shape, axes: Sequence[int]) -> list[int]:
    """Where those of `axes` that are fixed lie in the batched value."""
    return [1 + len(fixed(shape[:axis])) for axis in axes if isinstance(shape[axis], int)]


def _ragged_places(shape: Shape, axes: Sequence[int]) -> list[int]:
    """Where those of `axes` that are ragged lie among the ragged axes."""
    return [len(ragged(shape[:axis])) for axis in axes if isinstance(shape[axis], Node)]


def _placeholder(frame: Frame, node: Node, op: Placeholder) -> Batched:
    if op.role in ("variable", "step"):
        return Batched(node, node.shape, None)
    name = lengths_column(op.name) if op.role == "size" else op.name
    axis, size = EXAMPLES, frame.space.size
    for size in ragged(node.shape):
        assert isinstance(size.op, Placeholder)
        axis = size.op.name
    return _here(frame, node, placeholder("data", name, op.dtype, (size, *fixed(node.shape)), axis))


def _iota(frame: Frame, node: Node, op: Iota) -> Batched:
    return _here(frame, node, frame.space.child(node.shape[0]).position)


def _elementwise(frame: Frame, node: Node, op: Elementwise | Cast) -> Batched:
    values = [frame[operand] for operand in node.operands]
    if frame.is_perturbed:  # a seed and a perturbation are constants, so this may end up shared
        values = [x if x.space else x._replace(node=_guarded(frame, x.node)) for x in values]
    operands = [align(value, frame.space, node.shape) for value in values]
    return _here(frame, node, op(*operands))


def _broadcast(frame: Frame, node: Node, op: Broadcast) -> Batched:
    return _here(frame, node, expand(frame[node.operands[0]], frame.space, node.shape))


def _reshape(frame: Frame, node: Node, op: Reshape) -> Batched:
    x = frame[node.operands[0]]
    assert x.space is not None
    rows = x.space.extend(ragged(node.shape)).size  # another node, if ragged axes are merged
    return Batched(reshape(x.node, [rows, *fixed(node.shape)]), node.shape, x.space)


def _transpose(frame: Frame, node: Node, op: Transpose) -> Batched:
    x = frame[node.operands[0]]
    assert x.space is not None
    order = _ragged_places(x.shape, op.axes)
    moved = spread(x, x.space, ragged(node.shape), [order.index(i) for i in range(len(order))])
    return Batched(transpose(moved, [0, *_stored_axes(x.shape, op.axes)]), node.shape, x.space)


def _slice(frame: Frame, node: Node, op: Slice) -> Batched:
    x = frame[node.operands[0]]
    (axis,) = _stored_axes(x.shape, [op.axis])
    return Batched(slice_axis(x.node, axis, op.start, op.stop), node.shape, x.space)


def _concat(frame: Frame, node: Node, op: Concat) -> Batched:
    (axis,) = _stored_axes(node.shape, [op.axis])
    return _here(frame, node, concat([frame.rows(part) for part in node.operands], axis))


def _reduce(frame: Frame, node: Node, op: Reduce) -> Batched:
    (x,) = node.operands
    result = reduce(frame.rows(x), op.kind, _stored_axes(x.shape, op.axes))
    kept = _ragged_places(x.shape, [axis for axis in range(x.rank) if axis not in op.axes])
    if len(kept) < len(ragged(x.shape)):
        index = source_rows(frame.space, frame.space, ragged(x.shape), kept)
        result = scatter(result, index, frame.space.extend(ragged(node.shape)).size, op.kind)
    return _here(frame, node, result)


def _contract(frame: Frame, node: Node, op: Contract) -> Batched:
    """Both sides go to the rows of all the ragged labels; the summed ones are added up last."""
    sizes = op.sizes(*node.operands)
    open_labels = [label for label in op.out + op.summed if isinstance(sizes[label], Node)]
    dims = ragged(tuple(sizes[label] for label in open_labels))
    row_label = -1

    def side(x: Node, labels: Sequence[int]) -> tuple[Node, list[int]]:
        kept = [open_labels.index(label) for label in labels if label in open_labels]
        lead = [] if frame[x].space is None else [row_label]
        rest = [label for label in labels if label not in open_labels]
        return spread(frame[x], frame.space, dims, kept), lead + rest

    out = [row_label] + [label for label in op.out if label not in open_labels]
    a, b = node.operands
    result = contract(*side(a, op.left), *side(b, op.right), out)
    if len(dims) > len(ragged(node.shape)):
        target = frame.space.extend(ragged(node.shape))
        result = scatter(result, frame.space.extend(dims).rows_in(target), target.size)
    return _here(frame, node, result)


def _gather(frame: Frame, node: Node, op: Gather) -> Batched:
    """Reads `x` where it lives, so indexing a captured sequence does not copy it every round."""
    x, index = frame[node.operands[0]], frame[node.operands[1]]
    dims, own = ragged(node.shape), len(ragged(index.shape))
    space = frame.space.extend(dims)
    at = broadcast(spread(index, frame.space, dims, range(own)), [space.size, *fixed(index.shape)])
    if x.space is None:
        return _here(frame, node, gather(x.node, at))
    if x.space is space and not node.shape and is_float(x.node.dtype) and x.shape[0] in _FEW:
        is_chosen = eq(reshape(at, [space.size, 1]), iota(x.shape[0]))
        return _here(frame, node, reduce(where(is_chosen, x.node, 0), "sum", [1]))
    home = widen(space.rows_in(x.space), at.rank)
    rest = [widen(position, at.rank) for position in frame.space.positions(dims)[own:]]
    count, first = x.node.shape[0], x.shape[0]
    if isinstance(first, int):
        flat = reshape(x.node, [count * first, *x.node.shape[2:]])
        return _here(frame, node, gather(flat, x.space.locate(dims[own:], home, rest) * first + at))
    rows = x.space.locate(ragged(x.shape), home, [at, *rest])
    if not isinstance(node.operands[1].op, example.Scope):  # a failed check may pass the last row
        rows = maximum(minimum(rows, as_node(count) - 1), 0)
    return _here(frame, node, gather(x.node, rows))


def _checked(frame: Frame, node: Node, op: example.Checked) -> Batched:
    index, limit = node.operands
    if op.wrap:
        index = where(index < 0, index + limit, index)
    bad = (index < 0) | (index >= limit)
    worst = maximum(reduce(cast(bad, "int64"), "max"), 0)
    frame.report(frame.rows(worst * frame.code(op)))
    return frame[where(bad, 0, index)]


def _pool(frame: Frame, node: Node, op: example.Pool) -> Batched:
    (x,) = node.operands
    if isinstance(x.op, Reduce) and x.op.kind == "sum":  # all rows at once, not example by example
        inner = x.operands[0]
        total = reduce(frame.rows(inner), "sum", [0, *_stored_axes(inner.shape, x.op.axes)])
        return Batched(total, node.shape, None)
    return Batched(reduce(frame.rows(x), "sum", [0]), node.shape, None)


def _capture(frame: Frame, node: Node, op: example.Capture) -> Batched:
    return frame[node.operands[1]]


def _result(frame: Frame, node: Node, op: example.Result) -> Batched:
    results = frame.values[node.operands[0]]
    assert isinstance(results, list)
    return results[op.position]


_SHAREABLE = (
    Constant | Iota | Elementwise | Cast | Broadcast | Reshape | Transpose | Slice | Concat | Reduce
) | (Contract | Gather)

RULES: dict[type, Callable[[Frame, Node, Any], Batched | list[Batched]]] = {
    Placeholder: _placeholder,
    Iota: _iota,
    Elementwise: _elementwise,
    Cast: _elementwise,
    Broadcast: _broadcast,
    Reshape: _reshape,
    Transpose: _transpose,
    Slice: _slice,
    Concat: _concat,
    Reduce: _reduce,
    Contract: _contract,
    Gather: _gather,
    Take: batch_indexed.take,
    Put: batch_indexed.put,
    Cumsum: batch_indexed.along,
    Argsort: batch_indexed.along,
    Unfold: batch_sliding.sliding,
    OverlapAdd: batch_sliding.sliding,
    ReduceWindow: batch_sliding.sliding,
    FusedAttention: batch_attention.attention,
    example.Checked: _checked,
    example.Pool: _pool,
    example.Capture: _capture,
    example.Result: _result,
    example.Scan: batch_control.scan,
    example.Fold: batch_control.fold,
    example.While: batch_control.while_loop,
    example.Branch: batch_control.branch,
    example.InOrder: batch_control.in_order,
    Perturbed: batch_derivatives.perturbed,
}
