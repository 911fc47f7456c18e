"""`net.to_torch()`: a model as an ordinary batched `torch.nn.Module`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from graphc.errors import BackendError, TraceError
from graphc.model import Model, Variable
from graphc.torch.module.graphs import Graphs

__all__ = ["to_torch"]

_PRECISIONS = {torch.float32: "float32", torch.float64: "float64"}


def to_torch(model: Model, outputs: Sequence[str]) -> nn.Module:
    return CompositionModule(model, outputs)


class CompositionModule(nn.Module):
    """Takes a minibatch of each input, in order or by keyword, and returns a dict by node.

    Ragged values are lists of tensors. Weights are parameters and states are buffers, named as in
    the composition's `state_dict`. Every call updates the states, unless `update_state` is false.
    """

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        super().__init__()
        model.reveal()
        self.update_state = True
        self._graphs = Graphs(model, outputs)
        self._first_precision: str = model.dtype
        self._paths = {name: name.split(".") for name in model.variables}
        self._first_states: dict[str, Tensor] = {}
        updated = self._graphs.updated
        made: dict[Variable, Tensor] = {}
        for name, array in model.arrays().items():
            variable, tensor = model.variables[name], torch.tensor(array, device="cpu")
            is_state = variable.initial is not None or name in updated
            if not is_state and tensor.is_floating_point():
                tensor = nn.Parameter(tensor, model.learns(variable))
            self._place(name, made.setdefault(variable, tensor))
            if variable.initial is not None:
                self._first_states[name] = torch.tensor(variable.initial, device="cpu")
        self._prepare()

    def _place(self, name: str, tensor: Tensor) -> None:
        # Not `register_parameter`, which refuses a name such as "type" that modules already use.
        *path, last = self._paths[name]
        owner: Any = self
        for part in path:
            owner = owner._modules.setdefault(part, nn.Module())
        (owner._parameters if isinstance(tensor, nn.Parameter) else owner._buffers)[last] = tensor

    def _variables(self) -> dict[str, Tensor]:
        found = {}
        for name, (*path, last) in self._paths.items():
            owner: Any = self
            for part in path:
                owner = owner._modules[part]
            is_parameter = last in owner._parameters
            found[name] = owner._parameters[last] if is_parameter else owner._buffers[last]
        return found

    def _precision(self, variables: dict[str, Tensor]) -> str:
        for tensor in variables.values():
            if tensor.is_floating_point():
                if tensor.dtype not in _PRECISIONS:
                    raise BackendError(
                        f"graphc computes in float32 or float64, not {tensor.dtype}."
                    )
                return _PRECISIONS[tensor.dtype]
        return self._first_precision

    def _prepare(self) -> None:
        """Lower the graph ahead of time, which `torch.compile` could not trace."""
        for training in (True, False):
            with suppress(TraceError):  # it is raised again by a call in that mode
                self._graphs.forward(self._first_precision, training)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        moved = fn(torch.zeros(0, dtype=getattr(torch, self._first_precision)))
        self._first_precision = _PRECISIONS.get(moved.dtype, self._first_precision)
        self._prepare()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._prepare()

    def forward(self, /, *inputs: Any, **named: Any) -> dict[str, Any]:
        variables = self._variables()
        forward = self._graphs.forward(self._precision(variables), self.training)
        results, states = forward(variables, inputs, named)
        if self.update_state:
            for name, value in states.items():
                if name not in self._graphs.transient:
                    variables[name].copy_(value.detach())
        return results

    def reset_state(self) -> None:
        """Restore each state's first value. Batch norm's statistics stay."""
        variables = self._variables()
        for name, first in self._first_states.items():
            variables[name].copy_(first)

    def extra_repr(self) -> str:
        return f"inputs={self._graphs.inputs}, outputs={self._graphs.outputs}"
