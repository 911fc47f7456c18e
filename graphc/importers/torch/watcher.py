"""Watches a real call of a module for writes to memory that its trace would not show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from graphc.errors import TraceError
from graphc.importers.torch.blame import current_line

aten = torch.ops.aten
SEED = 0x6772617068
"""What torch's generator is seeded with, which shows if the module seeds it again."""


def storage(tensor: Tensor) -> object:
    """What a tensor and all its aliases have in common."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def changed_weight(name: str) -> TraceError:
    return TraceError(
        f"{current_line()}the module changes {name} in place, as `max_norm` and writes to `.data` "
        "do, and only batch norm may change anything. Compute a new tensor instead, or keep such "
        "memory in `net.state`."
    )


class _GradientMode(TorchFunctionMode):
    """Notes the mode in which each op is called. Inside, some turn gradients off for a moment."""

    is_enabled = True
    is_backward = False
    """Whether autograd is running, which checks for itself the tensors that it saved."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.is_enabled, self.is_backward = torch.is_grad_enabled(), func is torch.autograd.grad
        return func(*args, **kwargs or {})


class Watcher(TorchDispatchMode):
    """Refuses a write before it is made, if it would outlast the call.

    `detach` and `no_grad` let an in-place op change a tensor behind autograd's back, and a trace
    takes the two for separate values. Such a tensor is stale, and reading it is refused too.
    """

    def __init__(self, names: Mapping[Tensor, str], writable: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {storage(x): name for x, name in reversed(list(names.items()))}
        self._writable = set(map(storage, writable))
        self._aliases: dict[object, list[Tensor]] = defaultdict(list)
        self.origins: dict[Tensor, Tensor] = {}
        """Each tensor seen, and the one that it is a view of as far as a trace knows."""
        self.lines: dict[Tensor, str] = {}
        """Where each tensor was made. Those from before the call are not in it."""
        self.first_uses: dict[Tensor, str] = {}
        self._stale: dict[Tensor, str] = {}
        self._gradient_mode = _GradientMode()

    @contextmanager
    def watching(self) -> Iterator[Watcher]:
        with self, self._gradient_mode:
            yield self

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        operands, line = tensors_in((args, kwargs)), current_line()
        for tensor in operands:
            if not self._gradient_mode.is_backward:
                self.read(tensor)
            self._note(tensor, tensor)
            self.first_uses.setdefault(tensor, line)
        for tensor in _written(func, args, kwargs or {}):
            self._write(tensor, line)
        if torch.Tag.nondeterministic_seeded in func.tags and torch.initial_seed() != SEED:
            raise TraceError(
                f"{line}the module seeds torch's generator as it runs, and graphc draws its own "
                "noise. Draw fixed numbers beforehand, and keep them in a buffer."
            )
        found = func(*args, **kwargs or {})
        sources = {storage(x): x for x in operands if func is not aten.lift_fresh.default}
        for tensor in tensors_in(found):
            source = sources.get(storage(tensor))
            if source is None:
                self._writable.add(storage(tensor))
            is_view = source is not None and func is not aten.detach.default
            self._note(tensor, self.origins[source] if is_view else tensor)  # type: ignore[index]
            self.lines.setdefault(tensor, line)
        return found

    def read(self, tensor: Tensor) -> None:
        if tensor in self._stale:
            raise TraceError(
                f"{self._stale[tensor]}an in-place op changes a tensor through `detach`, `.data` "
                "or `no_grad`, and the tensor is read again. Compute a new one instead; "
                "`h + (new - h).detach()` has the value of `new` and the gradient of `h`."
            )

    def _note(self, tensor: Tensor, origin: Tensor) -> None:
        if tensor not in self.origins:
            self.origins[tensor] = origin
            self._aliases[storage(tensor)].append(tensor)

    def _write(self, tensor: Tensor, line: str) -> None:
        if storage(tensor) not in self._writable:
            name = self._names.get(storage(tensor))
            raise changed_weight("a tensor that outlasts the call" if name is None else repr(name))
        for alias in self._aliases[storage(tensor)]:
            is_unrecorded = alias.requires_grad and not self._gradient_mode.is_enabled
            if is_unrecorded or self.origins[alias] is not self.origins[tensor]:
                self._stale.setdefault(alias, line)


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | dict(kwargs)
    for parameter in parameters:
        is_declared = parameter.alias_info is not None and parameter.alias_info.is_write
        is_statistic = parameter.name.startswith("running_") and given.get("training")
        if is_declared or is_statistic:
            yield from tensors_in(given.get(parameter.name))
