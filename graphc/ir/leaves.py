"""Ops that start a graph, and the helpers that carry run-time sizes as operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from graphc.ir.node import DTYPES, Array, Dim, DType, Node, Op, Shape, Type, require

Template: TypeAlias = tuple[int | None, ...]
"""A shape as an attribute. Each `None` stands for the next of the op's trailing operands."""


def split_shape(shape: Iterable[Dim]) -> tuple[Template, list[Node]]:
    dims = [dim if isinstance(dim, Node) else int(dim) for dim in shape]
    template = tuple(dim if isinstance(dim, int) else None for dim in dims)
    return template, [dim for dim in dims if isinstance(dim, Node)]


def fill_shape(template: Template, sizes: Sequence[Node]) -> Shape:
    require(template.count(None) == len(sizes), "one size is needed for each open axis")
    require(all(dim is None or dim >= 0 for dim in template), "sizes cannot be negative")
    remaining = iter(sizes)
    return tuple(as_dim(next(remaining)) if dim is None else dim for dim in template)


def concrete_shape(template: Template, sizes: Sequence[Array]) -> tuple[int, ...]:
    remaining = iter(sizes)
    return tuple(int(next(remaining)) if dim is None else dim for dim in template)


def as_dim(size: Node) -> Dim:
    require(size.type == ("int64", ()), "a size must be an int64 scalar")
    if isinstance(size.op, Constant):
        require(size.op.array >= 0, "sizes cannot be negative")
        return int(size.op.array)
    return size


def as_node(size: Dim) -> Node:
    return size if isinstance(size, Node) else constant(size, "int64")


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """How values are stored. Constants of the open precision keep all their digits."""
    return np.dtype("float64" if dtype == "float" else dtype)


@dataclass(frozen=True)
class Constant(Op):
    dtype: DType
    shape: tuple[int, ...]
    data: bytes = field(repr=False)

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, numpy_dtype(self.dtype)).reshape(self.shape)

    def infer(self, *operands: Node) -> Type:
        require(not operands and self.dtype in DTYPES, "a constant has a dtype and no operands")
        return Type(self.dtype, self.array.shape)

    def evaluate(self, *operands: Array) -> Array:
        return self.array


def constant(value: object, dtype: DType) -> Node:
    with np.errstate(over="ignore"):
        array = np.asarray(value, numpy_dtype(dtype))
    return Constant(dtype, array.shape, array.tobytes())()


Role: TypeAlias = Literal["variable", "data", "step", "size"]
EXAMPLES = ""
"""The name of the axis of examples, beside the names that users give to ragged axes."""


@dataclass(frozen=True)
class Placeholder(Op):
    """A value that the caller supplies.

    - `variable`: kept from step to step: a weight, a state or an optimizer's moment.
    - `data`: differs by example. Once batched, it is this step's rows along `axis`.
    - `step`: one value for each step, such as the learning rate.
    - `size`: the length of the axis `name`: in one example, or once batched in the whole step.
    """

    role: Role
    name: str
    dtype: DType
    shape: Template
    axis: str | None = None

    def infer(self, *sizes: Node) -> Type:
        require(self.dtype in DTYPES, "unknown dtype")
        return Type(self.dtype, fill_shape(self.shape, sizes))


def placeholder(
    role: Role, name: str, dtype: DType, shape: Shape = (), axis: str | None = None
) -> Node:
    template, sizes = split_shape(shape)
    return Placeholder(role, name, dtype, template, axis)(*sizes)


def axis_size(name: str) -> Node:
    return placeholder("size", name, "int64")


def lengths_column(axis: str) -> str:
    """The name of the data that gives each example's length along a ragged axis."""
    return f"length:{axis}"


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., size - 1."""

    def infer(self, *operands: Node) -> Type:
        (size,) = operands
        return Type("int64", (as_dim(size),))

    def evaluate(self, *operands: Array) -> Array:
        return np.arange(int(operands[0]), dtype=np.int64)


def iota(size: Dim) -> Node:
    return Iota()(as_node(size))
