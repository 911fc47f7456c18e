"""The graph behind a module, batched and lowered for each precision and mode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphc.composing.builder import Builder, name_of
from graphc.data.checks import Faults, describe_failure, find_checks
from graphc.data.dataset import Dataset
from graphc.data.schema import field_of, required_inputs
from graphc.driver.updates import next_states
from graphc.errors import InputError
from graphc.ir.arrays import filled_with
from graphc.ir.example import NOISE_KEY, Checked
from graphc.ir.graph import substitute
from graphc.ir.leaves import (
    EXAMPLES,
    as_node,
    axis_size,
    constant,
    lengths_column,
    placeholder,
)
from graphc.ir.node import Node, is_float
from graphc.ir.program import placeholders
from graphc.model import Model, Variable
from graphc.passes import Batcher, specialize
from graphc.ragged import Ragged, offsets_of
from graphc.saving.checkpoint import Checkpoint, decode, encode
from graphc.saving.files import unpack
from graphc.torch.module.function import Function
from graphc.torch.module.inputs import Batch, Inputs
from graphc.torch.module.staged import prepared

_FAULT, _NOISE = "fault", name_of(NOISE_KEY)


class Graphs:
    """Immutable, apart from its cache, so that copies of a module can share it."""

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        self._model = replace(
            model,
            inputs=dict(model.inputs),
            nodes=dict(model.nodes),
            variables={
                name: Variable(x.array, resets=x.is_transient, is_transient=x.is_transient)
                for name, x in model.variables.items()
            },
            updates=list(model.updates),
        )
        self.inputs = list(model.inputs)
        self.outputs = list(outputs)
        self.updated = {name_of(state) for update in model.updates for state in update.states}
        self.transient = {name for name, x in model.variables.items() if x.is_transient}
        self._lowered: dict[tuple[str, bool], Forward] = {}

    def forward(self, precision: str, training: bool) -> Forward:
        if (precision, training) not in self._lowered:
            model = replace(self._model, dtype=precision)  # type: ignore[arg-type]
            self._lowered[precision, training] = Forward(model, self.outputs, training)
        return self._lowered[precision, training]

    def __deepcopy__(self, memo: dict[int, Any]) -> Graphs:
        return self

    def __getstate__(self) -> bytes:
        return encode(Checkpoint(Builder(self._model, outputs=self.outputs), {}, {}))

    def __setstate__(self, state: bytes) -> None:
        builder = decode(*unpack(state)).builder
        Graphs.__init__(self, builder.model, builder.outputs)


class Forward:
    """One call of a module. For a model without loops, Dynamo can trace all of it."""

    def __init__(self, model: Model, names: Sequence[str], training: bool) -> None:
        asked = [model.nodes[name] for name in names]
        states = next_states(model, asked, training=training, repeated=False)
        roots = specialize([*asked, *states.values()], model.dtype, training)
        self._inputs = Inputs(model, required_inputs(model.inputs, roots))
        self._states = [name_of(state) for state in states]
        self._axes = {name: _axis_name(name, x) for name, x in zip(names, roots, strict=False)}
        self._function, checks = _lowered(model, roots, self._axes, self._states)
        self._faults = Faults(checks, find_checks(roots))
        self._fields = [field_of("input", n, x, model.dtype) for n, x in model.inputs.items()]

    def __call__(
        self, variables: Mapping[str, Tensor], inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The results by node, and the new states."""
        devices = [tensor.device for tensor in variables.values()]
        batch = self._inputs.read(inputs, named, devices[0] if devices else None)
        # A state is about to be changed in place, but the backward pass needs it as it was.
        tensors = {n: x.clone() if n in self._states else x for n, x in variables.items()}
        tensors.update(batch.columns)
        if _NOISE in self._function.tensors:
            count = batch.sizes[EXAMPLES]
            tensors[_NOISE] = torch.randint(2**62, (count,), device=batch.device)
        found = self._function(batch.device, batch.sizes, tensors)
        if _FAULT in found:
            self._check(found[_FAULT], batch)
        results: dict[str, Any] = {}
        for name, axis in self._axes.items():
            results[name] = found[f"node:{name}"]
            if axis in batch.lengths:
                results[name] = list(results[name].split(batch.lengths[axis]))
            elif axis != EXAMPLES:
                results[name] = list(results[name].split(found[lengths_column(axis)].tolist()))
        return results, {name: found[f"state:{name}"] for name in self._states}

    def _check(self, fault: Tensor, batch: Batch) -> None:
        if torch.compiler.is_compiling():
            torch._assert_async((fault == 0).all(), "an index is out of range")
        elif not fault.is_meta:
            plain = torch.func.debug_unwrap(fault)  # under vmap: those of all the mapped calls
            for *call, example in plain.nonzero()[:1].tolist():
                code = int(plain[(*call, example)])
                if call or batch.is_mapped:
                    raise InputError(describe_failure(self._faults.ops[code - 1], example))
                raise InputError(self._faults.explain(code, self._on_host(batch), example, 0))

    def _on_host(self, batch: Batch) -> Dataset:
        data = Dataset()
        for field in self._fields:
            if field.column in batch.columns:
                # Under `torch.func.grad`, a tensor cannot be viewed as an array.
                plain = torch.func.debug_unwrap(batch.columns[field.column])
                rows = np.array(plain.tolist(), field.dtype).reshape(plain.shape)
                lengths = np.array(batch.lengths.get(field.axis, ()), np.int64)
                data.add(field, Ragged(rows, offsets_of(lengths)) if len(lengths) else rows)
        return data


def _axis_name(name: str, node: Node) -> str:
    """What a result's rows run along. A length such as that of `x[1:]` is an axis of its own."""
    if not node.shape or isinstance(node.shape[0], int):
        return EXAMPLES
    return f"<{name}>" if node.shape[0].operands else name_of(node.shape[0])


def _lowered(
    model: Model, roots: Sequence[Node], axes: Mapping[str, str], states: Sequence[str]
) -> tuple[Function, list[Checked]]:
    # A `while_loop` is made differentiable only if it reads a variable, so for now all inputs do.
    one = placeholder("variable", "<one>", model.dtype)
    floats = [x for x in placeholders(roots, "data").values() if is_float(x.dtype)]
    roots = substitute(roots, {x: x * one for x in floats})

    batcher = Batcher(axis_size(EXAMPLES), differentiable=True)
    nodes = {}
    for (name, axis), root in zip(axes.items(), roots, strict=False):
        nodes[f"node:{name}"] = batcher.rows(root)
        if axis == f"<{name}>":
            nodes[lengths_column(axis)] = batcher.rows(as_node(root.shape[0]))
    for name, root in zip(states, roots[len(axes) :], strict=True):
        nodes[f"state:{name}"] = batcher.shared(root)
    if (fault := batcher.fault()) is not None and filled_with(fault) != 0:
        nodes[_FAULT] = fault

    results = prepared(substitute(list(nodes.values()), {one: constant(1, model.dtype)}))
    return Function(dict(zip(nodes, results, strict=True))), batcher.checks
