"""`torch.compile`, held to about one compilation for each module whatever the sizes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from graphc.errors import BackendError
from graphc.ir.node import Node
from graphc.torch.lowering import Host, Key

_INSTEAD = "Use execution_mode='torch-eager' or 'llvm', which need no compiler"


def require_compiler(device: torch.device) -> None:
    if device.type != "cpu":
        return
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        raise BackendError(
            f"execution_mode='torch' needs a C++ compiler, and found none. {_INSTEAD}, "
            "or install one and name it in the environment variable CXX."
        ) from None


class Compiled:
    """A module under `torch.compile(fullgraph=True)`, with every run-time size left open.

    Dynamo would compile again for each combination of sizes that are 0 or 1. Such calls hold
    almost no work, so they run the module as it is.
    """

    _lock = threading.RLock()
    """Tracing sets flags for the whole process, which make compiled calls fail in other threads."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Key]) -> None:
        self._module = module
        self._sizes = [i for i, key in enumerate(inputs) if isinstance(key, Host)]
        self._open_axes = [(i, 0) for i in self._sizes] + [
            (i, axis)
            for i, key in enumerate(inputs)
            if isinstance(key, Node)
            for axis, dim in enumerate(key.shape)
            if isinstance(dim, Node)
        ]
        self._function = self._compile()

    def _compile(self) -> Callable[..., tuple[Tensor, ...]]:
        # Dynamo keeps its results, and counts them against a limit, by code object and globals.
        # With a copy of both, no module uses up another's share, and all is freed with it.
        forward = type(self._module).forward
        own = FunctionType(forward.__code__.replace(), dict(forward.__globals__))
        return torch.compile(own, fullgraph=True, dynamic=False)

    def __call__(self, device: torch.device, *given: Any) -> tuple[Tensor, ...]:
        arguments = list(given)
        for i in self._sizes:
            arguments[i] = torch.empty((given[i], 0), dtype=torch.bool, device=device)
        for i, axis in self._open_axes:
            if arguments[i].shape[axis] < 2:
                results: tuple[Tensor, ...] = self._module.forward(device, *arguments)
                return results
        for i, axis in self._open_axes:
            torch._dynamo.maybe_mark_dynamic(arguments[i], axis)
        with self._lock:
            try:
                return self._function(None, device, *arguments)
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                self._function = self._compile()
                return self._function(None, device, *arguments)
            except torch._dynamo.exc.ShortenTraceback as error:
                cause = str(error).strip().partition("\n")[0]
                raise BackendError(f"torch.compile failed: {cause}. {_INSTEAD}.") from error


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(after_in_child=lambda: setattr(Compiled, "_lock", threading.RLock()))
