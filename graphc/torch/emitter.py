"""Builds FX modules from straight-line parts of a graph, and has torch differentiate them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
import torch.fx.experimental.symbolic_shapes  # or autograd would, in a step, and lose a Ctrl-C
from torch import Tensor, fx

from graphc.ir.arrays import Broadcast, Reshape, Slice, Transpose
from graphc.ir.elementwise import is_a
from graphc.ir.graph import walk
from graphc.ir.node import Node, is_float
from graphc.torch.kernels import as_size
from graphc.torch.lowering import DEVICE, Call, Host, Key, is_size, lower


def calls_until(roots: Iterable[Key], is_known: Callable[[Key], bool]) -> list[Key]:
    """What the calls for `roots` need, in order, down to and including the known values."""
    return walk(roots, lambda key: () if is_known(key) else lower(key).keys)


class Emitter:
    """One FX module under construction: `module(device, *inputs, *extra)` returns a tuple."""

    def __init__(self, inputs: Sequence[Key], extra: int = 0) -> None:
        self._graph = fx.Graph()
        self._device = self._graph.placeholder("device_")
        self._inputs = set(inputs)
        self._values = {key: self._graph.placeholder(f"x{i}") for i, key in enumerate(inputs)}
        self._shared: dict[str, fx.Node] = {}
        self.extra = [self._graph.placeholder(f"extra{i}") for i in range(extra)]
        for key, value in self._values.items():
            if is_size(key):
                self._values[key] = self._graph.call_function(as_size, (value,))

    def emit(self, roots: Sequence[Key]) -> list[fx.Node]:
        for key in calls_until(roots, self._values.__contains__):
            if key not in self._values:
                call = lower(key)
                arguments = tuple(map(self._argument, call.arguments))
                self._values[key] = self._graph.call_function(call.function, arguments)
        return [self._values[root] for root in roots]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._argument(item) for item in argument]
        if isinstance(argument, Call):
            arguments = tuple(map(self._argument, argument.arguments))
            if (text := f"{argument.function}{arguments}") not in self._shared:
                self._shared[text] = self._graph.call_function(argument.function, arguments)
            return self._shared[text]
        if isinstance(argument, Node | Host):
            return self._values[argument]
        return self._device if argument is DEVICE else argument

    def define(self, node: Node, value: fx.Node) -> None:
        self._values[node] = value

    def pull_back(
        self,
        results: Sequence[Node],
        cotangents: Sequence[fx.Node],
        leaves: Sequence[Node],
        wanted: Collection[Key] = (),
    ) -> list[fx.Node]:
        """The cotangents of `leaves`, by torch's autograd.

        Any of `wanted` that lie on the way to `results` are kept, and not computed again.
        """
        primals, cut = self.emit(leaves), self._inputs | set(leaves)

        def is_known(key: Key) -> bool:
            is_constant = isinstance(key, Host) or not is_float(key.dtype)
            return key in cut or (is_constant and key in self._values)

        reached = calls_until(results, is_known)
        others = [key for key in reached if is_known(key) and key not in leaves]
        kept = [x for x in reached if x in wanted and isinstance(x, Node) and not is_known(x)]
        inner = Emitter([*leaves, *others])
        function = _differentiated(inner.module(inner.emit([*results, *kept])), len(results))
        arguments = (self._device, primals, self.emit(others), list(cotangents))
        call = self._graph.call_function(function, arguments)
        count = len(kept) + len(leaves)
        parts = [self._graph.call_function(operator.getitem, (call, i)) for i in range(count)]
        self._values.update(zip(kept, parts, strict=False))
        return parts[len(kept) :]

    def stored(self, node: Node) -> fx.Node:
        """The node in row-major memory of its own: each layout would need a compilation."""
        (value,) = self.emit([node])
        is_view = isinstance(node.op, Broadcast | Reshape | Slice | Transpose)
        if is_view or is_a(node, "stop_gradient"):
            layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
            return self._graph.call_method("clone", (value,), layout)
        return self._graph.call_method("contiguous", (value,))

    def module(self, results: Sequence[fx.Node]) -> fx.GraphModule:
        self._graph.output(tuple(results))
        return fx.GraphModule(torch.nn.Module(), self._graph)


def _differentiated(module: fx.GraphModule, results: int) -> Callable[..., tuple[Tensor, ...]]:
    """A function for the rest of the module's outputs, then the cotangents of its leaves."""
    forward = type(module).forward

    def pull_back(
        device: torch.device, leaves: list[Tensor], others: list[Any], cotangents: list[Tensor]
    ) -> tuple[Tensor, ...]:
        def compute(*leaves: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
            outputs = forward(None, device, *leaves, *others)
            return outputs[:results], outputs[results:]

        if not torch.compiler.is_compiling():
            return _by_autograd(compute, leaves, cotangents)
        _, backward, kept = torch.func.vjp(compute, *leaves, has_aux=True)  # type: ignore[misc]
        return (*kept, *backward(tuple(cotangents)))

    return pull_back


def _by_autograd(
    compute: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]],
    primals: Sequence[Tensor],
    cotangents: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """`torch.func.vjp` with a fraction of its overhead, but in a form that Dynamo cannot trace."""
    leaves = [x.detach().requires_grad_() for x in primals]
    with torch.enable_grad():
        results, kept = compute(*leaves)
    seeded = [(x, seed) for x, seed in zip(results, cotangents, strict=True) if x.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if seeded:
        outputs, seeds = zip(*seeded, strict=True)
        found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    pulled = [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]
    return (*[x.detach() for x in kept], *pulled)
