"""Torch's random ops in graphc's, and both with fixed draws, so that the two can be compared."""

from __future__ import annotations

import math
from collections.abc import Sequence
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


class FixedNoise(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives torch the draws that the rules above use at a site that fixes its noise."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        found, op = func(*args, **kwargs or {}), func.overloadpacket
        if op in (aten.rand, aten.rand_like):
            found.fill_(_UNIFORM)
        elif op in (aten.randn, aten.randn_like):
            found.fill_(_NORMAL)
        elif op in (aten.bernoulli, aten.bernoulli_):
            p = args[0] if func is aten.bernoulli.default else [*args, 0.5][1]
            found.copy_(torch.as_tensor(p > _UNIFORM))
        elif op is aten.native_dropout and args[2] is not False and args[1] < 1:
            found[1].fill_(1 - args[1] > _UNIFORM)
            found[0].copy_(args[0] * found[1] / (1 - args[1]))
        return found
