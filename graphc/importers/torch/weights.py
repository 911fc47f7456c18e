"""A module's parameters and buffers as a composition's, under the same names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from graphc import ops
from graphc.composition import Composition
from graphc.errors import TraceError
from graphc.importers.torch.complex_numbers import Complex
from graphc.importers.torch.original import Original
from graphc.importers.torch.watcher import storage
from graphc.ir.example import Carry
from graphc.nn import BatchNorm
from graphc.ops.reductions import count
from graphc.tracing.scopes import region
from graphc.value import Value, asarray

PLAIN_AVERAGE = -1.0
"""Stands in a trace for a batch norm's `momentum=None`."""


class _BatchNormOf(BatchNorm):
    """Batch norm with weights and statistics that the composition has already."""

    def build(self) -> None:
        self.num_batches_tracked = self._uncounted = asarray(0)

    def _store(self, changes: dict[Value, Value]) -> None:
        super()._store({old: new for old, new in changes.items() if old is not self._uncounted})


class Weights:
    def __init__(self, net: Composition, original: Original, changed: Mapping[str, str]) -> None:
        """`changed` names the buffers that the module's `forward` assigns to, with the lines."""
        self._net = net
        self._original = original
        tensors = original.weights
        self.values: dict[str, Value] = {}
        self._names: dict[Value, str] = {}
        first_names: dict[Tensor, str] = {}
        for name, tensor in tensors.items():
            first_names.setdefault(tensor, name)
        self._awaiting_update = {
            first_names[tensors[x]] if x in tensors else x: changed[x] for x in changed
        }
        for name, tensor in tensors.items():
            first = first_names[tensor]
            if name != first:  # tied weights are one variable with two names
                net._builder.register(name, net._model.variables[first])
                self.values[name] = self.values[first]
            elif name in self._awaiting_update:
                self.values[name] = net._builder.state(name, tensor, resets=False)
            else:
                self.values[name] = net.parameter(name, tensor, trainable=tensor.requires_grad)
            self._names[self.values[name]] = first

    def constant(self, tensor: Tensor) -> Value:
        """What a trace takes for a constant may be a weight, or a view of one, held elsewhere."""
        if tensor.is_complex():
            return cast(Value, Complex(self.constant(tensor.real), self.constant(tensor.imag)))
        for name, weight in self._original.weights.items():
            if storage(weight) is not storage(tensor) or weight.dtype != tensor.dtype:
                continue
            places = torch.full((weight.untyped_storage().nbytes() // weight.itemsize,), -1)
            _laid_like(weight, places).copy_(torch.arange(weight.numel()).view(weight.shape))
            picked, value = _laid_like(tensor, places), self.values[name]
            if (picked >= 0).all():
                if not picked.equal(_laid_like(weight, places)):
                    value = value.reshape(-1)[picked.numpy()]
                # Export detaches a parameter, but then the module does not hold the result.
                is_detached = not tensor.requires_grad and tensor in self._original.snapshot.tensors
                return ops.stop_gradient(value) if is_detached else value
        return asarray(tensor)  # type: ignore[arg-type]

    def batch_norm(
        self,
        size: int,
        affine: tuple[Value | None, Value | None],
        running: tuple[Value, Value] | None,
        momentum: float,
        eps: float,
    ) -> BatchNorm:
        rate = None if momentum == PLAIN_AVERAGE else momentum
        layer = _BatchNormOf(size, eps, rate, track_running_stats=running is not None)
        self._net.add(f"batch norm {len(self._net._builder.layers)}", layer)
        layer.weight, layer.bias = affine
        if running is not None:
            layer.running_mean, layer.running_var = running
            for counter in self._counters(running):
                layer.num_batches_tracked = counter
        return layer

    def track(self, running: tuple[Value, Value], x: Value, momentum: float) -> None:
        """Moves a batch norm's statistics towards those of each example's `x`, one by one."""
        axes = range(x.ndim - 1)
        moments = ops.mean(x, axes), ops.var(x, axes, ddof=1)
        moves = ops.training() & (count(x, axes) > 1)
        states = tuple(state._node.operands[0] for state in (*running, *self._counters(running)))
        with region("update", counts=False) as scope:
            olds = [Value(Carry(i)(scope, state), x._model) for i, state in enumerate(states)]
            counts = [n + ops.training() for n in olds[2:]]
            rate = 1 / counts[0] if momentum == PLAIN_AVERAGE else momentum
            pairs = zip(olds, moments, strict=False)
            news = [ops.where(moves, old + rate * (own - old), old) for old, own in pairs]
        self._net._builder.record(states, [*news, *counts], scope)

    def _counters(self, running: tuple[Value, Value]) -> list[Value]:
        """The count of batches beside these statistics, if any. All are now taken as updated."""
        if not all(value in self._names for value in running):
            raise TraceError(
                "a batch norm's running statistics are not in the module's `state_dict`. "
                "Register them as buffers."
            )
        mean, variance = (self._names[value] for value in running)
        counter = mean.removesuffix("running_mean") + "num_batches_tracked"
        for name in mean, variance, counter:
            self._awaiting_update.pop(name, None)
        return [self.values[counter]] if counter in self.values else []

    def require_updated(self) -> None:
        if self._awaiting_update:
            names, line = sorted(self._awaiting_update), next(iter(self._awaiting_update.values()))
            raise TraceError(
                f"{line}the module changes {names} as it runs, which only batch norm may do. Keep "
                "such memory in `net.state`, and change it with `net.update`."
            )


def _laid_like(tensor: Tensor, memory: Tensor) -> Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
