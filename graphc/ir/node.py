"""Nodes: immutable, interned applications of an op to operands.

Equal applications are one object, so `is` compares whole subgraphs and common subexpressions never
arise. Types are dependent: a size known only at run time is the integer node that computes it.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# "float" is the composition's own precision. Batching replaces it with float32 or float64.
DType: TypeAlias = Literal["bool", "int64", "float", "float32", "float64"]
Dim: TypeAlias = "int | Node"
Shape: TypeAlias = "tuple[Dim, ...]"
Operand: TypeAlias = "Node | float"

DTYPES: tuple[DType, ...] = ("bool", "int64", "float", "float32", "float64")


class IRError(Exception):
    """An op was applied to operands that its type rule rejects."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)


def is_float(dtype: DType) -> bool:
    return dtype.startswith("float")


class Type(NamedTuple):
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Op:
    """A primitive. Its fields are its static attributes; its methods are its rules."""

    binder: ClassVar[bool] = False
    """Whether it is the variable of a region, which all of the region's body depends on."""
    region: ClassVar[bool] = False
    """Whether it binds its first operand."""

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def __call__(self, *operands: Node) -> Node:
        key = (self, *map(id, operands))  # a live node keeps its operands, and so their ids
        with _interning:
            while _dropped:
                if _nodes.get((dropped := _dropped.pop()).key) is dropped:
                    del _nodes[dropped.key]
            known = _nodes.get(key)
            if (node := known() if known else None) is None:
                entry = _Entry(node := Node(self, operands), _dropped.append)
                entry.key, _nodes[key] = key, entry
        return node

    def infer(self, *operands: Node) -> Type:
        """The result's type. Raises `IRError` if the operands do not fit."""
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Array:
        """The meaning of the op, in NumPy."""
        raise NotImplementedError(f"{self.label} must be lowered before it is evaluated")

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        """The cotangent of one operand, perhaps still to be summed over broadcast axes.

        None says that it is zero.
        """
        raise NotImplementedError(f"{self.label} has no gradient rule")


class Node:
    """Made by calling an op. Arithmetic operators build elementwise nodes; `==` is identity."""

    __slots__ = ("__weakref__", "dtype", "free", "op", "operands", "shape", "site")

    def __init__(self, op: Op, operands: tuple[Node, ...]) -> None:
        self.op = op
        self.operands = operands
        self.dtype, self.shape = op.infer(*operands)
        free: frozenset[Node] = _CLOSED
        for operand in operands:
            if not operand.free <= free:
                free = free | operand.free if free else operand.free
        if op.binder:
            free = free | {self}
        elif op.region:
            free = free - {operands[0]}
        self.free: frozenset[Node] = free
        """The binders that the node depends on: the regions that it must stand inside."""
        self.site: str | None = None
        """The user's line that made it last, for messages. It has no bearing on its meaning."""

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def with_operands(self, operands: Sequence[Node]) -> Node:
        new = tuple(operands)
        if new == self.operands:
            return self
        node = self.op(*new)
        node.site = self.site or node.site
        return node

    def __repr__(self) -> str:
        dims = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in self.shape)
        return f"<{self.op.label} {self.dtype}[{dims}]>"

    def __add__(self, other: Operand) -> Node:
        return ELEMENTWISE["add"](self, other)

    def __radd__(self, other: Operand) -> Node:
        return ELEMENTWISE["add"](other, self)

    def __sub__(self, other: Operand) -> Node:
        return ELEMENTWISE["sub"](self, other)

    def __rsub__(self, other: Operand) -> Node:
        return ELEMENTWISE["sub"](other, self)

    def __mul__(self, other: Operand) -> Node:
        return ELEMENTWISE["mul"](self, other)

    def __rmul__(self, other: Operand) -> Node:
        return ELEMENTWISE["mul"](other, self)

    def __truediv__(self, other: Operand) -> Node:
        return ELEMENTWISE["div"](self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return ELEMENTWISE["div"](other, self)

    def __neg__(self) -> Node:
        return ELEMENTWISE["neg"](self)

    def __lt__(self, other: Operand) -> Node:
        return ELEMENTWISE["lt"](self, other)

    def __le__(self, other: Operand) -> Node:
        return ELEMENTWISE["le"](self, other)

    def __gt__(self, other: Operand) -> Node:
        return ELEMENTWISE["lt"](other, self)

    def __ge__(self, other: Operand) -> Node:
        return ELEMENTWISE["le"](other, self)

    def __and__(self, other: Operand) -> Node:
        return ELEMENTWISE["and"](self, other)

    def __or__(self, other: Operand) -> Node:
        return ELEMENTWISE["or"](self, other)

    def __invert__(self) -> Node:
        return ELEMENTWISE["not"](self)


ELEMENTWISE: dict[str, Callable[..., Node]] = {}
"""The builder of each elementwise op, by name. `elementwise.py` fills it."""

_CLOSED: frozenset[Node] = frozenset()


class _Entry(weakref.ref[Node]):
    """A node in the table of all nodes. `WeakValueDictionary`'s callback could swallow a Ctrl-C."""

    __slots__ = ("key",)
    key: Hashable


_nodes: dict[Hashable, _Entry] = {}
_dropped: list[_Entry] = []
"""The entries of nodes that have died, which the next call of an op removes."""
_interning = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(
        before=_interning.acquire,
        after_in_parent=_interning.release,
        after_in_child=_interning.release,
    )
