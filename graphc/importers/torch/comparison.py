"""Compares an import with its module: results, gradients and buffers, over several calls.

Weights are moved first, since zeros hide faults, and so that a weight that was taken for a
constant shows. A difference counts only if rounding cannot explain it, and if it comes again.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphc.errors import InputError, TraceError
from graphc.importers.torch.capture import Trace
from graphc.importers.torch.noise import FixedNoise
from graphc.importers.torch.original import Original
from graphc.importers.torch.sampling import Sizes
from graphc.importers.torch.translation import Layout, Translation
from graphc.ir.leaves import EXAMPLES

Tensors = dict[str, Tensor]
_SIZES = (3, 1, 4)
_NUDGES = 8
_UNTRACED = (
    "The module does something that its trace does not show, such as branching on the number of "
    "examples or of calls, or changing a gradient. Import its parts one by one to find where."
)
_NARROWED = (
    "The module computes partly in float64, and its import all in float32. Import "
    "`module.double()`, with float64 examples."
)


class Comparison:
    def __init__(self, translation: Translation, original: Original, trace: Trace) -> None:
        """The noise of the translation must be fixed."""
        net, self._layouts = translation
        self._original, self._trace = original, trace
        self._twin = net.to_torch().to(original.batch.device)
        self._pools = bool(net._builder.layers)  # batch norms, which cannot learn from one example
        dtypes = {x.dtype for x in trace.fakes()}
        is_double = net.dtype == "float64" and torch.float32 not in dtypes
        self._is_narrowed = net.dtype == "float32" and torch.float64 in dtypes
        self._precision = torch.float64 if is_double else torch.float32

    def require_same(self) -> None:
        """For a module without ragged inputs, on various numbers of examples."""
        counts = [*_SIZES, *sorted(self._trace.unusual_sizes)]
        calls: list[Sizes] = [
            {} if self._original.batch.is_single else {EXAMPLES: n} for n in counts
        ]
        if difference := self.difference(calls):
            raise self.refusal(difference)

    def difference(self, calls: Sequence[Sizes]) -> str | None:
        """The first that shows in a series of calls with inputs of these sizes, in words."""
        for training in (True, False):
            own = [x for x in calls if not (training and self._pools and x.get(EXAMPLES) == 1)]
            self._twin.train(training)
            first, second = (
                _Trial(self._original, self._layouts, self._twin, self._precision, i)
                for i in (0, 1)
            )
            if (difference := first.first_difference(own)) and second.first_difference(own):
                return difference
        return None

    def refusal(self, difference: str) -> TraceError:
        return TraceError(
            f"the import of {type(self._original.module).__name__} is not what the module "
            f"computes: {difference}. {_NARROWED if self._is_narrowed else _UNTRACED}"
        )


def _described(sizes: Sizes) -> str:
    parts = [f"{n} examples" if x == EXAMPLES else f"{n} rows of {x!r}" for x, n in sizes.items()]
    return " and ".join(parts) or "one example"


class _Trial:
    """A series of calls of both, on random weights and examples near the user's."""

    def __init__(
        self,
        original: Original,
        layouts: Mapping[str, Layout],
        twin: nn.Module,
        precision: torch.dtype,
        seed: int,
    ) -> None:
        self._original, self._layouts, self._twin = original, layouts, twin
        self._generator = torch.Generator().manual_seed(seed)
        self._rounding = math.sqrt(torch.finfo(precision).eps) / 4
        """Far above one rounding, and far below any fault: 1e-4 in float32."""

    def first_difference(self, calls: Iterable[Sizes]) -> str | None:
        training = self._twin.training
        self._original.reset(training=training)
        for call, sizes in enumerate(calls):
            if training or not call:
                self._move_weights()
            examples = self._original.sampler.random(sizes, self._generator)
            if (difference := self._difference(examples)) is not None:
                mode = "training" if training else "evaluation"
                return f"in {mode} mode, on call {call + 1}, with {_described(sizes)}, {difference}"
        return None

    def _normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    def _move_weights(self) -> None:
        for weight in dict.fromkeys(self._original.weights.values()):
            if isinstance(weight, nn.Parameter) and weight.is_floating_point():
                x = weight.data
                steps = torch.where(x == 0, 0.2 * weight.requires_grad, x) * self._normal(x) / 8
                x.copy_(torch.where(x.isfinite(), x + steps, x))

    def _difference(self, examples: Tensors) -> str | None:
        weights = {name: x.detach().clone() for name, x in self._original.weights.items()}
        theirs = self._theirs(weights, examples)
        if not theirs:
            return None
        try:
            ours = self._ours(weights, examples)
        except InputError as error:
            return f"the import fails ({str(error).partition(': ')[2].rstrip('.')})"
        excess = {}
        for name, expected in theirs.items():
            if (gap := _gap(ours.get(name), expected)) > 4 * self._rounding * _largest(expected):
                excess[name] = gap
        # Ties, kinks and cancellation all show in how far a nudge moves the results of either.
        sides = [(self._ours, ours)]
        if excess and not any(_gaps(self._theirs(weights, examples), theirs).values()):
            sides.append((self._theirs, theirs))  # only if nothing but the nudge moves them
        learned = {k: x for k, x in weights.items() if self._original.weights[k].requires_grad}
        for call, before in sides * _NUDGES:
            if excess:
                moves = _gaps(call(weights | self._nudged(learned), self._nudged(examples)), before)
                excess = {name: x for name, x in excess.items() if x > 4 * moves.get(name, 0)}
        return next((f"{name} differs by {gap:.3g}" for name, gap in excess.items()), None)

    def _nudged(self, tensors: Tensors) -> Tensors:
        return {
            name: x * (1 + self._rounding * self._normal(x)) if x.is_floating_point() else x
            for name, x in tensors.items()
        }

    def _theirs(self, weights: Tensors, examples: Tensors) -> Tensors:
        """Empty if the module raises on these examples, and so has no result to match."""
        for name, x in self._original.weights.items():
            if not x.equal(weights[name]):  # a constant may be a view that cannot be written to
                x.data.copy_(weights[name])
        try:
            return self._outcome(self._call_module, self._original.weights, examples)
        except Exception:
            return {}

    def _call_module(self, examples: Tensors) -> Tensors:
        with FixedNoise():  # type: ignore[no-untyped-call]
            results, count = self._original(examples), len(next(iter(examples.values())))
        return results | {k: x.by_example(results[k], count) for k, x in self._layouts.items()}

    def _call_twin(self, examples: Tensors) -> Tensors:
        found = self._twin(**examples)
        return {name: torch.cat(x) if isinstance(x, list) else x for name, x in found.items()}

    def _ours(self, weights: Tensors, examples: Tensors) -> Tensors:
        self._twin.load_state_dict(weights)
        own = self._twin.state_dict(keep_vars=True)
        return self._outcome(self._call_twin, own, examples)

    def _outcome(self, call: Any, weights: Mapping[str, Tensor], examples: Tensors) -> Tensors:
        """All that one call gives or changes, by a description of it."""
        training = self._twin.training
        given = {
            name: x.clone().requires_grad_(x.is_floating_point()) for name, x in examples.items()
        }
        results = call(given)
        count = len(next(iter(examples.values())))  # a scalar result is given for each example
        results = {name: x if x.dim() else x.expand(count) for name, x in results.items()}
        found = {f"the result {name!r}": x for name, x in results.items()}
        for name, x in self._original.weights.items():
            if not isinstance(x, nn.Parameter):
                found[f"the buffer {name!r}"] = weights[name].clone()
        sources = {name: x for name, x in (given | dict(weights)).items() if x.requires_grad}
        if training:
            found |= {f"the gradient of {x!r}": g for x, g in _gradients(results, sources).items()}
        return {name: x.detach().to_dense().flatten().cpu().double() for name, x in found.items()}


def _gradients(results: Tensors, sources: Tensors) -> Tensors:
    """Those of a sum of the results in which each entry weighs differently, or NaN if infinite."""
    total, generator = torch.zeros((), requires_grad=True), torch.Generator().manual_seed(0)
    for name in sorted(results):
        flat = results[name].flatten()
        weights = torch.randn(len(flat), generator=generator, device="cpu")
        total = total + (flat * weights.to(flat.device)).sum()
    try:
        slopes = torch.autograd.grad(total, [*sources.values()], materialize_grads=True)
    except RuntimeError:  # torch has no derivative for some op, as for `//`, or nothing learns
        return {}
    unbounded = partial(torch.nan_to_num, nan=math.nan, posinf=math.nan, neginf=math.nan)
    return {name: unbounded(x.to_dense()) for name, x in zip(sources, slopes, strict=True)}


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max()) if len(x) else 0.0


def _gaps(found: Tensors, expected: Tensors) -> dict[str, float]:
    return {name: _gap(x, expected[name]) for name, x in found.items() if name in expected}


def _gap(found: Tensor | None, expected: Tensor) -> float:
    """The largest difference. Anything may stand for a NaN, but a NaN for nothing else."""
    if found is None or found.shape != expected.shape:
        return math.inf
    gaps = (found - expected).abs().nan_to_num(math.inf, math.inf)
    gaps = gaps[(found != expected) & ~expected.isnan()]
    return float(gaps.max()) if len(gaps) else 0.0
