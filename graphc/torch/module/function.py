"""A pipeline as a function of tensors, for autograd, `torch.func` and `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphc.ir.leaves import Constant, Placeholder
from graphc.ir.node import Node, is_float
from graphc.ir.program import placeholders
from graphc.torch.cotangents import Cotangents, active_nodes
from graphc.torch.devices import download, plain_settings, upload
from graphc.torch.lowering import Host, Key, is_size_placeholder, node_of
from graphc.torch.pipeline import Pipeline
from graphc.torch.stages import Region, Reverse, Upload, Values, reverse_all


class Function:
    """`function(device, sizes, tensors) -> results`, each a dict by name."""

    def __init__(self, results: Mapping[str, Node]) -> None:
        self._names = list(results)
        roots = list(results.values())
        leaves = placeholders(roots, "variable") | placeholders(roots, "data")
        self.tensors = list(leaves)
        pipeline = Pipeline(roots, compiled=False)
        *before, last = pipeline.stages
        self._call: Callable[..., Sequence[Tensor]]
        if isinstance(last, Region) and all(_uploads_size(stage) for stage in before):
            self._call = _Straight(last, roots)
        else:
            staged = _Staged(pipeline, list(leaves.values()), roots)
            self._call = torch.compiler.disable(staged.call)  # type: ignore[no-untyped-call]

    def __call__(
        self, device: torch.device, sizes: Mapping[str, int], tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        found = self._call(device, sizes, {name: tensors[name] for name in self.tensors})
        return dict(zip(self._names, found, strict=True))


def _uploads_size(stage: object) -> bool:
    return isinstance(stage, Upload) and is_size_placeholder(stage.node)


class _Argument(NamedTuple):
    kind: str
    source: Any


def _argument(key: Key) -> _Argument:
    op = node_of(key).op
    if isinstance(op, Constant):
        return _Argument("constant", upload(op.array, torch.device("cpu")))
    assert isinstance(op, Placeholder)
    if op.role != "size":
        return _Argument("tensor", op.name)
    return _Argument("size" if isinstance(key, Host) else "size as tensor", op.name)


class _Straight:
    """One FX module of plain torch ops, which torch can trace, map and differentiate."""

    def __init__(self, region: Region, roots: Sequence[Node]) -> None:
        self._forward = type(region.module).forward
        self._arguments = [_argument(key) for key in region.inputs]
        self._places = [region.results.index(root) for root in roots]

    def __call__(
        self, device: torch.device, sizes: Mapping[str, int], tensors: Mapping[str, Tensor]
    ) -> list[Tensor]:
        arguments: list[Any] = []
        for kind, source in self._arguments:
            if kind == "tensor":
                arguments.append(tensors[source])
            elif kind == "constant":
                arguments.append(source.to(device, non_blocking=True))
            elif kind == "size":
                arguments.append(sizes[source])
            else:
                arguments.append(torch.full((), sizes[source], dtype=torch.int64, device=device))
        results = self._forward(None, device, *arguments)
        return [results[place] for place in self._places]


class _Staged:
    """A pipeline in which Python takes part. To torch it is one op, with a gradient of its own."""

    def __init__(self, pipeline: Pipeline, leaves: Sequence[Node], roots: Sequence[Node]) -> None:
        self._pipeline = pipeline
        self._leaves = leaves
        self._roots = roots
        self._reverses: dict[tuple[tuple[Node, ...], ...], tuple[Reverse, set[Node]]] = {}

    def call(
        self, device: torch.device, sizes: Mapping[str, int], tensors: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        forward, backward = (partial(f, device, sizes) for f in (self._forward, self._backward))
        found: Sequence[Tensor] = _opaque(forward, backward, *tensors.values())
        return found

    def _run(
        self, device: torch.device, sizes: Mapping[str, int], given: Sequence[Tensor]
    ) -> Values:
        values = self._pipeline.constants(device)
        values.update(zip(self._leaves, (tensor.detach() for tensor in given), strict=True))
        for key in self._pipeline.inputs:
            if isinstance(key, Host) and isinstance(op := key.node.op, Placeholder):
                is_size = op.role == "size"
                values[key] = sizes[op.name] if is_size else download(values[key.node])
        self._pipeline.run(values, device)
        return values

    def _forward(
        self, device: torch.device, sizes: Mapping[str, int], *given: Tensor
    ) -> tuple[Tensor, ...]:
        with plain_settings(device):
            values = self._run(device, sizes, given)
            return tuple(values[root].detach() for root in self._roots)

    def _backward(
        self, device: torch.device, sizes: Mapping[str, int], needed: Sequence[bool], *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        """Runs the pipeline again: under `vmap`, a forward pass has nowhere to keep its rounds."""
        given, seeds = tensors[: len(self._leaves)], tensors[len(self._leaves) :]
        seeded = [(x, seed) for x, seed in zip(self._roots, seeds, strict=True) if seed is not None]
        results = tuple(root for root, _ in seeded if is_float(root.dtype))
        leaves = tuple(leaf for leaf, wanted in zip(self._leaves, needed, strict=True) if wanted)
        if (results, leaves) not in self._reverses:
            active = active_nodes(results, leaves)
            self._reverses[results, leaves] = reverse_all(self._pipeline.stages, active), active
        reverse, active = self._reverses[results, leaves]
        with plain_settings(device):
            values, cotangents = self._run(device, sizes, given), Cotangents()
            for root, seed in seeded:
                cotangents.add(root, seed)
            reverse(values, cotangents, device)
            return tuple(
                cotangents.pop(leaf, values[leaf]) if leaf in active else None
                for leaf in self._leaves
            )


class _Opaque(torch.autograd.Function):
    """`forward(*tensors)`, with the gradients `backward(needed, *tensors, *cotangents)`."""

    @staticmethod
    def forward(forward: Callable[..., Any], backward: object, *tensors: Tensor | None) -> Any:
        return forward(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.gradients, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        if ctx.gradients is None:
            raise NotImplementedError("a model with loops or branches has no second derivative")
        gradients = partial(ctx.gradients, ctx.needs_input_grad[2:])
        return None, None, *_opaque(gradients, None, *ctx.saved_tensors, *cotangents)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> Any:
        """One call for each entry, because their loops and branches may go different ways."""
        calls = [
            _opaque(
                *(x if at is None else x.select(at, i) for x, at in zip(inputs, axes, strict=True))
            )
            for i in range(info.batch_size)
        ]
        results = [None if xs[0] is None else torch.stack(xs) for xs in zip(*calls, strict=True)]
        return tuple(results), tuple(None if x is None else 0 for x in results)


_opaque: Callable[..., Any] = _Opaque.apply
