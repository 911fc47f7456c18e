"""`jacobian`: a run whose results are the derivatives of one node."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from graphc.arguments import unknown
from graphc.composing.builder import variable_node
from graphc.data.dataset import Results
from graphc.data.reading import read_inputs
from graphc.derivatives.copies import require_no_copy
from graphc.driver import running
from graphc.driver.backends import Backend
from graphc.driver.cache import ModelCache
from graphc.driver.query import Query, query_for, shared_query
from graphc.errors import InputError
from graphc.ir.arrays import reshape, transpose
from graphc.ir.derivatives import Derivative
from graphc.ir.elementwise import stop_gradient
from graphc.ir.example import Named
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Placeholder, as_node
from graphc.ir.node import Node, Shape, is_float
from graphc.model import Model
from graphc.passes.frames import fixed, ragged
from graphc.tracing.sizes import check_size


def jacobians(
    cache: ModelCache,
    inputs: Any,
    node: str,
    names: tuple[str, ...],
    backend: Backend,
    options: running.RunOptions,
) -> Results:
    """By each of `names`, of the values that the next `run` would give `node`."""
    model = cache.model
    values = {**model.inputs, **model.nodes}
    if not isinstance(node, str) or node not in values:
        raise unknown("node", node, model.nodes)
    for name in names:
        if not isinstance(name, str) or not (name in values or name in model.variables):
            raise unknown("input, node or parameter", name, [*values, *model.variables])
    if not names:
        return {}
    query, shapes = cache.get((jacobians, node, names), lambda: _query(cache, node, names))
    data = query.schema.check(read_inputs(model, inputs), {})
    compiled, counter = running.compile_run(query, options.minibatch_size, backend), model.runs
    # A repeat leaves the states as they are.
    repeats = running.run(cache, query, compiled, data, options._replace(repeats=1))
    if options.seed is None:
        model.uncount_run(counter)
    results = {name: only for name, (only,) in repeats.items()}
    return {name: _restored(results, name, shapes[name]) for name in names}


def _query(cache: ModelCache, node: str, names: Sequence[str]) -> tuple[Query, dict[str, Shape]]:
    """With the shape of each Jacobian. A result has one ragged axis, so theirs are merged."""
    graph = query_for(cache, [node], update_state=True).graph
    ((_, y),) = graph.results
    read = walk([y])
    xs = [_variable(cache.model, name, read) for name in names]
    for name, value in zip((node, *names), (y, *xs), strict=True):
        if name in cache.model.nodes and value is not y:
            require_no_copy(name, value, [y], f"{node!r} cannot be differentiated by {name!r}")
        if not is_float(value.dtype):
            raise InputError(
                f"{name!r} is {value.dtype}, and a Jacobian is of floats, by floats. Name a float "
                "value, such as an embedding, with `net.node`."
            )
    results, shapes = {}, {}
    for position, name in enumerate(names):
        slopes = Derivative(position)(y, *xs)
        shapes[name] = shape = slopes.shape
        check_size(shape)
        if axes := ragged(shape):
            slopes = reshape(
                transpose(slopes, _ragged_first(shape)), [reduce(mul, axes), *fixed(shape)]
            )
        results[_label(name)] = slopes
        results |= {_label(name, i): as_node(shape[i]) for i in _ragged_first(shape)[: len(axes)]}
    return shared_query(graph._replace(results=tuple(results.items()))), shapes


def _variable(model: Model, name: str, read: Sequence[Node]) -> Node:
    """What `name` stands for among the nodes that are `read`."""
    if name in model.nodes:
        node = next((x for x in read if x.op == Named(name)), model.nodes[name])
        (given,) = node.operands
        if node not in read and given in read and isinstance(given.op, Constant | Placeholder):
            raise InputError(
                f"{name!r} names an input, a weight or a constant that is read without that name, "
                "so nothing depends on the node. Compute from what `net.node` returns, or "
                "differentiate by the input or the weight itself."
            )
        return node
    if name in model.inputs:
        return model.inputs[name]
    variable = model.variables[name]
    node = variable_node(model.variable_names()[variable][0], variable)
    # The graph reads states and frozen weights through a `stop_gradient`, which is for learning.
    is_shielded = not model.learns(variable) and stop_gradient(node) in read
    return stop_gradient(node) if is_shielded else node


def _label(name: str, axis: int | None = None) -> str:
    return f"{'' if axis is None else f'axis {axis} of '}the Jacobian by {name}"


def _ragged_first(shape: Shape) -> list[int]:
    return sorted(range(len(shape)), key=lambda axis: isinstance(shape[axis], int))


def _restored(results: Results, name: str, shape: Shape) -> Any:
    """An array; a `Ragged` if only the first axis is ragged; and otherwise a list by example."""
    slopes = results[_label(name)]
    if not ragged(shape[1:]):
        return slopes
    order = _ragged_first(shape)
    lengths = [results[_label(name, axis)] for axis in order[: len(ragged(shape))]]
    return [
        rows.reshape(*sizes, *fixed(shape)).transpose(np.argsort(order))
        for rows, *sizes in zip(slopes.to_list(), *lengths, strict=True)
    ]
