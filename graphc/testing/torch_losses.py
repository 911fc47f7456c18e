"""The named losses and their options, computed by `torch.nn.functional` for a whole minibatch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphc.nn import losses

Batch = Tensor | list[Tensor]


def _nll(output: Tensor, target: Tensor, **options: Any) -> Tensor:
    weight, smoothing = options.get("weight", 1), options.get("label_smoothing", 0)
    if target.is_floating_point():
        terms: Tensor = -(weight * target * output).sum(-1)
    else:
        terms = functional.nll_loss(output, target, options.get("weight"), reduction="none")
    if smoothing:
        terms = (1 - smoothing) * terms - smoothing * (weight * output).mean(-1)
    return terms


_OF_ELEMENTS: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "sse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "binary_cross_entropy": functional.binary_cross_entropy,
    "binary_cross_entropy_with_logits": functional.binary_cross_entropy_with_logits,
    "poisson_nll": functional.poisson_nll_loss,
}
_OF_ROWS: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": partial(functional.cross_entropy, reduction="none"),
    "nll": _nll,
    "kl_div": lambda output, target: functional.kl_div(output, target, reduction="none").sum(-1),
}


class TorchLoss(NamedTuple):
    name: str
    options: dict[str, Any]

    def of_minibatch(self, outputs: Batch, targets: Batch, reduction: str) -> Tensor:
        if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
            totals, counts = self._sums(outputs, targets)
            if reduction != "sum":
                return totals.sum() / (counts.sum().item() or 1)
            is_lone = outputs.ndim == 1 + (self.name in _OF_ROWS)
            return (totals if is_lone else totals / torch.where(counts > 0, counts, 1)).sum()
        if self.name in _OF_ROWS and outputs[0].ndim == 1:  # an example's rows are its classes
            sums = [self._sums(x[None], y[None]) for x, y in zip(outputs, targets, strict=True)]
            totals, counts = map(torch.cat, zip(*sums, strict=True))
            return totals.sum() / (1 if reduction == "sum" else counts.sum().item() or 1)
        sums = [self._sums(*pair) for pair in zip(outputs, targets, strict=True)]
        if reduction == "rows":
            totals, counts = map(torch.cat, zip(*sums, strict=True))
            return totals.sum() / (counts.sum().item() or 1)
        divisors = [1 if self.name == "sse" else count.sum().item() or 1 for _, count in sums]
        total = torch.stack([x.sum() / n for (x, _), n in zip(sums, divisors, strict=True)]).sum()
        counted = sum(not len(count) or bool(count.any()) for _, count in sums)
        return total if reduction == "sum" else total / max(1, counted)

    def _sums(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each entry along axis 0, the sum of its terms, and what their mean divides by."""
        options = {
            name: torch.tensor(np.asarray(x), dtype=outputs.dtype) if "weight" in name else x
            for name, x in self.options.items()
            if x is not None
        }
        kept = ~(targets.isnan() & bool(options.pop("ignore_nan", False)))
        if "ignore_index" in options:
            kept &= targets != options.pop("ignore_index")
        targets, counts = torch.where(kept, targets, 0), kept.to(outputs.dtype)
        if self.name in _OF_ELEMENTS:
            known = torch.where(kept, outputs, 0)
            terms = _OF_ELEMENTS[self.name](known, targets, reduction="none", **options)
        else:
            if targets.ndim == outputs.ndim:
                counts, targets = counts.prod(-1), targets.flatten(0, -2)
            else:
                counts = counts * (options["weight"][targets.long()] if "weight" in options else 1)
                targets = targets.long().ravel()
            terms = _OF_ROWS[self.name](outputs.flatten(0, -2), targets, **options)
            terms = terms.reshape(outputs.shape[:-1])
            kept = kept.all(-1) if kept.ndim > terms.ndim else kept
        totals, counts = (x[..., None].flatten(1).sum(1) for x in (terms.where(kept, 0), counts))
        return totals, counts.sign() if self.name == "sse" else counts


def find(loss: Any) -> TorchLoss | None:
    """None for a user's own function."""
    if isinstance(loss, str):
        return TorchLoss(loss.lower(), {})
    function, options = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})
    return TorchLoss(function.__name__, options) if function in losses.BY_NAME.values() else None
