"""A pipeline in which Python takes part, as one op that torch can differentiate to any order.

Each order's numbers come from torch's autograd, stage by stage. The graph that it goes through for
the next order comes from graphc's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from graphc.ir.graph import fresh_tag
from graphc.ir.leaves import Constant, Placeholder, placeholder
from graphc.ir.node import Node
from graphc.ir.program import Output, Program, placeholders
from graphc.passes import prepare
from graphc.passes.autodiff import pull_back
from graphc.torch.cotangents import Cotangents, active_nodes
from graphc.torch.devices import download, plain_settings
from graphc.torch.lowering import Host, copy_of
from graphc.torch.pipeline import Pipeline
from graphc.torch.sliding import find_convolutions
from graphc.torch.stages import Values, reverse_all

Places: TypeAlias = tuple[int, ...]


def prepared(roots: Sequence[Node]) -> list[Node]:
    """Ready for a pipeline. No result may be an argument, or a constant that later calls need."""
    program = Program({str(place): Output(root) for place, root in enumerate(roots)})
    results = find_convolutions(prepare(program, differentiate=False).roots)
    return [copy_of(x) if isinstance(x.op, Placeholder | Constant) else x for x in results]


def leaves_of(roots: Sequence[Node]) -> dict[str, Node]:
    """The placeholders that take tensors, by name."""
    return placeholders(roots, "variable") | placeholders(roots, "data")


class _Function:
    """Takes a tensor for each of `names`, and gives one for each of `roots`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._gradients: dict[tuple[Places, Places], _Gradient] = {}

    @cached_property
    def roots(self) -> Sequence[Node]:
        raise NotImplementedError

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.roots, compiled=False)

    @cached_property
    def leaves(self) -> dict[int, Node]:
        """By place, those of the arguments that the roots read."""
        read = leaves_of(self.roots)
        return {place: read[name] for place, name in enumerate(self.names) if name in read}

    def gradient(self, results: Places, arguments: Places) -> _Gradient:
        if (results, arguments) not in self._gradients:
            self._gradients[results, arguments] = _Gradient(self, results, arguments)
        return self._gradients[results, arguments]

    def run(self, call: _Call, tensors: Sequence[Tensor]) -> Values:
        values = self.pipeline.constants(call.device)
        values.update({leaf: tensors[place].detach() for place, leaf in self.leaves.items()})
        for key in self.pipeline.inputs:
            if isinstance(key, Host) and isinstance(op := key.node.op, Placeholder):
                is_size = op.role == "size"
                values[key] = call.sizes[op.name] if is_size else download(values[key.node])
        self.pipeline.run(values, call.device)
        return values

    def results(self, call: _Call, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        values = self.run(call, tensors)
        return tuple(values[root].detach() for root in self.roots)


class Staged(_Function):
    def __init__(self, names: Sequence[str], roots: Sequence[Node], pipeline: Pipeline) -> None:
        super().__init__(names)
        self.roots, self.pipeline = roots, pipeline

    def call(
        self, device: torch.device, sizes: Mapping[str, int], tensors: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        return _opaque(_Call(self, device, sizes), *tensors.values())


class _Gradient(_Function):
    """Takes a function's arguments, then the cotangents of some of its results.

    It gives the cotangents of the arguments at `places`: those asked for that a gradient reaches.
    """

    def __init__(self, function: _Function, results: Places, arguments: Places) -> None:
        super().__init__([*function.names, *(f"<cotangent {fresh_tag()}>" for _ in results)])
        self._function = function
        self._seeded = [function.roots[place] for place in results]
        asked = {place: leaf for place, leaf in function.leaves.items() if place in arguments}
        active = active_nodes(self._seeded, asked.values())
        self.places = {place: leaf for place, leaf in asked.items() if leaf in active}
        self._reverse = reverse_all(function.pipeline.stages, active)

    @cached_property
    def roots(self) -> Sequence[Node]:
        names = self.names[len(self._function.names) :]
        pairs = zip(self._seeded, names, strict=True)
        seeds = [(root, placeholder("variable", name, *root.type)) for root, name in pairs]
        return prepared(pull_back(seeds, list(self.places.values())))

    def results(self, call: _Call, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Runs the function again: under `vmap`, a forward pass has nowhere to keep its rounds."""
        values, cotangents = self._function.run(call, tensors), Cotangents()
        for root, seed in zip(self._seeded, tensors[len(self._function.names) :], strict=True):
            cotangents.add(root, seed.detach())
        self._reverse(values, cotangents, call.device)
        return tuple(cotangents.pop(leaf, values[leaf]) for leaf in self.places.values())


@dataclass(frozen=True)
class _Call:
    """All of a call but its tensors."""

    function: _Function
    device: torch.device
    sizes: Mapping[str, int]

    def gradient(self, results: Places, arguments: Places) -> tuple[_Call, Places]:
        """The call that pulls back from these results, and the arguments that it reaches."""
        function = self.function.gradient(results, arguments)
        return replace(self, function=function), tuple(function.places)

    def pull_back(
        self, tensors: Sequence[Tensor], cotangents: Mapping[int, Tensor], arguments: Places
    ) -> dict[int, Tensor]:
        call, reached = self.gradient(tuple(cotangents), arguments)
        found = _opaque(call, *tensors, *cotangents.values()) if reached else ()
        return dict(zip(reached, found, strict=True))


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> Any:
        with plain_settings(call.device):
            return call.function.results(call, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors, *output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        seeds = {place: x for place, x in enumerate(cotangents) if x is not None}
        found = ctx.call.pull_back(tensors, seeds, tuple(i for i, x in enumerate(needed) if x))
        return None, *map(found.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        """A gradient is linear in its cotangents, so its own gradient by those pushes forward."""
        count = len(tangents)
        tensors, results = ctx.saved_tensors[:count], ctx.saved_tensors[count:]
        zeros = {i: torch.zeros_like(x) for i, x in enumerate(results) if x.is_floating_point()}
        moving = tuple(place for place, x in enumerate(tangents) if x is not None)
        gradient, reached = ctx.call.gradient(tuple(zeros), moving)
        seeds = dict(enumerate(tangents[place] for place in reached))
        places = dict(enumerate(zeros, count))
        found = gradient.pull_back([*tensors, *zeros.values()], seeds, tuple(places))
        pushed = zeros | {places[place]: x for place, x in found.items()}
        return tuple(map(pushed.get, range(len(results))))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> Any:
        """One call for each entry, because their loops and branches may go different ways."""
        calls = [
            _opaque(
                *(x if at is None else x.select(at, i) for x, at in zip(inputs, axes, strict=True))
            )
            for i in range(info.batch_size)
        ]
        results = tuple(torch.stack(xs) for xs in zip(*calls, strict=True))
        return results, (0,) * len(results)


_opaque: Callable[..., Sequence[Tensor]] = _Opaque.apply
