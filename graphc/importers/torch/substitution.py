"""Replaces the calls that export would trace badly, and explains those that it cannot trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, cast
from unittest.mock import patch

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch._subclasses import fake_impls
from torch._subclasses.fake_impls import _compute_slice_index as _known_slice_bound
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from graphc.errors import TraceError
from graphc.importers.torch import derivatives, packing, pooling, recurrent
from graphc.importers.torch.attention import multi_head_attention
from graphc.importers.torch.bags import embedding_bag
from graphc.importers.torch.blame import (
    PYTHON_NUMBER,
    current_line,
    line_that_raised,
    noting_the_line,
    silence,
)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TraceError(current_line() + message)

    return refuse


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    """Torch's own would fix a symbolic number of steps."""
    if not isinstance(steps, torch.SymInt):
        return torch.linspace(start, end, steps, **options)
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    counted = torch.arange(cast(int, steps), dtype=dtype, **options)
    return (start + counted * (end - start) / torch.sym_max(steps - 1, 1)).to(dtype)  # type: ignore[no-untyped-call, no-any-return]


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Taken to have `minlength` bins, so that an index beyond them is an error."""
    if not isinstance(minlength, torch.SymInt) and not minlength:
        raise TraceError(
            f"{current_line()}`bincount` has a shape that depends on values. Give `minlength`."
        )
    counted = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    return counted.new_zeros(minlength).index_add(0, input, counted)


def _as_tensor(data: Any, *args: Any, **options: Any) -> Tensor:
    """Torch's own would fix the symbolic numbers in `data`."""
    if args or not any(isinstance(x, torch.SymInt) for x in tree_leaves(data)):
        return torch.as_tensor(data, *args, **options)
    return torch._refs.tensor(data, **options)  # type: ignore[no-untyped-call, no-any-return]


def _squeeze(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """Export assumes that a symbolic size is not 1. Comparing it makes that a guard."""
    axes = tree_leaves((args, options)) or range(input.dim())
    return input.squeeze([axis for axis in axes if not input.dim() or input.shape[axis] == 1])


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **packing.SUBSTITUTES,
    **pooling.SUBSTITUTES,
    **recurrent.SUBSTITUTES,
    torch.as_tensor: _as_tensor,
    torch.linspace: _linspace,
    torch.squeeze: _squeeze,
    Tensor.squeeze: _squeeze,
    **dict.fromkeys((torch.bincount, Tensor.bincount), _bincount),
    torch.nn.functional.multi_head_attention_forward: multi_head_attention,
    torch.autograd.grad: derivatives.autograd_grad,
    torch.nn.functional.embedding_bag: embedding_bag,
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    **dict.fromkeys(
        (torch.autograd.backward, Tensor.backward),
        _refusal(
            "the module calls `backward`, which adds to the gradients of its weights. Use "
            "`torch.autograd.grad`, which returns the derivative."
        ),
    ),
    **dict.fromkeys(
        (Tensor.numpy, Tensor.__array__),
        _refusal(
            "the module turns a tensor into a NumPy array, which a trace cannot follow. Compute "
            "that part with torch's ops."
        ),
    ),
}


class _Substitution(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            with noting_the_line():
                return _SUBSTITUTES.get(func, func)(*args, **kwargs or {})
        except GuardOnDataDependentSymNode:
            if func is not Tensor.__bool__:
                raise
            raise TraceError(
                f"{current_line()}the module branches in Python on a tensor's values, and a trace "
                "would keep one branch for ever. Use `torch.where`, or write that part with "
                "`gx.cond` or `gx.while_loop`."
            ) from None


def _is_declared_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """Torch's transformers look at their mask's values, only to choose a faster kernel."""
    return is_causal is True


def _slice_bound(size: Any, index: Any) -> Any:
    """Torch would forget a slice's size if a bound may have either sign, as `T - 1` may."""
    found = _known_slice_bound(size, index)
    if found is not None or free_unbacked_symbols(index):
        return found
    return torch.sym_min(index, size) if index >= 0 else torch.sym_max(index + size, 0)  # type: ignore[no-untyped-call]


@contextmanager
def exact_lengths() -> Iterator[None]:
    """Makes export follow lengths down to 0. Otherwise it assumes, unsaid, that none is below 2."""
    with (
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        patch.object(fake_impls, "_compute_slice_index", _slice_bound),
    ):
        yield


@contextmanager
def substitution() -> Iterator[None]:
    """For as long as export traces. What is patched is what no `TorchFunctionMode` gets to see."""
    try:
        with (
            silence(),
            torch.fx.traceback.preserve_node_meta(),
            patch.multiple(eager_transforms, **derivatives.TRANSFORMS),
            patch.object(transformer, "_detect_is_causal_mask", _is_declared_causal),
            patch.object(torch.distributions.Distribution, "_validate_args", False),
            packing.unpacking_layers(),
            _Substitution(),
        ):
            yield
    except GuardOnDataDependentSymNode as error:
        raise TraceError(line_that_raised(error) + PYTHON_NUMBER) from None
