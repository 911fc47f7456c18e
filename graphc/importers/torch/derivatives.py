"""Derivatives that a module takes inside `forward`, as graphc's own.

Export cannot follow autograd, so each backward pass is traced as one op. The transforms of
`torch.func` are put in terms of that op, and `vmap` is left to torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from graphc import ops
from graphc.derivatives import grad
from graphc.errors import TraceError
from graphc.importers.torch.examples import Site, Traced
from graphc.value import Value, derived, with_recipes

Tensors = Sequence[Tensor]
Positions = int | tuple[int, ...]

torch.library.define(
    "graphc::pull_back", "(Tensor[] ys, Tensor[] cotangents, Tensor[] xs) -> Tensor[]"
)
_pull_back = torch.ops.graphc.pull_back.default


def _vmapped(info: Any, dims: Any, ys: Tensors, cotangents: Tensors, xs: Tensors) -> Any:
    """An `x` that is mapped over takes one backward pass, and any other takes one for each row."""

    def rows(tensors: Tensors, dims: Sequence[int | None]) -> list[Tensor]:
        return [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(tensors, dims, strict=True)
        ]

    ys, cotangents = rows(ys, dims[0]), rows(cotangents, dims[1])

    def by_row(x: Tensor) -> Tensor:
        if not isinstance(info.batch_size, int):
            raise TraceError(
                "`vmap` runs over the examples or a ragged axis, and differentiates by something "
                "that they share. Take that derivative with `gx.grad` or `net.jacobian`."
            )
        pairs = zip(*map(torch.unbind, (*ys, *cotangents)), strict=True)
        return torch.stack([_pull_back(row[: len(ys)], row[len(ys) :], [x])[0] for row in pairs])

    found = [
        by_row(x) if dim is None else _pull_back(ys, cotangents, [x])[0]
        for x, dim in zip(xs, dims[2], strict=True)
    ]
    return found, [dim or 0 for dim in dims[2]]


torch.library.register_fake(_pull_back, lambda ys, _, xs: [x.new_empty(x.shape) for x in xs])
torch.library.register_vmap(_pull_back, _vmapped)


class InputsAsLeaves(TorchFunctionMode):
    """Lets a module say `x.requires_grad = True` of an input that has a gradient already."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_setter = func == Tensor.requires_grad.__set__  # type: ignore[attr-defined]
        return (Tensor.requires_grad_ if is_setter else func)(*args, **kwargs or {})


def autograd_grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Any,
    create_graph: bool,
    is_grads_batched: bool,
    **_: object,
) -> tuple[Tensor, ...]:
    given = [None] * len(outputs) if grad_outputs is None else pytree.tree_leaves(grad_outputs)
    cotangents = [torch.ones(()) if g is None else g for g in given]
    if is_grads_batched:
        rows = zip(*map(torch.unbind, cotangents), strict=True)
        found = map(
            torch.stack, zip(*(_pull_back(outputs, row, inputs) for row in rows), strict=True)
        )
    else:
        found = _pull_back(outputs, cotangents, inputs)
    return tuple(x if create_graph else x.detach() for x in found)


def _vjp(
    func: Callable[..., Any], *primals: Any, argnums: Positions | None = None, has_aux: bool = False
) -> Any:
    places = range(len(primals)) if argnums is None else pytree.tree_leaves(argnums)
    args = list(primals)
    for place in places:  # a copy, so that `func` cannot also reach it through a closure
        args[place] = pytree.tree_map(torch.clone, args[place])
    xs, layout = pytree.tree_flatten(
        args[argnums] if isinstance(argnums, int) else tuple(args[place] for place in places)
    )
    with torch.enable_grad():
        y, *aux = func(*args) if has_aux else [func(*args)]

    def backward(cotangents: Any, *_: object, **__: object) -> Any:
        return layout.unflatten(_pull_back(*map(pytree.tree_leaves, (y, cotangents)), xs))

    return y, backward, *aux


def _grad_and_value(
    func: Callable[..., Any], argnums: Positions, has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Any]:
    y, backward, *aux = _vjp(partial(func, **kwargs), *args, argnums=argnums, has_aux=has_aux)
    return backward(torch.ones(())), (y, *aux) if has_aux else y


def _jvp(
    func: Callable[..., Any],
    primals: Any,
    tangents: Any,
    argnums: Positions | None,
    *,
    strict: bool = False,
    has_aux: bool,
) -> Any:
    """A backward pass is linear in its cotangents, and its own backward pass is the forward one."""
    y, backward, *aux = _vjp(func, *primals, argnums=argnums, has_aux=has_aux)
    _, forward = _vjp(backward, pytree.tree_map(torch.zeros_like, y), argnums=0)
    return y, forward(tangents), *aux


TRANSFORMS: dict[str, Any] = {
    "_vjp_with_argnums": _vjp,
    "_jvp_with_argnums": _jvp,
    "grad_and_value_impl": _grad_and_value,
}
"""By name, the functions of torch's on which all of `torch.func`'s derivatives are built."""


def pull_back(site: Site, operands: Mapping[fx.Node, Traced]) -> list[Traced]:
    """Of a sum over the examples, only an example's own term depends on its `x`."""
    ys, cotangents, xs = ([operands[x] for x in cast(Any, nodes)] for nodes in site.node.args)
    for part in *(y for y in ys if y.share is None), *cotangents, *xs:
        if part.pooled_by:
            raise part.pooled_by.mixes()
    has_examples = {x: site.batch_axis(x.meta["val"]) is not None for x in operands}
    is_across = any(has_examples.values()) or any(y.pooled_by for y in ys)
    if is_across and not all(has_examples[x] for x in cast(Any, site.node.args[2])):
        raise site.mixes()
    terms = [y.value if y.share is None else y.share for y in ys]
    found = _pulled_back(len(ys), *terms, *(part.value for part in (*cotangents, *xs)))
    return [Traced(slope, x.inner) for slope, x in zip(found, xs, strict=True)]


def _pulled_back(count: int, *values: Value) -> list[Value]:
    """A cotangent may be computed from an `x`. This derivative holds it still, but no later one."""
    ys, cotangents, xs = values[:count], values[count : 2 * count], values[2 * count :]
    held = [derived(partial(Value, g._node, g._model)) for g in cotangents]
    total = sum(ops.sum(y * g) for y, g in zip(ys, held, strict=True))
    return with_recipes(grad(total, [*xs]), partial(_pulled_back, count), *values)
