"""Symbolic values, and the one way in which ops combine them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

import graphc  # for `graphc.ops`, which is built on this module
from graphc.coercion import as_array
from graphc.errors import InputError
from graphc.ir.leaves import constant, numpy_dtype
from graphc.ir.node import Array, DType, Node, is_float
from graphc.ir.printer import SHORT_DTYPES
from graphc.model import Model
from graphc.tracing.blame import shape_error, trace_error, users_line
from graphc.tracing.dtypes import KINDS, converted, widest
from graphc.tracing.noise import numbered
from graphc.tracing.scopes import Level, captured, open_levels, reopened
from graphc.tracing.sizes import Axis, check_size, check_size_of, format_shape, public_shape

ValueLike: TypeAlias = "Value | Array | np.generic | float | Sequence[Any]"
Axes: TypeAlias = int | Sequence[int] | None

_OPS_OF_UFUNCS = {
    "absolute": "abs",
    "remainder": "mod",
    "rint": "round",
    "greater": "less",
    "greater_equal": "less_equal",
}


def _operator(name: str, *, reflected: bool = False) -> Callable[[Value, ValueLike], Value]:
    def method(self: Value, other: ValueLike) -> Value:
        op: Callable[..., Value] = getattr(graphc.ops, name)
        return op(other, self) if reflected else op(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Value, ValueLike], Value], ...]:
    return _operator(name), _operator(name, reflected=True)


def _method(name: str) -> Callable[..., Value]:
    def method(self: Value, *args: Any, **kwargs: Any) -> Value:
        op: Callable[..., Value] = getattr(graphc.ops, name)
        return op(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`gx.{name}` of this value."
    return method


class Value:
    """An array that the graph will compute for one example. It behaves as NumPy's arrays do."""

    __slots__ = ("_model", "_node", "_recipe", "_was_read")

    def __init__(self, node: Node, model: Model | None) -> None:
        self._node = node
        self._model = model
        """None until it meets a value of some composition, as for `gx.zeros` and noise."""
        self._recipe: Recipe | None = None
        self._was_read = False

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each fixed axis and the name of each ragged one."""
        return public_shape(self._node.shape)

    @property
    def ndim(self) -> int:
        return self._node.rank

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._node.dtype == "float" and self._model:
            return np.dtype(self._model.dtype)
        return numpy_dtype(self._node.dtype)

    @property
    def T(self) -> Value:
        return graphc.ops.transpose(self)

    @property
    def at(self) -> graphc.ops.At:
        """`x.at[index].add(values)` and `x.at[index].set(values)` give a changed copy."""
        return graphc.ops.At(self)

    def reshape(self, *shape: Any) -> Value:
        return graphc.ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Value:
        return graphc.ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Value:
        return self.reshape(-1)

    astype = _method("astype")
    clip = _method("clip")
    round = __round__ = _method("round")
    squeeze = _method("squeeze")
    sum = _method("sum")
    mean = _method("mean")
    var = _method("var")
    std = _method("std")
    cumsum = _method("cumsum")
    argsort = _method("argsort")
    max = _method("max")
    min = _method("min")
    argmax = _method("argmax")
    argmin = _method("argmin")
    any = _method("any")
    all = _method("all")

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __neg__ = _method("negative")
    __invert__ = _method("invert")
    __abs__ = _method("abs")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return graphc.ops.equal(self, other) if _is_comparable(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return graphc.ops.not_equal(self, other) if _is_comparable(other) else NotImplemented

    def __pos__(self) -> Value:
        return self

    def __getitem__(self, key: Any) -> Value:
        return graphc.ops.getitem(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise trace_error(
            "a value cannot be changed in place",
            "Make a copy with `x.at[index].set(new)`, `gx.where` or `gx.concat`",
        )

    def __len__(self) -> int:
        return self._rows("`len` cannot measure it", "Use `gx.length(x)`")

    def __iter__(self) -> Iterator[Value]:
        rows = self._rows("Python cannot loop over it", "Use `gx.scan(fn, init, xs)`")
        return (self[row] for row in range(rows))

    def _rows(self, problem: str, remedy: str) -> int:
        if not self.ndim:
            raise shape_error(f"{describe(self)} has no axis, so {problem}", "Use it as it is")
        if isinstance(rows := self._node.shape[0], Node):
            raise trace_error(
                f"the length of {describe(self)} differs between examples, so {problem}", remedy
            )
        return rows

    def __bool__(self) -> NoReturn:
        raise trace_error(
            f"{describe(self)} is not known while composing, so Python cannot branch on it",
            "Use `gx.cond` or `gx.where` for `if`, `gx.while_loop` for `while`, "
            "and `&`, `|` and `~` for `and`, `or` and `not`",
        )

    def __index__(self) -> NoReturn:
        raise trace_error(
            f"{describe(self)} is not known while composing, so it is no Python number",
            "Use `gx.scan` or `gx.while_loop` to loop, `gx.astype` to convert, "
            "and `gx.asarray(table)[i]` to index an array",
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise trace_error(
            f"{describe(self)} is not known while composing, so NumPy cannot read it",
            "Use graphc's ops, such as `gx.sum(x)` and `gx.asarray(table)[i]`; "
            "`net.run` gives the numbers",
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy calls this for `np.exp(x)`, and for an operator with an array on its left."""
        name = _OPS_OF_UFUNCS.get(ufunc.__name__, ufunc.__name__)
        if ufunc in (np.greater, np.greater_equal):
            operands = operands[::-1]
        if method != "__call__" or options or not hasattr(graphc.ops, name):
            self.__array__()
        return getattr(graphc.ops, name)(*operands)

    def __array_function__(self, function: Any, *arguments: Any) -> Any:
        if function not in (np.shape, np.ndim):
            self.__array__()
        return getattr(self, function.__name__)

    def __repr__(self) -> str:
        return f"Value({describe(self)})"


def describe(value: Value) -> str:
    """Its type as errors show it: `f32[words, 8]`."""
    is_open = value._node.dtype == "float" and value._model is None
    dtype = "float" if is_open else SHORT_DTYPES[value.dtype.name]
    return dtype + format_shape(value._node.shape)


def is_number(x: object) -> bool:
    return isinstance(x, int | float)


def _is_comparable(x: object) -> bool:
    return x is not None and type(x) is not str


def _holds_values(x: object) -> bool:
    return isinstance(x, list | tuple) and any(
        isinstance(item, Value) or _holds_values(item) for item in x
    )


def asarray(x: ValueLike) -> Value:
    """A number, an array or a list of values as a `Value`. Arrays are copied."""
    if isinstance(x, Value):
        return x
    if isinstance(x, Axis):
        return Value(x._size, None)
    if isinstance(x, list | tuple) and _holds_values(x):
        return graphc.ops.stack(x)
    if isinstance(x, int) and not -(2**63) <= x < 2**63:
        x = float(x)
    try:
        array = as_array(x, "an operand")
    except InputError as error:
        remedy = "Ops take values, real numbers and rectangular arrays of them"
        raise shape_error(str(error).rstrip("."), remedy) from None
    check_size(array.shape)
    return Value(constant(array, KINDS[array.dtype.kind]), None)


def owner(values: Iterable[Value], model: Model | None = None) -> Model | None:
    """The one composition that the values belong to, if any does."""
    for value in values:
        if model and value._model and value._model is not model:
            raise trace_error(
                "values of two compositions are mixed",
                "Nest one in the other with `net.add(name, other)`, and call what that returns",
            )
        model = model or value._model
    return model


def node_in(value: Value, model: Model | None) -> Node:
    """The value's node as a part of `model`'s graph."""
    owner([value], model)
    value._was_read = True
    return numbered(value._node, model) if model and not value._model else value._node


class Recipe(NamedTuple):
    """How a value was computed from others. Nodes cannot say, since equal values share one."""

    make: Callable[..., Value]
    sources: tuple[Value, ...]
    levels: tuple[Level, ...]

    def follow(self, sources: Sequence[Value]) -> Value:
        """The same computation on other sources, in the regions where it was traced."""
        with reopened(self.levels):
            return self.make(*sources)


def with_recipes(
    values: list[Value], make: Callable[..., Sequence[Value]], *sources: Value
) -> list[Value]:
    """Note that `values` are what `make(*sources)` gives."""
    latest = lru_cache(1)(make)  # one call serves all of the values

    def one(position: int, *sources: Value) -> Value:
        return latest(*sources)[position]

    for position, value in enumerate(values):
        value._recipe = Recipe(partial(one, position), sources, open_levels())
    return values


def derived(make: Callable[..., Value], *sources: Value) -> Value:
    """`make(*sources)`, a new value, with that as its recipe."""
    value = make(*sources)
    value._recipe = Recipe(partial(derived, make), sources, open_levels())
    return value


def apply(build: Callable[..., Node], *values: Value) -> Value:
    """Record an op in the region being traced. `build` gets each value's node."""
    model = owner(values)
    node = build(*(captured(node_in(value, model)) for value in values))
    check_size_of(node)
    node.site = users_line()
    result = Value(node, model)
    result._recipe = Recipe(partial(apply, build), values, open_levels())
    return result


def retyped(value: Value, dtype: DType) -> Value:
    return value if value._node.dtype == dtype else apply(lambda x: converted(x, dtype), value)


def promoted(*operands: ValueLike, at_least: DType = "bool") -> list[Value]:
    """The operands in one dtype. A Python number takes the precision of the floats beside it."""
    values = [asarray(x) for x in operands]
    firm = [v._node.dtype for x, v in zip(operands, values, strict=True) if not is_number(x)]
    dtype = widest(["bool", *firm])
    if not is_float(dtype):
        dtype = widest([at_least, *(value._node.dtype for value in values)])
    return [
        Value(constant(x, dtype), None) if is_number(x) else retyped(value, dtype)
        for x, value in zip(operands, values, strict=True)
    ]
