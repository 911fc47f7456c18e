"""Loops and branches that each example runs by itself. They nest, and gradients flow through.

Carries, inputs and results may be nested in tuples, lists and dicts, or be None. A function may be
traced more than once, until its carry's dtypes settle, so it should only compute.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphc.errors import InputError
from graphc.ir import arrays, example
from graphc.ir.leaves import as_node
from graphc.ir.node import Dim, Node, Type, is_float
from graphc.ir.rows import gather
from graphc.ops import astype, where
from graphc.ops.arguments import is_integer, listed
from graphc.ops.indexing import integers
from graphc.ops.shapes import reshaped
from graphc.tracing.blame import shape_error, trace_error
from graphc.tracing.dtypes import widest
from graphc.tracing.scopes import captured, region
from graphc.tracing.sizes import check_size, mismatch_remedy
from graphc.tracing.trees import leaves, leaves_like, rebuilt
from graphc.value import (
    Value,
    apply,
    asarray,
    derived,
    describe,
    is_number,
    node_in,
    owner,
    retyped,
    with_recipes,
)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `fn(carry, x) -> (carry, y)` along axis 0 of `xs`, fixed or ragged.

    Returns the last carry and the stacked ys. They are in the order of `xs`, also with `reverse`.
    """
    sequences = [asarray(x) for x in leaves(xs)]
    length = _shared_length("scan", sequences)

    def step(scope: Node, carry: Any) -> tuple[Any, Any]:
        result = fn(carry, _rows(scope, xs, sequences))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise shape_error(
                "the function given to `scan` must return a pair",
                "Return `(carry, y)`, with None for `y` if only the last carry matters",
            )
        return result[0], result[1]

    body = _trace_loop("scan", init, example.Carry, step)
    count = len(body.carries)
    header = [Value(as_node(length), owner(sequences))]
    operands = [*header, *body.carries, *body.next_carries, *body.extras]
    results = _close(example.Scan(count, bool(reverse)), body.scope, operands)
    return rebuilt(init, results[:count]), rebuilt(body.extra, results[count:])


def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: int | Value
) -> tuple[Any, Value]:
    """Repeat `carry = body(carry)` while `cond(carry)` holds, `max_steps` times at most.

    Returns the last carry and the number of steps. Each example stops by itself.
    """
    if not isinstance(max_steps, Value) and not (is_integer(max_steps) and max_steps >= 0):
        raise InputError(f"`max_steps` must be an int of 0 or more, not {max_steps!r}.")
    limit = _scalar(integers(max_steps, "`max_steps`"), "`max_steps`")

    def holds(carry: Any) -> Value:
        return _predicate(cond(carry), "the condition of `while_loop`")

    def step(scope: Node, carry: Any) -> tuple[Any, Any]:
        return body(carry), None

    def again(scope: Node, carry: Any) -> Value:
        return holds(carry) & (Value(scope, None) + 1 < limit)

    loop = _trace_loop("while_loop", init, example.Carry, step, again)
    start = holds(rebuilt(init, loop.initial))
    if isinstance(max_steps, Value) or max_steps == 0:
        start = start & (limit > 0)
    operands = [_inside(start), *loop.extras, *loop.carries, *loop.next_carries]
    *carries, steps = _close(example.While(), loop.scope, operands)
    return rebuilt(init, carries), steps


def fold(fn: Callable[[Any, Any], Any], xs: Any, children: Any, empty: Any) -> Any:
    """Run `fn(x, child_states) -> state` over a tree or DAG, and return every row's state.

    Row `i` of `children` lists earlier rows, or -1. `child_states` stacks their states, with
    `empty` for each -1.
    """
    table = integers(children, "`children`")
    count = table._node.shape[-1] if table.ndim == 2 else None
    if not isinstance(count, int):
        raise shape_error(
            f"`children` is {describe(table)}",
            "It needs a row for each node and a fixed number of columns, filled up with -1",
        )
    sequences = [asarray(x) for x in leaves(xs)]
    _shared_length("fold", [table, *sequences])

    def step(scope: Node, child_states: Any) -> tuple[Any, Any]:
        return fn(_rows(scope, xs, sequences), child_states), None

    body = _trace_loop("fold", empty, lambda position: example.Children(position, count), step)
    operands = [_inside(table), *body.carries, *body.next_carries]
    return rebuilt(empty, _close(example.Fold(), body.scope, operands))


def cond(pred: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`if_true()` for the examples where `pred` holds, and `if_false()` for the others.

    What is computed inside the branch not taken has no effect, not even a NaN gradient.
    """
    pred = _predicate(pred, "the condition of `cond`")
    first, second = _branch(pred, if_true), _branch(~pred, if_false)
    counterparts = leaves_like(first, second, "the result of `if_false`")
    pairs = list(zip(leaves(first), counterparts, strict=True))
    for pair in pairs:
        values = [asarray(x) for x in pair if not is_number(x)]
        if len({value._node.shape for value in values}) > 1:
            raise shape_error(
                f"the branches of `cond` give {listed(values)}", "Both must give the same shape"
            )
    return rebuilt(first, [where(pred, a, b) for a, b in pairs])


def _branch(taken: Value, fn: Callable[[], Any]) -> Any:
    """What `fn` returns, as it is seen from outside. Numbers and arrays stay as they are."""
    if not callable(fn):
        raise trace_error(
            "the branches of `cond` must be functions of no arguments",
            "Write `lambda: ...`, or choose between two values with `gx.where`",
        )
    with region("cond", counts=False) as scope:
        tree = fn()
        values = [_inside(leaf) for leaf in leaves(tree) if isinstance(leaf, Value)]
    results = iter(_close(example.Branch(), scope, [_inside(taken), *values]))
    return rebuilt(tree, [next(results) if isinstance(x, Value) else x for x in leaves(tree)])


class _Body(NamedTuple):
    scope: Node
    initial: list[Value]
    carries: list[Value]
    next_carries: list[Value]
    extra: Any
    """What a step gives beside its carry."""
    extras: list[Value]


def _trace_loop(
    call: str,
    init: Any,
    reader: Callable[[int], Callable[[Node, Node], Node]],
    step: Callable[[Node, Any], tuple[Any, Any]],
    after: Callable[[Node, Any], Value] | None = None,
) -> _Body:
    """Trace `step(scope, carry) -> (carry, extra)`, widening the carry until its types settle.

    `after(scope, next_carry)` replaces the extra, for what must see the carry in its settled types.
    """
    given = leaves(init)
    initial = [_inside(asarray(leaf)) for leaf in given]
    while True:
        with region(call, counts=True) as scope:
            carries = [_carry(reader(i), scope, start) for i, start in enumerate(initial)]
            carry, extra = step(scope, rebuilt(init, carries))
            returned = leaves_like(init, carry, f"the carry that a step of `{call}` returns")
            types = [
                _joined(call, start, new, may_grow=is_number(leaf) and not start.ndim)
                for leaf, start, new in zip(given, initial, returned, strict=True)
            ]
            if types == [start._node.type for start in initial]:
                news = [conformed(new, type_) for new, type_ in zip(returned, types, strict=True)]
                extra = after(scope, rebuilt(init, news)) if after else extra
                extras = [_inside(asarray(leaf)) for leaf in leaves(extra)]
                return _Body(scope, initial, carries, news, extra, extras)
        initial = [conformed(start, type_) for start, type_ in zip(initial, types, strict=True)]


def _carry(op: Callable[[Node, Node], Node], scope: Node, start: Value) -> Value:
    return derived(lambda x: Value(op(scope, x._node), x._model), start)


def _joined(call: str, start: Value, returned: Any, *, may_grow: bool) -> Type:
    """The type that holds a carry before a step and after it. A Python number fits any shape."""
    new = asarray(returned)
    if not may_grow and not is_number(returned) and new._node.shape != start._node.shape:
        raise shape_error(
            f"a step of `{call}` turns a carry of {describe(start)} into {describe(new)}",
            "A carry keeps its shape; start it in the shape that the steps give",
        )
    shape = new._node.shape if may_grow else start._node.shape
    return Type(widest([start._node.dtype, new._node.dtype]), shape)


def conformed(x: Any, type_: Type) -> Value:
    """`x`, cast and broadcast, inside the region being traced."""
    value = retyped(asarray(x), type_.dtype)
    return apply(lambda node: arrays.broadcast(node, type_.shape), value)


def _inside(value: Value) -> Value:
    return derived(lambda x: Value(captured(node_in(x, None)), x._model), value)


def _close(op: example.Control, scope: Node, operands: Sequence[Value]) -> list[Value]:
    model = owner(operands)
    results = example.results(op(scope, *(node_in(operand, model) for operand in operands)))
    for result in results:
        check_size(result.shape)
    values = [Value(result, model) for result in results]
    return with_recipes(values, lambda *new: _close(op, scope, new), *operands)


def _rows(scope: Node, xs: Any, sequences: Sequence[Value]) -> Any:
    return rebuilt(xs, [apply(lambda node: gather(node, scope), x) for x in sequences])


def _shared_length(call: str, sequences: Sequence[Value]) -> Dim:
    if not sequences or not all(x.ndim for x in sequences):
        raise shape_error(
            f"`{call}` cannot run along {listed(sequences) if sequences else 'nothing'}",
            "`xs` needs an axis; `gx.arange(n)` gives n steps",
        )
    first, *others = sequences
    for x in others:
        if x._node.shape[0] != first._node.shape[0]:
            remedy = mismatch_remedy(first._node.shape[0], x._node.shape[0])
            raise shape_error(f"`{call}` cannot run along both {listed([first, x])}", remedy)
    return first._node.shape[0]


def _scalar(value: Value, role: str) -> Value:
    if any(dim != 1 for dim in value._node.shape):
        raise shape_error(
            f"{role} is {describe(value)}, but must be one element",
            "Reduce it, as with `gx.any`, `gx.all` or `gx.max`; `gx.where` chooses by element",
        )
    return reshaped(value, ())


def _predicate(pred: Any, role: str) -> Value:
    value = asarray(pred)
    if is_float(value._node.dtype):
        raise shape_error(f"{role} is {describe(value)}, not a boolean", "Compare it: `x > 0`")
    return astype(_scalar(value, role), bool)
