"""`torch.compile`, held to about one compilation for each module whatever the sizes."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

from graphc.errors import BackendError
from graphc.interrupts import keeping_interrupts
from graphc.ir.node import Node
from graphc.torch.lowering import Key, is_size, node_of

Module: TypeAlias = Callable[..., Sequence[Tensor]]

_REMEMBERED_SIZES = 512
_WORTH_RECORDING = 64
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


def global_settings() -> Hashable:
    """Those of torch's settings that compiled code is built for."""
    return torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()


class _Built(NamedTuple):
    """One call of code that Inductor built, as Dynamo made it."""

    code: Callable[..., Sequence[Tensor]]
    arguments: Sequence[object]
    results: Sequence[Tensor]


_latest: list[_Built] = []
_owners: dict[int, tuple[CodeType, weakref.ref[CompiledModule]]] = {}
"""Of the code that Dynamo holds results for. The next compilation frees those of dead owners."""


def _inductor(graph: fx.GraphModule, examples: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """The default backend, with each call noted in `_latest`."""
    from torch._inductor import config  # slow to import, and torch-eager has no use for it

    with config.patch(size_asserts=False):  # Dynamo's guards have checked them
        code = torch._dynamo.lookup_backend("inductor")(graph, list(examples))

    def noted(*arguments: Any) -> Sequence[Tensor]:
        _latest.append(_Built(code, arguments, code(*arguments)))
        return _latest[-1].results

    return noted


def _repeated(built: _Built, inputs: Sequence[object], results: Sequence[Tensor]) -> Module | None:
    """The same call for other tensors of the same shapes, if all of the work was in it."""
    inputs_at = {id(x): i for i, x in enumerate(inputs) if isinstance(x, Tensor)}
    results_at = {id(x): i for i, x in enumerate(built.results)}
    if not all(id(x) in results_at for x in results):
        return None
    code = getattr(built.code, "__wrapped__", built.code)  # the wrapper only switches Dynamo off
    order = [results_at[id(x)] for x in results]
    sources = [
        (inputs_at[id(x)], None) if id(x) in inputs_at else (None, x) for x in built.arguments
    ]

    def call(device: torch.device, *given: Any) -> list[Tensor]:
        found = code(*[fixed if at is None else given[at] for at, fixed in sources])
        return [found[at] for at in order]

    return call


class CompiledModule:
    """A module under `torch.compile(fullgraph=True)`, with every run-time size left open.

    Dynamo would compile again for each combination of sizes that are 0 or 1, so such calls run
    the module as it is.

    Entering Dynamo costs several times as much as a small step. Only sizes and torch's settings
    differ between calls, so once its guards have chosen the code for these, it is called directly.
    """

    _lock = threading.RLock()
    """Tracing sets flags for the whole process, which make compiled calls fail in other threads."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Key], differentiates: bool) -> None:
        self._module = module
        self._differentiates = differentiates
        self._sizes = [i for i, key in enumerate(inputs) if is_size(key)]
        self._open_axes = [
            (i, axis)
            for i, key in enumerate(inputs)
            for axis, dim in enumerate(node_of(key).shape)
            if isinstance(dim, Node)
        ]
        self._function = self._compile()
        self._single_rows = 0
        self._direct: dict[Hashable, Module | None] = {}

    def _compile(self) -> Module:
        # Dynamo keeps its results, and counts them against a limit, by code object and globals.
        # With a copy of both, no module uses up another's share.
        forward = type(self._module).forward
        own = FunctionType(forward.__code__.replace(), dict(forward.__globals__))
        # Its results refer back to the code, in a cycle that the garbage collector cannot see.
        for key, (code, owner) in list(_owners.items()):
            if owner() is None and _owners.pop(key, None) is not None:
                torch._dynamo.eval_frame.remove_from_cache(code)
        _owners[id(own.__code__)] = own.__code__, weakref.ref(self)
        return torch.compile(own, fullgraph=True, dynamic=False, backend=_inductor)

    def __call__(self, device: torch.device, *given: Any) -> Sequence[Tensor]:
        sizes = (
            *[given[i] for i in self._sizes],
            *[given[i].shape[axis] for i, axis in self._open_axes],
        )
        form = sizes, global_settings()
        if direct := self._direct.get(form):
            return direct(device, *given)
        if self._differentiates and set(sizes) == {1}:
            self._single_rows += 1
            if self._single_rows == _WORTH_RECORDING:
                self._direct[form] = self._recorded(device, given)
        if 0 in sizes or 1 in sizes:
            results: Sequence[Tensor] = self._module.forward(device, *given)
            return results

        # Detached, so that the code does not depend on what a tensor is a view of.
        tensors = [x.detach() if isinstance(x, Tensor) else x for x in given]
        arguments = list(tensors)
        for i in self._sizes:
            arguments[i] = torch.empty((given[i], 0), dtype=torch.bool, device=device)
        for i, axis in (*((i, 0) for i in self._sizes), *self._open_axes):
            torch._dynamo.maybe_mark_dynamic(arguments[i], axis)
        with self._lock:
            _latest.clear()
            results = self._through_dynamo(device, arguments)
            if len(self._direct) >= _REMEMBERED_SIZES:
                self._direct, self._single_rows = {}, 0
            if _latest:
                self._direct[form] = _repeated(_latest.pop(), tensors, results)
        return results

    @keeping_interrupts()
    def _recorded(self, device: torch.device, given: Sequence[Any]) -> Module:
        """The torch ops of one call, its gradient's too, to be replayed without autograd.

        The longest sequence of a minibatch ends alone, so rounds of one row are common.
        """
        from torch.fx.experimental.proxy_tensor import make_fx

        def call(*arguments: Any) -> Any:
            return self._module.forward(device, *arguments)

        distinct = [x.detach() if isinstance(x, Tensor) else x for x in given]
        with self._lock:
            module = make_fx(call, {torch.ops.aten.detach.default: lambda x: x})(*distinct)
        module.graph.eliminate_dead_code()
        module.recompile()
        return lambda _, *arguments: module.forward(*arguments)

    @keeping_interrupts()
    def _through_dynamo(self, device: torch.device, arguments: list[Tensor]) -> Sequence[Tensor]:
        try:
            return self._function(None, device, *arguments)
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            self._function = self._compile()
            return self._function(None, device, *arguments)
        except torch._dynamo.exc.ShortenTraceback as error:
            cause = str(error).strip().partition("\n")[0]
            raise BackendError(f"torch.compile failed: {cause}. {_INSTEAD}.") from error


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(after_in_child=lambda: setattr(CompiledModule, "_lock", threading.RLock()))
