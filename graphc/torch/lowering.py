"""The torch call that each op becomes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from graphc.ir import arrays, rows
from graphc.ir.along import Argsort, Cumsum
from graphc.ir.elementwise import Cast, Elementwise, is_a
from graphc.ir.fused_attention import AttentionGradient, FusedAttention, Mask
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Iota, Placeholder, as_dim, split_shape
from graphc.ir.node import Dim, DType, Node, Op, is_float
from graphc.ir.program import Fma
from graphc.ir.sliding import OverlapAdd, ReduceWindow, Stencil, Unfold
from graphc.torch import along, attention, kernels, sliding

DTYPES: dict[DType, torch.dtype] = {
    "bool": torch.bool,
    "int64": torch.int64,
    "float32": torch.float32,
    "float64": torch.float64,
}
_SHORT_ROW = 32
"""Elements. BLAS fills shorter rows of a result at a fraction of its speed."""


class Host(NamedTuple):
    """A node's value in Python. The node itself stands for its tensor on the device."""

    node: Node


Key: TypeAlias = Node | Host
DEVICE = object()
"""Stands for the device among a call's arguments."""


def node_of(key: Key) -> Node:
    return key.node if isinstance(key, Host) else key


class Call:
    """A function and its arguments. A `Key` among them, or in a list, stands for its value.

    A `Call` among them stands for its result, which equal calls share.
    """

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.function = function
        self.arguments = arguments

    @property
    def keys(self) -> list[Key]:
        flat = (x for xs in self.arguments for x in (xs if isinstance(xs, list) else [xs]))
        nested = (key for x in flat for key in (x.keys if isinstance(x, Call) else [x]))
        return [x for x in nested if isinstance(x, Node | Host)]


def _size(dim: Dim) -> int | Host:
    return dim if isinstance(dim, int) else Host(dim)


def _shape(node: Node) -> list[int | Host]:
    return [_size(dim) for dim in node.shape]


def _reduce(op: arrays.Reduce, node: Node, x: Node) -> Call:
    if op.kind == "sum":
        return Call(torch.sum, x, op.axes)
    return Call(kernels.extreme, x, op.axes, op.kind, arrays.identity(op.kind, x.dtype))


def _widens(x: Node, weight: Node) -> bool:
    """Whether the weight turns a few features into more, for rows that are not a loop's."""
    outputs, inputs = weight.shape
    if x.free or not isinstance(outputs, int) or not isinstance(inputs, int):
        return False
    return 1 < inputs < min(outputs, _SHORT_ROW)


def _contract(op: arrays.Contract, node: Node, a: Node, b: Node) -> Call:
    if is_float(node.dtype) and a.rank == b.rank == node.rank == 2 and len(op.summed) == 1:
        (inner,) = op.summed
        (x, xs), (y, ys) = [(a, op.left), (b, op.right)][:: 1 if op.out[0] in op.left else -1]
        if ys[1] == inner and _widens(x, y):
            return Call(kernels.widening_product, x, xs[0] == inner, y)
        return Call(kernels.matrix_product, x, xs[0] == inner, y, ys[1] == inner)
    shared = [label for label in op.out if label in op.left and label in op.right]
    own_a = [label for label in op.out if label not in op.right]
    own_b = [label for label in op.out if label not in op.left]
    if own_b and op.out[-1] in own_a:  # the other way round, the result's rows are contiguous
        return _contract(arrays.Contract(op.right, op.left, op.out), node, b, a)
    batch = [shared] if shared else []
    left = tuple(tuple(map(op.left.index, group)) for group in (*batch, own_a, op.summed))
    right = tuple(tuple(map(op.right.index, group)) for group in (*batch, op.summed, own_b))
    order = tuple(map((shared + own_a + own_b).index, op.out))
    return Call(kernels.contract, a, left, b, right, order)


def _plain(stencils: tuple[Stencil, ...]) -> sliding.Stencils:
    return tuple(map(tuple, stencils))


def _convolve(op: sliding.Convolve, node: Node, x: Node, kernel: Node) -> Call:
    function = sliding.convolve_transposed if op.transposed else sliding.convolve
    return Call(function, x, kernel, _plain(op.stencils), op.groups)


def _is_float32_by_segment(node: Node, index: Node) -> bool:
    return node.dtype == "float32" and isinstance(index.op, rows.Owners)


def _gather(op: rows.Gather, node: Node, x: Node, index: Node) -> Call:
    kernel = kernels.segment_spread if _is_float32_by_segment(node, index) else kernels.gather
    return Call(kernel, x, index)


def _scatter(op: rows.Scatter, node: Node, values: Node, index: Node, size: Node) -> Call:
    if rows.is_pooling(node) or (op.kind == "sum" and _is_float32_by_segment(node, index)):
        return Call(kernels.segment_sum, values, index, _shape(node)[0])
    identity = arrays.identity(op.kind, node.dtype)
    return Call(kernels.scatter, values, index, _shape(node)[0], op.kind, identity)


def _mask_name(mask: Mask) -> str:
    """Its key in `attention.MASKS`."""
    leaves, formulas = mask.by_query + mask.by_key, mask.formulas

    def evaluate(device: torch.device, features: Sequence[torch.Tensor]) -> dict[str, Any]:
        values: dict[object, Any] = {DEVICE: device, **dict(zip(leaves, features, strict=True))}
        for node in walk(formulas.values()):
            if node not in values:
                call = lower(node)
                values[node] = call.function(*(values.get(x, x) for x in call.arguments))
        return {name: values[x] for name, x in formulas.items()}

    found = attention.TensorMask(len(mask.by_query), bool(mask.bias), bool(mask.factor), evaluate)
    attention.MASKS.setdefault(name := repr(mask), found)
    return name


def _segmented(op: FusedAttention, *operands: Node) -> tuple[object, ...]:
    *arrays, segments = operands
    return arrays, segments, Host(segments), op.is_causal, _mask_name(op.mask)


def _attention(op: FusedAttention, node: Node, *operands: Node) -> Call:
    if op.lengths and not op.mask.formulas:
        return Call(attention.dense, *operands[:3], *op.lengths, op.is_causal)
    return Call(attention.segmented, *_segmented(op, *operands))


def _attention_gradient(op: AttentionGradient, node: Node, cotangent: Node, *rest: Node) -> Call:
    all_three = Call(attention.gradients, cotangent, *_segmented(op.attention, *rest))
    return Call(operator.getitem, all_three, op.position)


# fmt: off
ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    "neg": torch.neg, "add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div,
    "floordiv": kernels.floordiv, "mod": kernels.mod, "pow": torch.pow,
    "abs": torch.abs, "sign": kernels.sign,
    "floor": kernels.floor, "ceil": kernels.ceil, "round": kernels.rint,
    "expm1": kernels.expm1, "lgamma": torch.lgamma,
    "exp": torch.exp, "log": torch.log, "log1p": torch.log1p, "sqrt": torch.sqrt,
    "sin": torch.sin, "cos": torch.cos, "tanh": torch.tanh, "sigmoid": torch.sigmoid,
    "erf": torch.erf, "relu": torch.relu, "maximum": torch.maximum, "minimum": torch.minimum,
    "where": torch.where, "eq": kernels.equal, "ne": kernels.unequal,
    "lt": torch.lt, "le": torch.le,
    "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor,
    "not": torch.bitwise_not, "shift_right": kernels.shift_right, "stop_gradient": kernels.detach,
}
# fmt: on

LOWERINGS: dict[type[Op], Callable[..., Call]] = {
    Constant: lambda op, node: Call(kernels.filled, op.array.item(), DTYPES[op.dtype], DEVICE),
    Iota: lambda op, node, _: Call(kernels.iota, *_shape(node), DEVICE),
    Elementwise: lambda op, node, *xs: Call(ELEMENTWISE[op.name], *xs),
    Fma: lambda op, node, a, b, c: Call(torch.addcmul, c, a, b),
    Cast: lambda op, node, x: Call(kernels.cast, x, DTYPES[op.dtype]),
    arrays.Broadcast: lambda op, node, x, *_: Call(kernels.broadcast, x, _shape(node)),
    arrays.Reshape: lambda op, node, x, *_: Call(torch.reshape, x, _shape(node)),
    arrays.Transpose: lambda op, node, x: Call(torch.permute, x, op.axes),
    arrays.Slice: lambda op, node, x: Call(torch.narrow, x, op.axis, op.start, op.stop - op.start),
    arrays.Concat: lambda op, node, *parts: Call(torch.cat, list(parts), op.axis),
    arrays.Reduce: _reduce,
    arrays.Contract: _contract,
    Cumsum: lambda op, node, x, *cuts: Call(along.cumsum, x, op.axis, op.reverse, *cuts),
    Argsort: lambda op, node, x, *cuts: Call(along.argsort, x, op.axis, op.reverse, *cuts),
    Unfold: lambda op, node, x: Call(sliding.unfold, x, op.axes, _plain(op.stencils)),
    OverlapAdd: lambda op, node, x: Call(sliding.overlap_add, x, op.axes, _plain(op.stencils)),
    ReduceWindow: lambda op, node, x: Call(
        sliding.reduce_window, x, op.axes, _plain(op.stencils), op.kind
    ),
    sliding.Convolve: _convolve,
    FusedAttention: _attention,
    AttentionGradient: _attention_gradient,
    rows.Gather: _gather,
    rows.Scatter: _scatter,
    rows.Window: lambda op, node, bounds, part, _: Call(
        kernels.window, bounds, part, *_shape(node)
    ),
    rows.Offsets: lambda op, node, lengths, _: Call(kernels.offsets, lengths),
    rows.Owners: lambda op, node, starts, _: Call(kernels.owners, starts, *_shape(node)),
    rows.PairCount: lambda op, node, starts, *_: Call(torch.select, starts, 0, -1),
    rows.Ranks: lambda op, node, keys, *_: Call(kernels.ranks, keys),
    rows.Inverse: lambda op, node, permutation, _: Call(kernels.inverse, permutation),
}
"""`(op, node, *operands) -> Call`. Every other op of the batched IR is a stage of a pipeline."""


def lower(key: Key) -> Call:
    if isinstance(key, Host):
        sizes = (_size(as_dim(operand)) for operand in key.node.operands)
        return Call(operator.add if is_a(key.node, "add") else operator.mul, *sizes)
    return LOWERINGS[type(key.op)](key.op, key, *key.operands)


def copy_of(node: Node) -> Node:
    """The same value, which a module will compute and store in memory of its own."""
    template, sizes = split_shape(node.shape)
    return arrays.Broadcast(template)(node, *sizes)


def is_size(key: Key) -> bool:
    """Whether a module takes it as an int. The host's arrays are tensors on the CPU."""
    return isinstance(key, Host) and not key.node.shape


def is_size_placeholder(node: Node) -> bool:
    return isinstance(node.op, Placeholder) and node.op.role == "size"


def is_inlined(key: Key) -> bool:
    """Whether every module that needs the value computes it afresh.

    Large integers stay hidden in tensors. Inductor would fold them into index arithmetic, which
    does not wrap around as the noise hash requires.
    """
    if isinstance(key, Host):
        return (is_a(key.node, "add") or is_a(key.node, "mul")) and all(
            is_size_placeholder(x)
            or (isinstance(x.op, Constant) and x.op.array >= 0)
            or is_inlined(Host(x))
            for x in key.node.operands
        )
    if not isinstance(key.op, Constant) or key.shape:
        return False
    return key.dtype != "int64" or abs(key.op.array.item()) < 2**15
