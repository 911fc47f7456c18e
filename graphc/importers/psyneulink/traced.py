"""Arrays that NumPy's own functions accept, and whose numbers the graph will compute.

PsyNeuLink and its users' functions are written in NumPy, so the importer's rules are too. Given
known numbers a rule gives known numbers, and given a `Traced` it adds to the graph.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from graphc import ops
from graphc.importers.psyneulink.components import Unsupported
from graphc.ir.node import Node
from graphc.value import Value, asarray

Signal: TypeAlias = Any
"""A number, a NumPy array or a `Traced`."""

ASSUMED: ContextVar[dict[Node, bool]] = ContextVar("assumed")
"""The outcomes that Python's `if` gets, on the path through a user's function that is traced."""


class Undecided(BaseException):
    """Python branched on a condition with no assumed outcome. `except Exception` lets it by."""

    def __init__(self, condition: Signal) -> None:
        self.condition = condition


def _method(function: Any) -> Callable[..., Signal]:
    return lambda *args, **kwargs: function(*args, **kwargs)


class Traced(NDArrayOperatorsMixin):
    """One `Value`, or a list of items, such as one for each port.

    Items are stacked only for an op that needs it. They may differ in length, and then count as one
    axis, as in PsyNeuLink's arrays of objects.
    """

    def __init__(self, data: Value | list[Signal]) -> None:
        self.data = data
        self._is_shared = False

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.data, Value):
            return self.data.shape
        return (len(self.data), *(() if is_ragged(self) else self.data[0].shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Signal:
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Signal]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Signal:
        if isinstance(key, tuple) and key and isinstance(key[0], int) and has_items(self):
            return self[key[0]][key[1:]] if key[1:] else self[key[0]]
        if isinstance(self.data, list) and isinstance(key, int | np.integer | slice):
            return Traced(self.data[key]) if isinstance(key, slice) else self.data[key]
        if isinstance(key, int) and not -len(self) <= key < len(self):
            raise IndexError(f"index {key} is out of bounds for the size {len(self)}")
        parts = key if isinstance(key, tuple) else (key,)
        index = tuple(value_of(x) if isinstance(x, Traced) else x for x in parts)
        return self._view(value_of(self)[index])

    def __setitem__(self, key: Any, new: Signal) -> None:
        if isinstance(key, Traced):
            is_mask = value_of(key).dtype == bool
            chosen: Signal = key if is_mask else np.arange(len(self)) == key
            if np.ndim(new) or chosen.shape != self.shape:
                raise Unsupported("only one number can be assigned to places that data chooses")
            self._become(_elementwise(np.where, chosen, new, self))
        elif isinstance(self.data, list) and isinstance(key, int):
            self.data[key] = copied(np.broadcast_to(array(new), self.data[key].shape))
        else:
            sources = np.arange(self.size).reshape(self.shape)
            added = np.arange(self.size, self.size + array(new).size)
            sources[key] = added.reshape(array(new).shape)
            self._become(np.concatenate([self.ravel(), array(new).ravel()])[sources])

    def _view(self, value: Value) -> Traced:
        view = Traced(value)
        if value.ndim:
            view._is_shared = self._is_shared = True
        return view

    def _become(self, new: Signal) -> Traced:
        if self._is_shared:
            raise Unsupported("it changes an array in place that shares its numbers with another")
        self.data = copied(new).data
        return self

    def __bool__(self) -> bool:
        condition = truth(self)
        if (outcome := ASSUMED.get().get(node_of(condition))) is None:
            raise Undecided(condition)
        return outcome

    def __float__(self) -> float:
        raise Unsupported("it needs a Python number where the data decides the value")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Signal:
        (out,) = options.pop("out", (None,))
        if method != "__call__" or options:
            raise Unsupported(f"this use of `np.{ufunc.__name__}` cannot be traced")
        result = _dot(*args) if ufunc is np.matmul else _elementwise(ufunc, *args)
        return out._become(result) if isinstance(out, Traced) and out.ndim else result

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Signal:
        if function not in _FUNCTIONS:
            raise Unsupported(f"`np.{function.__name__}` cannot be traced")
        return _FUNCTIONS[function](*args, **kwargs)

    def reshape(self, *shape: Any) -> Signal:
        wanted = np.empty(self.shape).reshape(*shape).shape
        if wanted == self.shape:
            return self
        if has_items(self) and len(self) == 1:
            return self[0].reshape(wanted)
        if len(wanted) > max(1, self.ndim) and wanted[0] == 1:
            return Traced([self.reshape(wanted[1:])])
        return self._view(value_of(self).reshape(wanted))

    def transpose(self, *axes: Any) -> Signal:
        return self._view(value_of(self).transpose(*axes))

    def astype(self, dtype: Any) -> Signal:
        if isinstance(self.data, list):
            return Traced([item.astype(dtype) for item in self.data])
        kind = np.dtype(dtype).kind
        return Traced(self.data.astype({"b": bool, "i": int}.get(kind, float)))

    def ravel(self) -> Signal:
        return self.reshape(-1)

    def item(self) -> Signal:
        return self.reshape(())

    def tolist(self) -> Signal:
        return [item.tolist() for item in self] if self.ndim else self

    def flatten(self) -> Signal:
        return self.copy().ravel()

    all, any, argmax, argmin = map(_method, (np.all, np.any, np.argmax, np.argmin))
    clip, copy, cumsum, dot = map(_method, (np.clip, np.copy, np.cumsum, np.dot))
    max, mean, min, prod = map(_method, (np.max, np.mean, np.min, np.prod))
    squeeze, std, sum, var = map(_method, (np.squeeze, np.std, np.sum, np.var))


def array(x: Any) -> Signal:
    """Numbers, values and lists of them as a NumPy array, or where that cannot be as a `Traced`."""
    if isinstance(x, Traced | Value):
        return x if isinstance(x, Traced) else Traced(x)
    if isinstance(x, np.ndarray | np.void) and x.dtype.kind in "OV":  # LLVM mode leaves records
        return array(x.tolist())
    if isinstance(x, list | tuple):
        items = [array(item) for item in x]
        shapes = {item.shape for item in items}
        if len(shapes) <= 1 and not any(isinstance(item, Traced) for item in items):
            return np.array(items)
        return Traced(ops.stack([value_of(item) for item in items]) if shapes == {()} else items)
    if np.asarray(x).dtype.kind not in "biuf":
        raise Unsupported(f"{x!r} stands where a number is needed")
    return np.asarray(x)


def copied(x: Signal) -> Traced:
    """A `Traced` that may be changed in place, item by item too."""
    return Traced([copied(item) for item in x] if x.ndim > 1 or is_ragged(x) else value_of(x))


def has_items(x: Signal) -> bool:
    return isinstance(x, Traced) and isinstance(x.data, list)


def is_ragged(x: Signal) -> bool:
    return has_items(x) and (len({y.shape for y in x.data}) > 1 or any(map(is_ragged, x.data)))


def value_of(x: Signal) -> Value:
    if not isinstance(x, Traced):
        return asarray(array(x))
    if is_ragged(x):
        raise Unsupported("items of different lengths stand where one array is needed")
    return x.data if isinstance(x.data, Value) else ops.stack([value_of(y) for y in x.data])


def node_of(x: Signal) -> Node:
    return value_of(x)._node


def is_identical(a: Signal, b: Signal) -> bool:
    """Whether both are the same known numbers, or the same computation."""
    if has_items(a) and has_items(b):
        return len(a) == len(b) and all(map(is_identical, a, b))
    if isinstance(a, Traced) or isinstance(b, Traced):
        is_plain = all(isinstance(x, Traced) and not has_items(x) for x in (a, b))
        return is_plain and node_of(a) is node_of(b)
    return a is b or np.array_equal(a, b)


def truth(x: Signal) -> Signal:
    """One element as a condition: a `bool` if it is known."""
    return x.item().astype(bool) if isinstance(x, Traced) else bool(x)


def both(a: Signal, b: Signal) -> Signal:
    known, other = (a, b) if isinstance(a, bool) else (b, a)
    return (known and other) if isinstance(known, bool) else a & b


def either(a: Signal, b: Signal) -> Signal:
    known, other = (a, b) if isinstance(a, bool) else (b, a)
    return (known or other) if isinstance(known, bool) else a | b


def negated(a: Signal) -> Signal:
    return not a if isinstance(a, bool) else ~a


def sigmoid(x: Signal) -> Signal:
    if has_items(x):
        return array([sigmoid(item) for item in x])
    return (
        Traced(ops.sigmoid(value_of(x))) if isinstance(x, Traced) else np.exp(-np.logaddexp(0, -x))
    )


def _truths(op: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: op(*(ops.astype(x, bool) for x in xs))


def _skipping_nan(op: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, b: op(ops.where(a != a, b, a), ops.where(b != b, a, b))


def _cosh(x: Value) -> Value:
    return (ops.exp(x) + ops.exp(-x)) / 2


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "absolute": ops.abs,
    "cosh": _cosh,
    "exp2": lambda x: 2.0**x,
    "expit": ops.sigmoid,
    "fabs": ops.abs,
    "fmax": _skipping_nan(ops.maximum),
    "fmin": _skipping_nan(ops.minimum),
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "heaviside": lambda x, at_zero: ops.where(x == 0, at_zero, ops.where(x > 0, 1.0, 0.0)),
    "log10": lambda x: ops.log(x) / math.log(10),
    "log2": lambda x: ops.log(x) / math.log(2),
    "logical_and": _truths(operator.and_),
    "logical_not": _truths(operator.invert),
    "logical_or": _truths(operator.or_),
    "logical_xor": _truths(operator.xor),
    "positive": operator.pos,
    "reciprocal": lambda x: 1 / x,
    "remainder": ops.mod,
    "rint": ops.round,
    "sinh": lambda x: ops.tanh(x) * _cosh(x),
    "tan": lambda x: ops.sin(x) / ops.cos(x),
}
"""The ufuncs that graphc has under another name, or composes."""

_NEUTRAL = {"add": (0, 0), "multiply": (1, 1), "subtract": (None, 0), "divide": (None, 1)}
"""The number that changes nothing, as the first operand and as the second."""


def _elementwise(function: Any, *operands: Signal) -> Signal:
    xs, name = [array(x) for x in operands], function.__name__
    rank = max(x.ndim for x in xs)
    if any(has_items(x) and x.ndim == rank for x in xs):
        (count,) = np.broadcast_shapes(*(x.shape[:1] for x in xs if x.ndim == rank))
        rows = ([x[i % len(x)] if x.ndim == rank else x for x in xs] for i in range(count))
        return array([function(*row) for row in rows])
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    for x, other, neutral in zip(xs, reversed(xs), _NEUTRAL.get(name, ()), strict=False):
        is_neutral = not isinstance(x, Traced) and np.all(x == neutral)
        if is_neutral and other.shape == shape and value_of(other).dtype.kind == "f":
            return Traced(value_of(other))
    if name not in _ELEMENTWISE and name not in ops.__all__:
        raise Unsupported(f"`np.{name}` cannot be traced")
    op = _ELEMENTWISE.get(name) or getattr(ops, name)
    return Traced(op(*(value_of(x) if isinstance(x, Traced) or x.ndim else x.item() for x in xs)))


def _lifted(op: Callable[..., Value]) -> Callable[..., Signal]:
    return lambda x, *args, **options: Traced(op(value_of(x), *args, **options))


def _reduction(op: Callable[..., Value], ufunc: np.ufunc) -> Callable[..., Signal]:
    def reduce(x: Signal, axis: int | None = None, keepdims: bool = False) -> Signal:
        if has_items(x) and axis == 0 and not keepdims and value_of(x[0]).dtype != bool:
            return functools.reduce(ufunc, x).copy()
        return Traced(op(value_of(x), axis, keepdims))

    return reduce


def _product(x: Value, axis: int | None, keepdims: bool) -> Value:
    if keepdims:
        raise Unsupported("`np.prod` with `keepdims` cannot be traced")
    factors = x.flatten() if axis is None else x.transpose(_moved_first(x, axis))
    return functools.reduce(ops.multiply, factors)


def _moved_first(x: Value, axis: int) -> list[int]:
    return sorted(range(x.ndim), key=lambda other: other != axis % x.ndim)


def _dot(a: Signal, b: Signal) -> Signal:
    a, b = array(a), array(b)
    if a.ndim > 2 or b.ndim > 2:
        raise Unsupported("a product of arrays with more than two axes cannot be traced")
    return Traced(value_of(a) @ value_of(b)) if a.ndim and b.ndim else a * b


def _joined(op: Callable[..., Value]) -> Callable[..., Signal]:
    return lambda xs, axis=0: Traced(op([value_of(array(x)) for x in xs], axis))


def _hstack(xs: Signal) -> Signal:
    parts = [np.atleast_1d(array(x)) for x in xs]
    return np.concatenate(parts, axis=min(1, parts[0].ndim - 1))


def _clip(x: Signal, a_min: Signal = None, a_max: Signal = None) -> Signal:
    x = x if a_min is None else np.maximum(x, a_min)
    return x if a_max is None else np.minimum(x, a_max)


def _reshaping(function: Callable[..., Any]) -> Callable[..., Signal]:
    return lambda x, *args, **kw: x.reshape(function(np.empty(x.shape), *args, **kw).shape)


def _filled(fill: float) -> Callable[..., Signal]:
    def like(x: Signal, dtype: Any = float) -> Signal:
        return array([like(y) for y in x]) if is_ragged(x) else np.full(x.shape, fill, dtype)

    return like


def _norm(x: Signal, ord: int | None = None) -> Signal:
    if ord is None or (ord == 2 and x.ndim == 1):
        return np.sqrt(np.sum(x * x))
    raise Unsupported("only the Euclidean norm can be traced")


_SAME_IN_GRAPHC = "all any argmax argmin cumsum mean round sort std var"

_FUNCTIONS: dict[Any, Callable[..., Signal]] = {
    **{getattr(np, x): operator.attrgetter(x) for x in ("ndim", "shape", "size")},
    **{getattr(np, x): _lifted(getattr(ops, x)) for x in _SAME_IN_GRAPHC.split()},
    **{x: _reshaping(x) for x in (np.atleast_1d, np.expand_dims, np.ravel, np.reshape, np.squeeze)},
    **dict.fromkeys((np.max, np.amax), _reduction(ops.max, np.maximum)),
    **dict.fromkeys((np.min, np.amin), _reduction(ops.min, np.minimum)),
    np.append: lambda a, b: np.concatenate([np.ravel(array(a)), np.ravel(array(b))]),
    np.atleast_2d: lambda x: x if is_ragged(x) else _reshaping(np.atleast_2d)(x),
    np.broadcast_to: _lifted(ops.broadcast_to),
    np.clip: _clip,
    np.concatenate: _joined(ops.concat),
    np.copy: copied,
    np.diff: lambda x: x[..., 1:] - x[..., :-1],
    np.dot: _dot,
    np.hstack: _hstack,
    np.isclose: lambda a, b, rtol=1e-5, atol=1e-8: abs(a - b) <= atol + rtol * abs(b),
    np.linalg.norm: _norm,
    np.median: lambda x: np.sort(x.ravel())[(x.size - 1) // 2 : x.size // 2 + 1].mean(),
    np.ones_like: _filled(1),
    np.outer: lambda a, b: np.ravel(array(a))[:, None] * np.ravel(array(b)),
    np.partition: lambda x, kth: np.sort(x),
    np.prod: _reduction(_product, np.multiply),
    np.stack: _joined(ops.stack),
    np.sum: _reduction(ops.sum, np.add),
    np.transpose: Traced.transpose,
    np.vstack: lambda xs: np.concatenate([np.atleast_2d(array(x)) for x in xs]),
    np.where: lambda condition, a, b: _elementwise(np.where, condition, a, b),
    np.zeros_like: _filled(0),
}
