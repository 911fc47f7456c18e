"""The straight-line stages of a pipeline: FX modules, and the host's work between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import fx

from graphc.ir.arrays import Contract, Reduce
from graphc.ir.elementwise import Elementwise
from graphc.ir.graph import walk
from graphc.ir.leaves import constant
from graphc.ir.node import Node, is_float
from graphc.ir.program import Gradient
from graphc.ir.rows import Gather
from graphc.torch.compiler import CompiledModule, Module
from graphc.torch.cotangents import Cotangents, active_nodes, add_rows
from graphc.torch.devices import download, upload
from graphc.torch.emitter import Emitter, calls_until
from graphc.torch.lowering import DTYPES, Host, Key, is_inlined, lower

Values: TypeAlias = dict[Hashable, Any]
"""Tensors by node, arrays or ints by `Host`, and in a loop its `Span`."""
Reverse: TypeAlias = Callable[[Values, Cotangents, torch.device], None]


class Stage:
    only_launches = True
    """Whether all that it asks of the device is to run kernels, as a CUDA graph can."""

    def run(self, values: Values, device: torch.device) -> None:
        """Add this stage's results to `values`."""
        raise NotImplementedError

    def reverse(self, active: set[Node]) -> Reverse | None:
        """What moves cotangents from the stage's `active` results to its operands, if any do."""
        return None


def reverse_all(stages: Sequence[Stage], active: set[Node]) -> Reverse:
    reverses = [reverse for stage in reversed(stages) if (reverse := stage.reverse(active))]

    def run(values: Values, cotangents: Cotangents, device: torch.device) -> None:
        for reverse in reverses:
            reverse(values, cotangents, device)

    return run


class Evaluate(Stage):
    """Integer bookkeeping on the host, from values that are there already."""

    def __init__(self, node: Node) -> None:
        self._op = node.op
        self._result = Host(node)
        self._operands = [Host(operand) for operand in node.operands]

    def run(self, values: Values, device: torch.device) -> None:
        operands = [np.asarray(values[key]) for key in self._operands]
        values[self._result] = self._op.evaluate(*operands)


class Download(Stage):
    """A size that depends on what the device computed. Here the host waits."""

    only_launches = False

    def __init__(self, node: Node) -> None:
        self._node = node

    def run(self, values: Values, device: torch.device) -> None:
        values[Host(self._node)] = download(values[self._node])


class Upload(Stage):
    def __init__(self, node: Node) -> None:
        self.node = node
        self.only_launches = not node.shape

    def run(self, values: Values, device: torch.device) -> None:
        node, value = self.node, values[Host(self.node)]
        if node.shape:
            values[node] = upload(np.asarray(value), device)
        else:
            values[node] = torch.full((), int(value), dtype=DTYPES[node.dtype], device=device)


def operands_of(node: Node) -> list[Key]:
    """What a module must have or be given, to compute `node`."""
    direct = list(node.operands) if isinstance(node.op, Gradient) else lower(node).keys
    return [key for key in calls_until(direct, lambda x: not is_inlined(x)) if not is_inlined(key)]


class Region(Stage):
    """Nodes that one FX module computes. A gradient's loss must be wholly among them."""

    def __init__(self, members: Sequence[Node], results: Sequence[Node], *, compiled: bool) -> None:
        self._members: dict[Key, list[Key]] = {node: operands_of(node) for node in members}
        self._compiled = compiled
        self.results = results
        self.inputs = self._inputs_of(results)
        emitter = Emitter(self.inputs)
        for loss, gradients in by_loss(members).items():
            before = set(self._reached([loss]))
            later = [node for node in members if node not in before]
            wanted = {*results, *(key for node in later for key in self._members[node])}
            one = emitter.emit([constant(1, loss.dtype)])
            variables = [gradient.operands[1] for gradient in gradients]
            values = emitter.pull_back([loss], one, variables, wanted)
            for gradient, value in zip(gradients, values, strict=True):
                emitter.define(gradient, value)
        self.module = emitter.module([emitter.stored(node) for node in results])
        self._function = self._callable(self.module, self.inputs, reverse=False)

    def _reached(self, roots: Sequence[Node]) -> list[Key]:
        return walk(roots, lambda key: self._members.get(key, ()))

    def _inputs_of(self, roots: Sequence[Node]) -> list[Key]:
        return [key for key in self._reached(roots) if key not in self._members]

    def _callable(self, module: fx.GraphModule, inputs: Sequence[Key], reverse: bool) -> Module:
        return CompiledModule(module, inputs, reverse) if self._compiled else module.forward

    def run(self, values: Values, device: torch.device) -> None:
        results = self._function(device, *_arguments(self.inputs, values))
        values.update(zip(self.results, results, strict=True))

    def reverse(self, active: set[Node]) -> Reverse | None:
        """Torch differentiates the module, which it first runs again.

        In a loop, rows that are gathered from outside are leaves, and their cotangents are added
        in place. Autograd would fill a whole table with zeros for them in every round.
        """
        results = [node for node in self.results if node in active]
        if not results:
            return None

        def is_leaf(node: Node) -> bool:
            if isinstance(node.op, Gather) and node.free and node in self._members:
                return node.operands[0] not in self._members
            return node not in self._members

        def sources(node: Node) -> list[Node]:
            return [] if is_leaf(node) else [x for x in node.operands if x in active]

        reached = walk(results, sources)
        whole = [node for node in reached if node not in self._members]
        gathered = [node for node in reached if node in self._members and is_leaf(node)]
        inputs = self._inputs_of(results)
        emitter = Emitter(inputs, extra=len(results))
        pulled = emitter.pull_back(results, emitter.extra, [*whole, *gathered])
        indices = emitter.emit([node.operands[1] for node in gathered])
        module = emitter.module([*pulled, *indices])
        function = self._callable(module, [*inputs, *results], reverse=True)

        def run(values: Values, cotangents: Cotangents, device: torch.device) -> None:
            seeds = [cotangents.pop(node, values[node]).contiguous() for node in results]
            found = function(device, *_arguments(inputs, values), *seeds)
            for node, cotangent in zip(whole, found, strict=False):
                cotangents.add(node, cotangent)
            for i, node in enumerate(gathered, len(whole)):
                source = node.operands[0]
                total = cotangents.buffer(source, values[source])
                add_rows(total, found[i + len(gathered)], found[i])

        return run


def _arguments(inputs: Sequence[Key], values: Values) -> list[Any]:
    return [_from_host(values[key]) if type(key) is Host else values[key] for key in inputs]


def _from_host(value: Any) -> int | torch.Tensor:
    return torch.tensor(value, device="cpu") if getattr(value, "ndim", 0) else int(value)


def has_arithmetic(nodes: Sequence[Node]) -> bool:
    """Whether compiling could gain anything: the rest only moves rows, or counts them."""
    kinds = Elementwise | Reduce | Contract
    return any(is_float(node.dtype) and isinstance(node.op, kinds) for node in nodes)


def by_loss(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """The gradients among `nodes`."""
    groups: dict[Node, list[Node]] = {}
    for node in nodes:
        if isinstance(node.op, Gradient):
            groups.setdefault(node.operands[0], []).append(node)
    return groups


class Backward(Stage):
    """The gradients of a loss that took several stages: it goes through those in reverse."""

    def __init__(self, loss: Node, gradients: Sequence[Node], before: Sequence[Stage]) -> None:
        self._loss = loss
        self._variables = {gradient: gradient.operands[1] for gradient in gradients}
        self._reverse = reverse_all(before, active_nodes([loss], self._variables.values()))

    def run(self, values: Values, device: torch.device) -> None:
        cotangents = Cotangents()
        cotangents.add(self._loss, torch.ones_like(values[self._loss]))
        self._reverse(values, cotangents, device)
        for gradient, variable in self._variables.items():
            values[gradient] = cotangents.pop(variable, values[variable]).contiguous()
