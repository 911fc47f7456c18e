"""A pipeline as a function of tensors, for autograd, `torch.func` and `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphc.ir.leaves import Constant, Placeholder
from graphc.ir.node import Node
from graphc.torch.devices import upload
from graphc.torch.lowering import Host, Key, is_size_placeholder, node_of
from graphc.torch.module.staged import Staged, leaves_of
from graphc.torch.pipeline import Pipeline
from graphc.torch.stages import Region, Upload


class Function:
    """`function(device, sizes, tensors) -> results`, each a dict by name."""

    def __init__(self, results: Mapping[str, Node]) -> None:
        self._names = list(results)
        roots = list(results.values())
        self.tensors = list(leaves_of(roots))
        pipeline = Pipeline(roots, compiled=False)
        *before, last = pipeline.stages
        self._call: Callable[..., Sequence[Tensor]]
        if isinstance(last, Region) and all(_uploads_size(stage) for stage in before):
            self._call = _Straight(last, roots)
        else:
            staged = Staged(self.tensors, roots, pipeline)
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
