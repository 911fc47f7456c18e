"""Torch's random ops in graphc's, and both with fixed draws, so that the two can be compared."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graphc import ops, random
from graphc.importers.torch.examples import Site
from graphc.ir.example import Pool
from graphc.value import Value, ValueLike, apply, asarray

aten = torch.ops.aten
_UNIFORM, _NORMAL = 0.0625, 0.75
"""The fixed draws. Dropout keeps everything, so its scale shows."""


def _is_shared(site: Site) -> bool:
    """A tensor without an axis of examples is drawn once for all, so their own draws are pooled."""
    return site.lengths is None and site.batch_axis(site.result) is None


def uniform(site: Site) -> Value:
    if site.fixes_noise:
        return ops.broadcast_to(_UNIFORM, site.shape)
    if _is_shared(site):
        return ops.minimum((1 + ops.erf(normal(site) / math.sqrt(2))) / 2, 1 - 2**-24)
    return random.uniform(site.shape)


def normal(site: Site) -> Value:
    if site.fixes_noise:
        return ops.broadcast_to(_NORMAL, site.shape)
    draws = random.normal(site.shape)
    if _is_shared(site):
        return apply(Pool(), draws) / ops.sqrt(apply(Pool(), asarray(1.0)))
    return draws


def bernoulli(site: Site, p: ValueLike) -> Value:
    if site.fixes_noise or _is_shared(site):
        return uniform(site) < p
    return random.bernoulli(p, site.shape)


def dropout(site: Site, x: Value, p: float, train: bool | None) -> list[Value]:
    if train is False or p == 0:
        return [x]
    return [x * ops.where(bernoulli(site, 1 - p), 1 / (1 - p) if p < 1 else 0.0, 0.0)]


def _normal_about(site: Site, mean: ValueLike = 0, std: ValueLike = 1, size: Any = None) -> Value:
    return ops.stop_gradient(normal(site) * std + mean)


def _integers(site: Site, *bounds: int) -> Value:
    low, high = (0, *bounds)[-2:]
    return low + ops.minimum(ops.astype(uniform(site) * (high - low), int), high - low - 1)


def _multinomial(site: Site, shares: Value, count: int, replacement: bool = False) -> Value:
    site.within_examples([-1])
    if count > 1 and not replacement:
        raise site.unsupported()
    ends = ops.cumsum(shares, -1)[..., None, :]
    return ops.sum(ends < (1 - uniform(site)[..., None]) * ends[..., -1, None], -1)


RANDOM: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda site, _: uniform(site)),
    **dict.fromkeys(("randn", "randn_like"), lambda site, _: normal(site)),
    "bernoulli": lambda site, x, p=None: bernoulli(site, x if p is None else p),
    "native_dropout": dropout,
    "normal": _normal_about,
    "normal_functional": lambda site, _, *args: _normal_about(site, *args),
    "uniform": lambda site, _, low=0, high=1: low + (high - low) * uniform(site),
    "exponential": lambda site, _, rate=1: -ops.log(1 - uniform(site)) / rate,
    "randint": lambda site, *args: _integers(site, *args[:-1]),
    "randint_like": lambda site, _, *bounds: _integers(site, *bounds),
    "multinomial": _multinomial,
}


def _fixed_integer(*bounds: int) -> int:
    low, high = (0, *bounds)[-2:]
    return low + int(_UNIFORM * (high - low))


def _fixed_choice(shares: torch.Tensor, *_: object) -> torch.Tensor:
    ends = shares.cumsum(-1)
    return (ends < (1 - _UNIFORM) * ends[..., -1:]).sum(-1, keepdim=True)


_FIXED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.rand, aten.rand_like), lambda _: _UNIFORM),
    **dict.fromkeys((aten.randn, aten.randn_like), lambda _: _NORMAL),
    aten.normal: lambda mean, std=1, size=None: mean + std * _NORMAL,
    aten.normal_: lambda _, mean=0, std=1: mean + std * _NORMAL,
    aten.uniform_: lambda _, low=0, high=1: low + (high - low) * _UNIFORM,
    aten.exponential_: lambda _, rate=1: -math.log(1 - _UNIFORM) / rate,
    aten.randint: lambda *args: _fixed_integer(*args[:-1]),
    aten.randint_like: lambda _, *bounds: _fixed_integer(*bounds),
    aten.multinomial: _fixed_choice,
}
"""What each random op then gives, from its arguments."""


class FixedNoise(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives torch the draws that the rules above use at a site that fixes its noise."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        found, op = func(*args, **kwargs or {}), func.overloadpacket
        if op in _FIXED:
            found.copy_(torch.as_tensor(_FIXED[op](*args), dtype=found.dtype))
        elif op in (aten.bernoulli, aten.bernoulli_):
            p = args[0] if func is aten.bernoulli.default else [*args, 0.5][1]
            found.copy_(torch.as_tensor(p > _UNIFORM))
        elif op is aten.native_dropout and args[2] is not False and args[1] < 1:
            found[1].fill_(1 - args[1] > _UNIFORM)
            found[0].copy_(args[0] * found[1] / (1 - args[1]))
        return found
