"""Graphs as JSON: a list of `[op, operands, attributes]`, each after those that it reads.

The tables here are the file format. Their names never change, whatever the IR's classes do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import InputError
from graphc.ir import along, arrays, attention, derivatives, example, indexed, sliding
from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Iota, Placeholder, constant, numpy_dtype
from graphc.ir.node import DTYPES, Array, Node, Op, require
from graphc.ir.rows import Gather
from graphc.limits import MAX_OPERATIONS
from graphc.tracing.scopes import check_nesting
from graphc.tracing.sizes import check_size_of

Check = Callable[[Any], bool]


def is_count(x: Any) -> bool:
    return type(x) is int and 0 <= x < 2**63


def is_text(x: Any) -> bool:
    return type(x) is str and bool(x)


def is_flag(x: Any) -> bool:
    return type(x) is bool


def _one_of(*choices: str) -> Check:
    return lambda x: x in choices


def _list_of(check: Check) -> Check:
    return lambda x: type(x) is list and all(map(check, x))


def _is_stencil(x: Any) -> bool:
    return type(x) is list and [type(n) for n in x] == [int] * len(sliding.Stencil._fields)


_dtype = _one_of(*DTYPES)
_counts = _list_of(is_count)
_template = _list_of(lambda x: x is None or is_count(x))
_windows = {"axes": _counts, "stencils": _list_of(_is_stencil)}
_role = _one_of("data", "variable", "step", "size")

_OPS: dict[str, tuple[type[Op], dict[str, Check]]] = {
    "placeholder": (
        Placeholder,
        {"role": _role, "name": is_text, "dtype": _dtype, "shape": _template},
    ),
    "iota": (Iota, {}),
    "cast": (Cast, {"dtype": _dtype}),
    "broadcast": (arrays.Broadcast, {"shape": _template}),
    "reshape": (arrays.Reshape, {"shape": _template}),
    "transpose": (arrays.Transpose, {"axes": _counts}),
    "slice": (arrays.Slice, {"axis": is_count, "start": is_count, "stop": is_count}),
    "concat": (arrays.Concat, {"axis": is_count}),
    "reduce": (arrays.Reduce, {"kind": _one_of("sum", "max", "min"), "axes": _counts}),
    "contract": (arrays.Contract, {"left": _counts, "right": _counts, "out": _counts}),
    "gather": (Gather, {}),
    "take": (indexed.Take, {}),
    "put": (indexed.Put, {"kind": _one_of("sum", "max", "min")}),
    "cumsum": (along.Cumsum, {"axis": is_count, "reverse": is_flag}),
    "argsort": (along.Argsort, {"axis": is_count, "reverse": is_flag}),
    "unfold": (sliding.Unfold, _windows),
    "overlap_add": (sliding.OverlapAdd, _windows),
    "reduce_window": (sliding.ReduceWindow, _windows | {"kind": _one_of("sum", "max")}),
    "attention": (attention.Attention, {"is_causal": is_flag}),
    "checked": (example.Checked, {"what": is_text, "wrap": is_flag}),
    "named": (example.Named, {"name": is_text}),
    "pool": (example.Pool, {}),
    "scope": (example.Scope, {}),
    "capture": (example.Capture, {}),
    "carry": (example.Carry, {"position": is_count}),
    "children": (example.Children, {"position": is_count, "count": is_count}),
    "scan": (example.Scan, {"carries": is_count, "reverse": is_flag}),
    "fold": (example.Fold, {}),
    "while": (example.While, {}),
    "branch": (example.Branch, {}),
    "result": (example.Result, {"position": is_count}),
    "derivative": (derivatives.Derivative, {"position": is_count}),
    "alias": (derivatives.Alias, {}),
}
_NAMES = {kind: name for name, (kind, _) in _OPS.items()}
# fmt: off
ELEMENTWISE_OPS = frozenset({
    "neg", "add", "sub", "mul", "div", "floordiv", "mod", "pow", "abs", "sign", "exp", "log",
    "log1p", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf", "relu", "maximum", "minimum", "where",
    "eq", "ne", "lt", "le", "and", "or", "xor", "not", "shift_right", "stop_gradient",
    "floor", "ceil", "round", "expm1", "lgamma",
})
# fmt: on


def encode_graph(
    roots: Sequence[Node], tensors: dict[str, Array]
) -> tuple[list[Any], dict[Node, int]]:
    """The entries, and each node's place among them. Constant arrays are added to `tensors`."""
    places = {node: place for place, node in enumerate(walk(roots))}
    entries = []
    for node, place in places.items():
        op = node.op
        attributes: dict[str, Any] = {}
        if isinstance(op, Elementwise) and op.name in ELEMENTWISE_OPS:
            name = op.name
        elif isinstance(op, Constant):
            name, attributes = "constant", {"dtype": op.dtype}
            if not op.shape and np.isfinite(op.array):
                attributes["value"] = op.array.item()
            else:
                tensors[f"constant:{place}"] = op.array
        else:
            name = _NAMES[type(op)]
            attributes = {field: getattr(op, field) for field in _OPS[name][1]}
        entries.append([name, [places[operand] for operand in node.operands], attributes])
    return entries, places


def decode_graph(entries: Sequence[Any], tensors: Mapping[str, Array]) -> list[Node]:
    """A node for each entry. Building one runs its op's type rule."""
    if len(entries) > MAX_OPERATIONS:
        raise InputError(f"its graph has more ops than the limit of {MAX_OPERATIONS:,}.")
    nodes: list[Node] = []
    for place, (name, reads, attributes) in enumerate(entries):
        require(_counts(reads) and all(i < place for i in reads), f"op {place} reads a later op")
        operands = [nodes[i] for i in reads]
        if name == "constant":
            node = _constant(attributes, tensors.get(f"constant:{place}")).op(*operands)
        elif name == "scope":
            node = example.new_scope().op(*operands)
        elif name in ELEMENTWISE_OPS:
            node = Elementwise(name)(*operands)
        else:
            require(name in _OPS, f"op {place} is an unknown {name!r}")
            kind, checks = _OPS[name]
            fits = attributes.keys() == checks.keys()
            fits = fits and all(check(attributes[field]) for field, check in checks.items())
            require(fits, f"op {place}, a {name}, has wrong attributes")
            fields = {key: tuple(x) if type(x) is list else x for key, x in attributes.items()}
            if "stencils" in fields:
                fields["stencils"] = tuple(map(sliding.Stencil._make, fields["stencils"]))
            node = kind(**fields)(*operands)
        check_size_of(node)
        check_nesting(len(node.free))
        nodes.append(node)
    return nodes


def _constant(attributes: Mapping[str, Any], tensor: Array | None) -> Node:
    dtype = attributes["dtype"]
    require(_dtype(dtype), "a constant has an unknown dtype")
    if tensor is None:
        require(type(attributes["value"]) in (bool, int, float), "a constant is not a number")
        return constant(attributes["value"], dtype)
    require(tensor.dtype == numpy_dtype(dtype), "a constant has another dtype than its tensor")
    return constant(normalized(tensor), dtype)


def normalized(tensor: Array) -> Array:
    """A copy in which every boolean is 0 or 1, as generated code assumes."""
    return np.array(tensor.view(np.uint8) != 0 if tensor.dtype == bool else tensor)
