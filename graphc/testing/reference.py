"""A user's `torch.nn.Module`, trained by `torch.optim` on `torch.nn.functional`'s losses."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphc.composition import Composition
from graphc.data.dataset import Examples, Field
from graphc.data.sampler import Steps
from graphc.driver.objective.ratios import ratio_of, rows_of
from graphc.errors import InputError
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ragged import Ragged
from graphc.testing import torch_losses
from graphc.testing.course import Course, Probe
from graphc.testing.torch_losses import Batch
from graphc.testing.torch_optimizers import stepper
from graphc.value import Value


class Reference:
    """A copy of the module that starts from the course's weights and optimizer."""

    def __init__(self, module: torch.nn.Module, course: Course) -> None:
        self._course, self._options = course, course.options
        model = course.net._model
        self._module = copy.deepcopy(module).to("cpu", getattr(torch, model.dtype)).train()
        named = dict(self._module.named_parameters(remove_duplicate=False))
        self._parameters = {name: x for name, x in named.items() if name in model.variables}
        trainable = {name for name, variable in model.variables.items() if model.learns(variable)}
        missing = trainable - self._parameters.keys()
        matched = set(self._parameters.values())  # one name is enough for a tied parameter
        extra = [name for name, x in named.items() if x not in matched]
        if missing or extra:
            raise InputError(
                "the reference must have the composition's parameter names, but it lacks "
                f"{sorted(missing)} and adds {sorted(extra)}."
            )
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(name in trainable)
        self._trained = {name: x for name, x in self._parameters.items() if name in trainable}
        self._distinct = {x: name for name, x in self._trained.items()}
        """Each trained parameter once, with one of its names."""
        self._custom_losses: dict[str, Any] = {}
        self._load_weights()

    def state_dict(self) -> dict[str, Array]:
        return {name: tensor.detach().numpy() for name, tensor in self._tensors().items()}

    def learn(self, steps: int, best: int | None = None) -> Array:
        """The loss of each of the course's first `steps` steps. It keeps the `best` so many."""
        net, losses, kept = self._course.net, [], None
        optimizers = [stepper(net.optimizer, net._model, n, x) for x, n in self._distinct.items()]
        for taken, step in enumerate(
            itertools.islice(self._course.steps(), steps), self._course.taken
        ):
            losses.append(self._backward(step, taken)[0])
            if (limit := self._options.get("max_grad_norm")) is not None:
                torch.nn.utils.clip_grad_norm_(list(self._distinct), limit)
            for take_step in optimizers:
                take_step(taken)
            self._clamp()
            if len(losses) == best:
                kept = copy.deepcopy(self._module.state_dict())
        if kept is not None:
            self._module.load_state_dict(kept)
        return np.array(losses)

    def probe(self, step: Steps) -> Probe:
        """From the weights that the course has now."""
        self._load_weights()
        loss, outputs = self._backward(step, self._course.taken)
        gradients = {
            name: (torch.zeros_like(x) if x.grad is None else x.grad).numpy()
            for name, x in self._trained.items()
        }
        nodes = {n: torch.cat(x) if isinstance(x, list) else x for n, x in outputs.items()}
        return Probe(loss, gradients, lambda: {n: x.detach().numpy() for n, x in nodes.items()})

    def _clamp(self) -> None:
        for parameter, name in self._distinct.items():
            if bounds := self._course.net._model.variables[name].bounds:
                parameter.data.clamp_(*(None if x is None else torch.tensor(x) for x in bounds))

    def _tensors(self) -> dict[str, Tensor]:
        tensors = self._parameters | dict(self._module.named_buffers())
        return {name: x for name, x in tensors.items() if name in self._course.net._model.variables}

    def _load_weights(self) -> None:
        for name, tensor in self._tensors().items():
            array = self._course.net._model.variables[name].array
            if array.shape != tensor.shape:
                raise InputError(
                    f"{name!r} has shape {tuple(tensor.shape)} in the reference, not {array.shape}."
                )
            tensor.data = torch.tensor(array, dtype=tensor.dtype)

    @torch.enable_grad()
    def _backward(self, step: Steps, taken: int) -> tuple[float, dict[str, Batch]]:
        data, query, objective = step.sampler.data, self._course.query, self._course.objective
        inputs = [field for field in query.schema.inputs.values() if field in data.fields]
        returned = self._module(*(_batch(data.pick(field, step.examples)) for field in inputs))
        if not isinstance(returned, Mapping):
            returned = {objective.names[0]: returned}
        outputs = {name: _unbound(value) for name, value in returned.items()}
        total = torch.zeros((), dtype=getattr(torch, query.graph.dtype))
        for name in objective.names:
            if name not in outputs:
                raise InputError(f"the reference must return a dict that has {name!r}.")
        reduction, count = self._options.get("reduction", "mean"), len(step.indices)
        for name, weight in objective.weights.items():
            elements = sum(example.sum() for example in outputs[name])
            if reduction == "rows" and self._is_ragged(name):
                elements = elements / max(1, sum(map(len, outputs[name])))
            elif reduction != "sum":
                elements = elements / count
            total = total + float(weight(taken) if callable(weight) else weight) * elements
        for field in query.schema.targets.values():
            targets = _batch(data.pick(field, step.examples))
            if isinstance(targets, list) and self._is_ragged(field.name):
                outputs[field.name] = _sequences(outputs[field.name], [len(x) for x in targets])
            total = total + self._loss(field, outputs[field.name], targets, reduction)
        self._module.zero_grad()
        if total.requires_grad:
            total.backward()  # type: ignore[no-untyped-call]
        return total.item(), outputs

    def _is_ragged(self, node: str) -> bool:
        return not all(isinstance(dim, int) for dim in self._course.net._model.nodes[node].shape)

    def _loss(self, field: Field, outputs: Batch, targets: Batch, reduction: str) -> Tensor:
        loss = self._options.get("loss", "mse")
        loss = loss[field.name] if isinstance(loss, Mapping) else loss
        if (known := torch_losses.find(loss)) is None:
            return self._custom_loss(field, loss, outputs, targets, reduction)
        if isinstance(outputs, Tensor) and isinstance(targets, Tensor):
            shape = self._course.net._model.nodes[field.name].shape
            outputs = _shaped(outputs, len(targets), shape)
        return known.of_minibatch(outputs, targets, reduction)

    def _custom_loss(
        self, field: Field, fn: Callable[..., Any], outputs: Batch, targets: Batch, reduction: str
    ) -> Tensor:
        """A loss that is written with graphc's ops, computed by a module of its own."""
        if field.name not in self._custom_losses:
            model, net = self._course.net._model, Composition(dtype=self._course.net.dtype)
            shape = [x if isinstance(x, int) else "rows" for x in model.nodes[field.name].shape]
            rows = () if field.axis == EXAMPLES else ("rows" if "rows" in shape else "own rows",)
            output = net.input("output", tuple(shape))
            target = net.input("target", (*rows, *field.shape), field.dtype)
            value, length = fn(output, target), rows_of(output._node) or rows_of(target._node)
            _, total, weight = ratio_of(None, value, length, by_rows=reduction == "rows")
            net.node("total", value if reduction == "sum" else Value(total, net._model))
            net.node("weight", Value(weight, net._model))
            net.outputs = ["total", "weight"]
            self._custom_losses[field.name] = net.to_torch()
        sums = {
            name: x.sum() for name, x in self._custom_losses[field.name](outputs, targets).items()
        }
        loss: Tensor = sums["total"] / (1 if reduction == "sum" else sums["weight"].item() or 1)
        return loss


def _batch(examples: Examples) -> Batch:
    if isinstance(examples, Ragged):
        return [torch.from_numpy(example) for example in examples]
    return torch.from_numpy(np.ascontiguousarray(examples))


def _unbound(value: Any) -> Batch:
    return value if isinstance(value, Tensor) and not value.is_nested else list(value)


def _sequences(outputs: Batch, lengths: list[int]) -> list[Tensor]:
    """A ragged result, which the module may give as a list or as flat rows."""
    if isinstance(outputs, list):
        return outputs
    if len(outputs) != sum(lengths):
        raise InputError("the reference must return a ragged node as a list of tensors.")
    return list(torch.split(outputs, lengths))


def _shaped(outputs: Tensor, count: int, shape: tuple[Any, ...]) -> Tensor:
    is_one_number = shape in ((), (1,)) and outputs.shape in ((count,), (count, 1))
    if is_one_number or outputs.shape == (count, *shape):
        return outputs.reshape(count, *shape)
    raise InputError(f"the reference returned {tuple(outputs.shape)}, not {(count, *shape)}.")
