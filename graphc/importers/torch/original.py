"""The user's module, on loan: it is called and changed freely, and given back as it was."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from graphc.errors import TraceError
from graphc.importers.torch.bags import CheckedOffsets
from graphc.importers.torch.batch import Batch, path_name
from graphc.importers.torch.blame import failure
from graphc.importers.torch.derivatives import InputsAsLeaves
from graphc.importers.torch.examples import DTYPES, HALF
from graphc.importers.torch.sampling import Sampler
from graphc.importers.torch.snapshot import Snapshot, global_generators
from graphc.importers.torch.stand_in import StandIn
from graphc.importers.torch.watcher import SEED, Watcher, storage
from graphc.torch.devices import plain_settings


@contextmanager
def borrowed(module: nn.Module, batch: Batch) -> Iterator[Original]:
    """Afterwards the module is as it was, and so are torch's, NumPy's and Python's generators."""
    device = batch.device
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(plain_settings(device))
        stack.enter_context(torch.enable_grad())
        others = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(others, device_type=device.type))
        for generator in global_generators().values():
            stack.callback(generator.restore)
        if any(x.is_inference() for x in _weights(module).values()):
            module = copy.deepcopy(module)  # whose weights, made here, can take gradients
        original = Original(module, batch)
        stack.callback(original.give_back)
        yield original


class Original:
    """A module, and all that is needed to put it back."""

    def __init__(self, module: nn.Module, batch: Batch) -> None:
        self.module, self.batch, self.sampler = module, batch, Sampler(batch)
        self.snapshot = Snapshot(module)
        self.weights = _weights(module)
        """The tensors of its `state_dict`."""
        stores = {storage(x) for x in self.weights.values()}
        reached = dict.fromkeys([*self.weights.values(), *self.snapshot.tensors])
        self._data = {x: x.data for x in reached if storage(x) in stores}
        self._copies = copy.deepcopy([*self._data.values()])  # which keeps views together
        self._autograd = {
            x: (x.requires_grad, x.grad, dict(x._backward_hooks or {}))
            for x in reached
            if x.is_leaf
        }

    def caches(self) -> list[Tensor]:
        """The tensors that it holds beside its weights, perhaps from an earlier call."""
        weights = set(self.weights.values())
        return [x for x in self.snapshot.tensors if x not in weights and not x.is_nested]

    def give_back(self) -> None:
        self.snapshot.restore()
        for tensor, data in self._data.items():
            tensor.data = data
        for tensor, (requires_grad, grad, hooks) in self._autograd.items():
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if tensor.grad is not grad:
                tensor.grad = grad
            for added in (tensor._backward_hooks or {}).keys() - hooks.keys():
                del tensor._backward_hooks[added]  # type: ignore[union-attr]

    def reset(self, *, training: bool) -> None:
        """Start again from the module as it came, with its weights in memory that is ours.

        In a module that came in training mode, parts that were put in evaluation mode stay so.
        """
        self.give_back()
        for tensor, ours in zip(self._data, self._copies, strict=True):
            ours.untyped_storage().copy_(tensor.untyped_storage())
            tensor.data = ours
        for slot in self.snapshot.iterators():
            slot.assign(StandIn(slot.name))
        torch.default_generator.manual_seed(SEED)
        with self.watched(writable=False):
            if not self.module.training:
                _set_mode(self.module, training=True)
            if not training:
                _set_mode(self.module, training=False)

    def watched(self, *, writable: bool = True) -> AbstractContextManager[Watcher]:
        """With `writable`, it lets the module change its buffers."""
        names = self.snapshot.tensors | {x: name for name, x in reversed(self.weights.items())}
        buffers = [x for x in self.weights.values() if not isinstance(x, nn.Parameter)]
        return Watcher(names, buffers if writable else []).watching()

    def arguments(self, inputs: Mapping[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By keyword if `forward` knows the names, else in order."""
        copies = self.batch.arguments(inputs)
        parameters = inspect.signature(self.module.forward).parameters.values()
        names = {x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
        takes_only_keywords = {x.kind for x in parameters} == {inspect.Parameter.VAR_KEYWORD}
        if names.issuperset(copies) or takes_only_keywords:
            return (), copies
        return tuple(copies.values()), {}

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        args, kwargs = self.arguments(inputs)
        with (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),  # fused kernels draw their dropout out of sight
            torch.backends.cudnn.flags(enabled=False),
            InputsAsLeaves(),
            CheckedOffsets(),
        ):
            return named_results(self.module(*args, **kwargs))

    def runs(self, inputs: Mapping[str, Tensor]) -> bool:
        """Whether it has results for these inputs, in evaluation mode."""
        self.reset(training=False)
        try:
            with self.watched():
                self(
                    {k: x.detach().requires_grad_(x.is_floating_point()) for k, x in inputs.items()}
                )
        except TraceError:
            raise
        except Exception:
            return False
        return True


def _set_mode(module: nn.Module, *, training: bool) -> None:
    """Some modules give the name `train` to their training loop, and then have only the flag."""
    try:
        for part in module.modules():
            inspect.signature(part.train).bind(training)
    except TypeError:
        for part in module.modules():
            part.training = training
        return
    try:
        (module.train if training else module.eval)()
    except TraceError:
        raise
    except Exception as error:
        remedy = "If a method `train` does something other than set the mode, rename it"
        raise failure(error, f"the module fails in `train({training})`", remedy) from error


def named_results(returned: Any) -> dict[str, Any]:
    """`output` for one tensor, `output_0` and so on for a tuple, and else its keys or fields."""

    def name(path: tuple[Any, ...]) -> str:
        if path and not isinstance(path[0], pytree.SequenceKey):
            return path_name(path)
        return f"output_{path_name(path)}" if path else "output"

    leaves = [(name(path), x) for path, x in pytree.tree_flatten_with_path(returned)[0]]
    named = {name: x for name, x in leaves if x is not None}
    if len(named) < sum(x is not None for _, x in leaves):
        raise TraceError(f"the results {[x for x, _ in leaves]} need names that differ.")
    return named


def _weights(module: nn.Module) -> dict[str, Tensor]:
    entries = module.state_dict(keep_vars=True)
    weights = {name: x for name, x in entries.items() if isinstance(x, Tensor)}
    for name, x in weights.items():
        if nn.parameter.is_lazy(x) or x.is_meta:
            raise TraceError(
                f"{name!r} has no values yet. Load the weights first, or call a lazy module once."
            )
        is_held = x.dtype in DTYPES and not (x.dtype in HALF and x.requires_grad)
        if not is_held or x.layout != torch.strided:
            raise TraceError(
                f"{name!r} is {x.layout if is_held else x.dtype}, which graphc does "
                "not have. Import dense weights in float32 or float64, as after `module.float()`."
            )
    return weights
