"""Reads `example_batch` and `batch_axis`: which arguments are inputs, and how they are laid out."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from graphc.errors import InputError
from graphc.ops.arguments import is_integer
from graphc.ragged import Ragged

BatchAxes: TypeAlias = int | Mapping[str, int | None] | None


class Input(NamedTuple):
    examples: Tensor | Sequence[Tensor]
    """A tensor has them on axis 0."""
    batch_axis: int | None
    """Where the module takes them. None if it takes one, with no such axis."""
    axis: str | None = None
    """The name of its ragged axis, which is that of the first input on it."""


class Batch:
    def __init__(self, module: nn.Module, given: Any, batch_axis: BatchAxes) -> None:
        if isinstance(given, Tensor | list | Ragged):
            given = {next(iter(inspect.signature(module.forward).parameters), "input"): given}
        if not isinstance(given, Mapping):
            raise InputError(
                "`example_batch` is a dict of tensors by name, with examples on axis 0."
            )
        self._batch_axis = _checked_axes(batch_axis)
        self._names = list(given)
        leaves, self._tree = pytree.tree_flatten_with_path(
            dict(given), is_leaf=lambda x: not isinstance(x, tuple | dict)
        )
        self._leaves = {path_name(path): x for path, x in leaves}
        if len(self._leaves) < len(leaves):
            raise InputError(f"the inputs {[path_name(x) for x, _ in leaves]} need distinct names.")

        self.inputs: dict[str, Input] = {}
        self.lengths: dict[str, list[int]] = {}
        """For each ragged axis, its length in each example."""
        for path, x in leaves:
            name = path_name(path)
            if (examples := _read(name, x)) is not None:
                self._add(name, examples, self._axis_under([name, path_name(path[:1])]))
        counts = {name: len(x.examples) for name, x in self.inputs.items()}
        if not counts:
            raise InputError("`example_batch` needs a tensor, or a list of tensors, as an input.")
        if len(set(counts.values())) > 1:
            raise InputError(
                f"the example inputs differ in their numbers of examples: {counts}. If they lie on "
                "an axis other than 0, give that in `batch_axis`. If they share a tensor, such as "
                "a mask, wrap the module in one that holds it."
            )
        for name, x in self._leaves.items():
            if isinstance(x, list) and name not in self.inputs and x in self.lengths.values():
                raise InputError(
                    f"{name!r} lists the examples' lengths, but a list of numbers is a constant. "
                    f"Give `torch.tensor({name})` for an input, or a tuple to keep it constant."
                )
        first = next(iter(self.inputs.values())).examples
        self.count, self.device = len(first), first[0].device
        self.is_single = bool(self.lengths) or any(
            x.batch_axis is None for x in self.inputs.values()
        )
        """Whether the module is called on one example at a time."""

    def _add(self, name: str, examples: Tensor | list[Tensor], batch_axis: int | None) -> None:
        rank = examples.dim() if isinstance(examples, Tensor) else examples[0].dim() + 1
        if batch_axis is not None and not -rank <= batch_axis < rank:
            raise InputError(
                f"`batch_axis` is {batch_axis}, but a batch of {name!r} has no such axis. Give "
                f"each input's own, as in `batch_axis={{{name!r}: 0, ...}}`."
            )
        if isinstance(examples, Tensor):
            self.inputs[name] = Input(examples.movedim(batch_axis or 0, 0), batch_axis)
        else:
            lengths = [len(x) for x in examples]
            axis = next((axis for axis, known in self.lengths.items() if known == lengths), name)
            self.inputs[name], self.lengths[axis] = Input(examples, batch_axis, axis), lengths
        if not len(self.inputs[name].examples):
            raise InputError(f"the example input {name!r} needs at least one example.")

    def _axis_under(self, keys: Sequence[str]) -> int | None:
        if not isinstance(self._batch_axis, Mapping):
            return self._batch_axis
        return next((self._batch_axis[key] for key in keys if key in self._batch_axis), 0)

    def result_axes(self, results: Collection[str]) -> dict[str, int | None]:
        """Where each result has its examples. A key such as "output_1" covers "output_1_0"."""
        keys = [*self._batch_axis] if isinstance(self._batch_axis, Mapping) else []
        groups = sorted({*keys} - {*results, *self.inputs}, key=len, reverse=True)
        covering = {x: [x, *(key for key in groups if x.startswith(f"{key}_"))] for x in results}
        for key in {*groups}.difference(self._names, *covering.values()):
            raise InputError(
                f"`batch_axis` names {key!r}, which is none of the inputs {[*self.inputs]} or the "
                f"results {[*results]}."
            )
        return {name: self._axis_under(keys) for name, keys in covering.items()}

    def arguments(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """What the module takes, from tensors with examples on axis 0. It may change the copies."""
        leaves = dict(self._leaves)
        for name, x in inputs.items():
            axis = self.inputs[name].batch_axis
            x = x[0] if axis is None else x.movedim(0, axis) if axis else x
            leaves[name] = x.clone(memory_format=torch.contiguous_format)
        arguments: dict[str, Any] = self._tree.unflatten(leaves.values())
        return arguments


def path_name(path: Sequence[Any]) -> str:
    """The keys, fields and positions that lead to a part of a nested value, joined."""
    steps = [getattr(x, "key", getattr(x, "name", getattr(x, "idx", ""))) for x in path]
    return "_".join(map(str, steps))


def _checked_axes(batch_axis: BatchAxes) -> BatchAxes:
    for axis in batch_axis.values() if isinstance(batch_axis, Mapping) else [batch_axis]:
        if axis is not None and not is_integer(axis):
            raise InputError(
                f"`batch_axis` is an int, None, or a dict of those by name, not {axis!r}."
            )
    return batch_axis


def _is_array(x: object) -> bool:
    return hasattr(x, "__array__") and not isinstance(x, np.generic)


def _read(name: str, given: Any) -> Tensor | list[Tensor] | None:
    """One tensor, or each example's on a ragged axis. None for a constant."""
    if isinstance(given, Ragged) or (isinstance(given, Tensor) and given.is_nested):
        return _ragged(name, given.unbind() if isinstance(given, Tensor) else given.to_list())
    if _is_array(given):
        if not (tensor := _tensor(repr(name), given)).dim():
            raise InputError(
                f"the example input {name!r} has no axis of examples. Give one entry for each, "
                "or a Python number, which is passed on as a constant."
            )
        return tensor
    if isinstance(given, list) and any(_is_array(x) or isinstance(x, list | tuple) for x in given):
        items = [_tensor(f"example {i} of {name!r}", x) for i, x in enumerate(given)]
        is_even = len({x.shape for x in items}) == 1
        if is_even and not (items[0].dim() and any(map(_is_array, given))):
            return _tensor(repr(name), given)  # numbers, or nested lists that stand for a tensor
        return _ragged(name, items)
    if not callable(given) and any(map(_is_array, getattr(given, "__dict__", {}).values())):
        raise InputError(
            f"{name!r} is a {type(given).__name__} that holds tensors, which would be taken for "
            "constants. Wrap the module in one that takes them as arguments, or in a dict or tuple."
        )
    return None


def _tensor(what: str, given: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(given if isinstance(given, Tensor | list) else np.array(given))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the example input {what} is not a tensor.") from None
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise InputError(
            f"the example input {what} must be dense, as after `to_dense()`, and real."
        )
    return tensor.detach()


def _ragged(name: str, given: Sequence[Any]) -> list[Tensor]:
    examples = [_tensor(f"example {i} of {name!r}", x) for i, x in enumerate(given)]
    if not examples:
        raise InputError(f"the example input {name!r} needs at least one example.")
    telling = [x for x in examples if x.shape != (0,)] or examples  # `[]` has no dtype or width
    for i, x in enumerate(examples):
        if not x.dim() or x.shape not in ((0,), (len(x), *telling[0].shape[1:])):
            raise InputError(
                f"example {i} of {name!r} has shape {tuple(x.shape)}, and another has "
                f"{tuple(telling[0].shape)}, but only the first axis may be ragged. Put that axis "
                "first, and wrap the module in one that transposes it back. Give a graph as a "
                "list of its edges, of shape (edges, 2)."
            )
    dtype = reduce(torch.promote_types, (x.dtype for x in telling))
    return [x.to(dtype).reshape(len(x), *telling[0].shape[1:]) for x in examples]
