"""Sums and means over the examples, from which a module computes its loss or takes a derivative.

What is computed from them is one value for the whole minibatch. It may be a scalar result, but may
not meet an example's values again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx

from graphc import ops
from graphc.importers.torch.examples import Site, Traced, open_axes, value_dtype
from graphc.importers.torch.formulas import evaluate
from graphc.importers.torch.pointwise import POINTWISE
from graphc.ir.example import Pool
from graphc.value import Value, apply, asarray

_TAKE_NUMBERS = {*POINTWISE, "full", "scalar_tensor"}
_ADDITIVE = """_to_copy _unsafe_view add alias cat clone expand mean neg permute select slice
squeeze sub sum unsqueeze view"""


def is_total(site: Site, operands: Mapping[fx.Node, Traced]) -> bool:
    """Whether the op's result is the whole minibatch's."""
    if site.lengths:
        return False
    is_one = isinstance(site.node.meta["val"], Tensor) and not open_axes(site.result)
    has_examples = any(open_axes(x.meta["val"]) for x in operands)
    if origin := _origin(operands):
        if has_examples or not is_one:
            raise origin.mixes()
        return True
    if has_examples:
        is_plain = not any(x.counts_examples for x in operands.values())
        return is_one and is_plain and site.name in ("sum", "mean")
    return is_one and site.name in _TAKE_NUMBERS and len(operands) < len(site.node.all_input_nodes)


def total(
    site: Site, operands: Mapping[fx.Node, Traced], call: Callable[[Mapping[fx.Node, Any]], Any]
) -> Traced:
    """`call` applies the op's rule to these values of its arguments."""
    values: dict[fx.Node, Any] = {x: traced.value for x, traced in operands.items()}
    count, share = _pooled(1), None
    if any(open_axes(x.meta["val"]) for x in operands):
        own = call(values)
        value, share = (_pooled(own), own) if site.name == "sum" else (_pooled(own) / count, None)
    else:
        for number in set(site.node.all_input_nodes) - operands.keys():
            formula = number.meta["val"].node.expr
            values[number] = evaluate(formula, dict.fromkeys(formula.free_symbols, count))
        value = call(values)
        if _is_affine(site, operands):
            share = call(values | {x: it.share for x, it in operands.items() if it.pooled_by})
    value = ops.astype(value, value_dtype(site.result.dtype))
    return Traced(value, pooled_by=_origin(operands) or site, share=share)


def _pooled(x: Value | int) -> Value:
    """In floats, since a pooled integer is taken for the rows of a batch norm."""
    return apply(Pool(), ops.astype(asarray(x), "float"))


def _origin(operands: Mapping[fx.Node, Traced]) -> Site | None:
    return next((x.pooled_by for x in operands.values() if x.pooled_by), None)


def _is_affine(site: Site, operands: Mapping[fx.Node, Traced]) -> bool:
    """Whether the result is still a sum over the examples, plus something that they share."""
    sums = [x for x, traced in operands.items() if traced.pooled_by]
    takes_numbers = len(operands) < len(site.node.all_input_nodes)
    if takes_numbers or any(operands[x].share is None for x in sums):
        return False
    places = [place for place, x in enumerate(site.node.args) if x in sums]
    if site.name == "div":
        return places == [0] and not site.node.kwargs
    return len(places) == 1 if site.name == "mul" else site.name in _ADDITIVE.split()
