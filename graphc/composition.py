"""Compositions: models written for one example, as graphs of named values."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, overload

import numpy as np

from graphc.arguments import Names, checked_seed
from graphc.composing.builder import Builder
from graphc.composing.nesting import Nested
from graphc.composing.outputs import Outputs
from graphc.composing.selection import select
from graphc.composing.summary import summarize
from graphc.composing.weights import load_weights
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.learning.optimizers import Optimizer
from graphc.learning.optimizers.state import OptimizerState
from graphc.model import Model, Variable, at_one_step
from graphc.nn.layer import Layer
from graphc.runnable import Runnable
from graphc.tables import Columns
from graphc.value import Value, ValueLike

if TYPE_CHECKING:  # saving and drawing load on first use, which keeps `import graphc` quick
    from graphc.drawing import Drawing
    from graphc.saving.checkpoint import Checkpoint

SomeLayer = TypeVar("SomeLayer", bound=Layer)
Pickled: TypeAlias = bytes | tuple[bytes, *tuple[Optimizer, ...]]
"""The bytes of a file, and any optimizers with a user's code, which pickle refers to by name."""


class _DefaultSeed(int):
    """0, but told apart from a 0 that the user gave."""


_DEFAULT_SEED = _DefaultSeed()


class Composition(Runnable):
    """A model. Shapes describe one example; graphc adds the batch.

    `dtype` is the precision of every float. `seed` fixes the initial weights, shuffling and noise.
    `sync` and `retain` are defaults for `learn`.
    """

    def __init__(
        self,
        *,
        dtype: Any = "float32",
        seed: int = _DEFAULT_SEED,
        sync: Mapping[str, Any] | None = None,
        retain: Mapping[str, Any] | None = None,
    ) -> None:
        model = Model(_precision(dtype), checked_seed(seed), is_seeded=seed is not _DEFAULT_SEED)
        self._start(Builder(model), sync, retain)

    def _start(self, builder: Builder, sync: Any, retain: Any) -> None:
        super().__init__(builder.model, sync=sync, retain=retain)
        self._builder = builder
        self._outputs = Outputs(builder)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._model.dtype)

    @property
    def seed(self) -> int:
        return self._model.seed

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs, in the order of composing."""
        return list(self._model.inputs)

    @property
    def nodes(self) -> list[str]:
        """The names of the nodes, in the order of composing."""
        return list(self._model.nodes)

    @property
    def columns(self) -> Mapping[str, Columns]:
        """By input or target, the column names that `learn` saw, in the order that arrays take."""
        known = {name: self._model.columns(name) for name in (*self.inputs, *self.nodes)}
        return MappingProxyType({name: found[0] for name, found in known.items() if found})

    @property
    def outputs(self) -> list[str]:
        """The nodes that no other node reads, until you assign or edit it. None restores that."""
        if self._outputs._revision != self._model.revision:
            self._outputs = Outputs(self._builder)
        return self._outputs

    @outputs.setter
    def outputs(self, names: Names) -> None:
        self._builder.choose_outputs(names)

    def input(self, name: str, shape: Any, dtype: Any = None) -> Value:
        """Data that each example supplies: floats, or with `dtype` "int64" or "bool".

        A string in first place, as in `("time", 32)`, names a ragged axis. Inputs that share the
        name share their lengths.
        """
        return self._builder.input(name, shape, dtype)

    def parameter(
        self, name: str, array: Any, *, trainable: bool = True, bounds: Any = None
    ) -> Value:
        """A weight that starts as a copy of `array`.

        `bounds` is `(low, high)`, each a number, an array or None. `learn` clips the weight to them
        after each step, and values outside them are refused.
        """
        return self._builder.parameter(name, array, trainable=bool(trainable), bounds=bounds)

    def state(self, name: str, array: Any) -> Value:
        """Memory that lasts between minibatches and takes no gradient. `update` changes it."""
        return self._builder.state(name, array, resets=True)

    @overload
    def add(self, name: str, layer: SomeLayer) -> SomeLayer: ...
    @overload
    def add(self, name: str, layer: Composition) -> Nested: ...
    def add(self, name: str, layer: Layer | Composition) -> Any:
        """Register a layer's weights as `name.weight` and so on, and return it for calling.

        A composition nests in the same way and shares its weights: call the result with its inputs
        as keywords for a dict of its outputs.
        """
        return self._builder.add(name, layer)

    def _attach(self, outer: Builder, name: str, frozen: bool) -> Nested:
        return Nested(self._builder, outer, name, frozen)

    def node(self, name: str, value: ValueLike) -> Value:
        """Name a value, so that it can be a result or a target, and return it."""
        return self._builder.node(name, value)

    def update(self, state: Any, fn: Callable[..., Any], *values: Any) -> None:
        """After each minibatch, do `state = fn(state, *values)` for each example in order.

        `state` may be a tuple. Every example reads the state as it was before its minibatch.
        """
        self._builder.update(state, fn, values)

    def reset_state(self) -> None:
        """Restore each state's first value. Batch norm's statistics stay."""
        with Variable.lock:
            for variable in self._model.variables.values():
                if variable.initial is not None:
                    variable.assign(variable.initial)

    def select(self, inputs: Names = None, outputs: Names = None) -> Composition:
        """The part that computes `outputs` from `inputs`.

        It shares this one's weights, state, column names and random position. `inputs` may name
        nodes, which become inputs. `outputs` defaults to the last nodes that they reach.
        """
        part = Composition.__new__(Composition)
        part._start(select(self._builder, inputs, outputs), self._sync, self._retain)
        return part

    def state_dict(self) -> dict[str, Array]:
        """Copies of the weights and states, by name."""
        self._model.reveal()
        return {name: array.copy() for name, array in self._model.arrays().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Copy in arrays or tensors. Without `strict`, names may be missing or unknown."""
        load_weights(self._model, state_dict, strict=strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, weights, state, column names, optimizer and random position to one file.

        An existing file is replaced atomically. `gx.load` reads it back.
        """
        from graphc.saving import files

        files.write_atomically(path, self._encoded(None))

    def draw(self, path: str | os.PathLike[str] | None = None) -> Drawing:
        """A picture of the inputs, nodes and weights, which a notebook shows inline.

        With a `path` it is also written there, in the format that the suffix names.
        """
        from graphc.drawing import draw

        return draw(self._model, self.outputs, path)

    def to_torch(self) -> Any:
        """The batched `torch.nn.Module`, with a copy of the weights."""
        from graphc.torch.module import to_torch

        return to_torch(self._model, list(self._names(None)))

    def _checkpoint(self) -> Checkpoint:
        from graphc.saving.checkpoint import Checkpoint

        self._model.reveal()
        optimizer = OptimizerState.of(self.optimizer, self._model)
        return Checkpoint(self._builder, self._sync, self._retain, optimizer)

    def _resume(self, saved: Checkpoint) -> None:
        self._start(saved.builder, saved.sync, saved.retain)
        self.optimizer = saved.optimizer.restored(self._model)

    @classmethod
    def _resumed(cls, saved: Checkpoint) -> Self:
        net = cls.__new__(cls)
        net._resume(saved)
        return net

    def __getstate__(self) -> Pickled:
        apart: list[Optimizer] = []
        data = self._encoded(apart)
        return (data, *apart) if apart else data

    def _encoded(self, apart: list[Optimizer] | None) -> bytes:
        from graphc.saving.checkpoint import encode

        with at_one_step(self._model.variables.values()):
            return encode(self._checkpoint(), apart)

    def __setstate__(self, state: Pickled) -> None:
        from graphc.saving import checkpoint, files

        data, *apart = state if isinstance(state, tuple) else (state,)
        with files.refusing("The pickled composition"):
            self._resume(checkpoint.decode(*files.unpack(data), apart))

    def __deepcopy__(self, memo: dict[int, Any]) -> Composition:
        with at_one_step(self._model.variables.values()):
            return self._twin(memo)

    def _twin(self, memo: dict[int, Any]) -> Composition:
        """Nodes are immutable, so only the tables that hold them are copied."""
        old, saved = self._model, self._checkpoint()
        model = replace(
            old,
            inputs=dict(old.inputs),
            nodes=dict(old.nodes),
            variables=copy.deepcopy(old.variables, memo),
            updates=list(old.updates),
            position=copy.deepcopy(old.position, memo),
            origins=copy.deepcopy(old.origins, memo),
            frozen=copy.deepcopy(old.frozen, memo),
            headers=copy.deepcopy(old.headers, memo),
        )
        builder = Builder(model, self._builder.layers, self._builder.chosen_outputs)
        return self._resumed(saved._replace(builder=builder))

    def __copy__(self) -> Composition:
        return copy.deepcopy(self)

    def __str__(self) -> str:
        return summarize(self._model, self.outputs)

    def __repr__(self) -> str:
        return f"<Composition of {self.inputs} to {self.outputs}, {self._model.dtype}>"


def _precision(dtype: Any) -> Any:
    for name in ("float32", "float64"):
        if dtype is not None and dtype in (name, np.dtype(name), np.dtype(name).type):
            return name
    raise InputError(f'`dtype` is "float32" or "float64", not {dtype!r}.')
