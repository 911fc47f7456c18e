"""Attention as graphc's own op, which is causal where the mask is certain to be.

That is so if the mask's entries follow from whether they lie below, on or above the diagonal. Such
a tensor is known by its *bands*: a tensor of those three entries.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from graphc import ops
from graphc.importers.torch.examples import Site
from graphc.value import Value

aten = torch.ops.aten
_COPIES = ("alias", "clone", "expand", "stop_gradient", "lift_fresh_copy", "repeat")
_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze")
_ABOVE = (-1, 0, 1)
"""Of each band's nearest entries: how far their column is beyond their row."""


def attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    """With dropout it does not come here, but is decomposed."""
    for operand in site.node.all_input_nodes:
        fake = operand.meta["val"]
        if isinstance(fake, Tensor) and site.batch_axis(fake) in (fake.dim() - 2, fake.dim() - 1):
            raise site.mixes()
    mask = [*site.node.args[3:], site.node.kwargs.get("attn_mask")][0]
    if isinstance(mask, fx.Node) and (bands := _bands(mask)) is not None:
        causal = [True, True, False] if bands.dtype == torch.bool else [0, 0, -math.inf]
        if bands.tolist() == causal:
            attn_mask, is_causal = None, True
    return ops.scaled_dot_product_attention(q, k, v, attn_mask, is_causal, scale)


def multi_head_attention(*args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Torch stores the scores if it may be asked for them. Here that part is traced apart."""
    forward: Callable[..., tuple[Tensor, Tensor | None]] = functional.multi_head_attention_forward
    call = inspect.signature(forward).bind(*args, **options)
    call.apply_defaults()
    given = call.arguments
    output, weights = forward(**given)
    if weights is not None and not (given["training"] and given["dropout_p"]):
        output, _ = forward(**given | {"need_weights": False, "is_causal": False})
    return output, weights


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _plane(node: Any) -> tuple[str, ...]:
    """The last two sizes, as text so that comparing them assumes nothing."""
    return tuple(map(str, (1, 1, *node.meta["val"].shape)[-2:]))


def _bands(node: fx.Node) -> Tensor | None:
    name, fake, args = _name(node), node.meta["val"], list[Any](node.args)
    if not isinstance(fake, Tensor):
        return None
    if name in ("full", "full_like", "scalar_tensor") and not isinstance(args[-1], fx.Node):
        return torch.full((3,), args[-1], dtype=fake.dtype)
    if "constant" in node.meta:
        return _bands_of_table(node.meta["constant"])
    if (
        name in ("lt", "le", "gt", "ge", "eq", "ne")
        and (found := _compared(name, *args)) is not None
    ):
        return found
    operands = {x: _bands(x) for x in node.all_input_nodes[: 1 if _is_move(name) else None]}
    if not operands or any(x is None for x in operands.values()):
        return None
    first: Any = next(iter(operands.values()))
    if _is_move(name):
        return first if len(first.unique()) == 1 else _moved(node, first)
    if name in ("tril", "triu") and "1" not in _plane(node):
        diagonal, above = [*args, 0][1], torch.tensor(_ABOVE)
        if diagonal in ((-1, 0) if name == "tril" else (0, 1)):
            return first.masked_fill(above > diagonal if name == "tril" else above < diagonal, 0)  # type: ignore[no-any-return]
    if name == "_to_copy":
        return first.to(fake.dtype)  # type: ignore[no-any-return]
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        op: Any = node.target
        return op(*fx.node.map_arg(args, operands.get), **node.kwargs)  # type: ignore[no-any-return]
    return None


def _is_move(name: str) -> bool:
    return name in (*_COPIES, *_RESHAPES, "slice", "permute")


def _moved(node: fx.Node, bands: Tensor) -> Tensor | None:
    name, rank, (source, *rest) = _name(node), node.meta["val"].dim(), list[Any](node.args)
    if name == "permute":
        last = [axis % rank - rank for axis in rest[0][-2:]]
        return bands if last == [-2, -1] else bands.flip(0) if last == [-1, -2] else None
    if name == "slice":
        is_corner = rest[1:2] in ([], [0], [None]) and rest[3:] in ([], [1])
        return bands if is_corner and "1" not in _plane(node) else None
    return bands if _plane(node) == _plane(source) else None


def _bands_of_table(table: Tensor) -> Tensor | None:
    if table.numel() == 1:
        return table.reshape(1).repeat(3).cpu()
    if table.dim() < 2 or min(table.shape[-2:]) < 2 or not table.numel():
        return None
    bands = table.reshape(-1, *table.shape[-2:])[0, [1, 0, 0], [0, 0, 1]]
    rows, columns = (torch.arange(n, device=table.device) for n in table.shape[-2:])
    return bands.cpu() if (table == bands[(columns - rows[:, None]).sign() + 1]).all() else None


def _compared(name: str, a: Any, b: Any) -> Tensor | None:
    """The bands of a comparison of the rows' numbers with the columns'."""
    if isinstance(a, fx.Node) and _name(a) == "sub" and b == 0 and not a.kwargs:
        a, b = a.args
    axes = [_counted_axis(x) for x in (a, b)]
    if axes not in ([-2, -1], [-1, -2]):
        return None
    first, second = (torch.tensor(_ABOVE) * (axis == -1) for axis in axes)
    return getattr(torch, name)(first, second)  # type: ignore[no-any-return]


def _counted_axis(node: Any) -> int | None:
    """-2 if the node is 0, 1, ... down a column, and -1 if it is so along a row."""
    if not isinstance(node, fx.Node) or not isinstance(node.meta["val"], Tensor):
        return None
    plane, size, source = _plane(node), str(node.meta["val"].numel()), node
    while _is_move(_name(source)) and str(source.all_input_nodes[0].meta["val"].numel()) == size:
        if "1" not in _plane(source):
            return None
        source = source.all_input_nodes[0]
    bounds: Sequence[Any] = source.args
    if _name(source) != "arange" or bounds[0] != 0 or bounds[2:] not in ((), (1,)):
        return None
    return {(size, "1"): -2, ("1", size): -1}.get((plane[0], plane[1])) if size != "1" else None
