"""The loss and reduction that equal a composition's `loss_spec`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psyneulink as pnl
import torch

from graphc import ops
from graphc.composition import Composition
from graphc.driver.objective import LossFunction
from graphc.errors import InputError
from graphc.importers.psyneulink.components import Component
from graphc.ir.node import Array
from graphc.nn import losses
from graphc.value import Value


def summed_l1(output: Value, target: Value) -> Value:
    return ops.sum(ops.abs(output - target))


def summed_poisson_nll(output: Value, target: Value) -> Value:
    return losses.poisson_nll(output, target) * ops.length(output)


def summed_binary_cross_entropy(output: Value, target: Value) -> Value:
    return losses.binary_cross_entropy(output, target) * ops.length(output)


class Criterion(NamedTuple):
    loss: str | LossFunction
    reduction: str


_BY_SPEC = {
    pnl.Loss.MSE: Criterion("mse", "mean"),
    pnl.Loss.SSE: Criterion("sse", "sum"),
    pnl.Loss.L1: Criterion(summed_l1, "sum"),
    pnl.Loss.BINARY_CROSS_ENTROPY: Criterion("binary_cross_entropy", "mean"),
    pnl.Loss.CROSS_ENTROPY: Criterion("cross_entropy", "mean"),
    pnl.Loss.KL_DIV: Criterion("kl_div", "sum"),
    pnl.Loss.POISSON_NLL: Criterion(summed_poisson_nll, "sum"),
}
_SUMMED: list[LossFunction] = [summed_l1, summed_poisson_nll, summed_binary_cross_entropy]
_LOSSES: list[str | LossFunction] = [*losses.BY_NAME, *_SUMMED]
_KNOWN = [Criterion(loss, reduction) for loss in _LOSSES for reduction in ("mean", "sum")]


def loss_spec(comp: Component) -> Any:
    """Learning in PsyNeuLink's LLVM mode leaves the member's number in its place."""
    spec = comp.loss_spec
    return pnl.Loss(spec.item()) if isinstance(spec, np.ndarray) else spec


def is_always_zero(spec: Any) -> bool:
    """PsyNeuLink hands these an axis of length 1 as the axis of classes."""
    return spec is pnl.Loss.CROSS_ENTROPY or type(spec) is torch.nn.CrossEntropyLoss


def criterion(spec: Any, samples: Iterable[Component]) -> Criterion | None:
    """None if no loss equals `spec`. `samples` are the ports that may have targets."""
    if isinstance(spec, torch.nn.Module):
        return _recognize(spec, {np.size(port.defaults.value) for port in samples})
    return _BY_SPEC.get(spec)


def _recognize(module: torch.nn.Module, widths: set[int]) -> Criterion | None:
    """A module may run any code, so it is known by its values and not by its class."""
    probes = [list(_probes(module, width)) for width in widths]
    if not all(probes):
        return None
    fitting = (x for x in _KNOWN if all(probe.fits(x) for probe in itertools.chain(*probes)))
    return next(fitting, None)


class _Probe(NamedTuple):
    """A minibatch, and the loss that the module gives it."""

    outputs: Array
    targets: Array
    loss: float

    def fits(self, candidate: Criterion) -> bool:
        loss, reduction = candidate
        function = losses.BY_NAME[loss] if isinstance(loss, str) else loss
        net, data = Composition(dtype="float64"), {"output": self.outputs, "target": self.targets}
        try:
            net.node("loss", function(*(net.input(name, x.shape[1]) for name, x in data.items())))
            each = net.run(data, execution_mode="numpy")["loss"]
        except InputError:  # the probe lies outside this loss's domain
            return False
        total = each.sum() if reduction == "sum" else each.mean()
        return math.isclose(total, self.loss, rel_tol=1e-10)


def _probes(module: torch.nn.Module, width: int) -> Iterator[_Probe]:
    """Outputs as probabilities, and as logits of two sizes, wherever the module accepts them."""
    rng = np.random.default_rng(0)
    for examples, low, high in ((2, 0, 1), (3, 0, 1), (5, -3, 3), (7, -100, 100)):
        outputs = rng.uniform(low, high, (examples, width))
        targets = rng.dirichlet(np.ones(max(width, 2)), examples)[:, :width]
        shape = (examples, width) if is_always_zero(module) else (examples, 1, width)
        try:
            loss = float(module(*(torch.tensor(x).reshape(shape) for x in (outputs, targets))))
        except (RuntimeError, ValueError):
            continue
        if math.isfinite(loss):
            yield _Probe(outputs, targets, loss)
