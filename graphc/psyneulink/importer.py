"""Composing a circuit, and the options that teach it as PsyNeuLink would."""

from __future__ import annotations

from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import psyneulink as pnl

from graphc.composition import Composition
from graphc.learning.optimizers import SGD, Adam, Optimizer
from graphc.psyneulink.circuit import Circuit, is_memory, originals, weight_name
from graphc.psyneulink.components import Component, refusal
from graphc.psyneulink.functions import transfer_function
from graphc.psyneulink.losses import criterion, is_always_zero, loss_spec
from graphc.psyneulink.memory import ImportedMemory
from graphc.value import Value, ValueLike, asarray

_OPTIMIZERS: dict[str, type[SGD | Adam]] = {"sgd": SGD, "adam": Adam}


def translate(comp: Component) -> tuple[Composition, dict[str, Any], list[str]]:
    """The composition, the options for `learn`, and warnings."""
    translation = _Translation(Circuit(comp))
    return translation.net, translation.options(), translation.disagreements


def _name(mechanism: Component, index: int) -> str:
    return f"{mechanism.name}:{index}" if len(mechanism.input_ports) > 1 else str(mechanism.name)


def _width(port: Component) -> int:
    if np.ndim(port.defaults.value) != 1:
        raise refusal(port.owner, f"its port {port.name!r} does not hold a vector")
    return len(port.defaults.value)


class _Translation:
    def __init__(self, circuit: Circuit) -> None:
        self.net = Composition(dtype="float64")
        self.disagreements: list[str] = []
        self._circuit, self._comp, self._settings = circuit, circuit.comp, circuit.settings
        self._rates: dict[str, float] = {}
        self._values: dict[str, Value] = {}
        self._data = {
            port: self.net.input(_name(port.owner, port.position_in_mechanism), _width(port))
            for port in circuit.inputs
        }
        graph = {unit: circuit.senders(unit) for unit in circuit.units}
        for unit in TopologicalSorter(graph).static_order():
            if is_memory(unit):
                self._add_memory(unit)
            else:
                self._add_mechanism(unit)
        self.net.outputs = [self._output(self._source(port)) for port in circuit.outputs]

    def options(self) -> dict[str, Any]:
        comp = self._comp
        samples = [*self._circuit.outputs, *self._constructor_samples()]
        loss, reduction = criterion(comp, map(_width, samples))
        if is_always_zero(loss_spec(comp)):
            self.disagreements.append(
                f"PsyNeuLink's cross entropy is always 0 in PyTorch mode, so {comp.name!r} learns "
                "nothing there. graphc uses the cross entropy of the outputs as logits."
            )
        options: dict[str, Any] = {"loss": loss, "reduction": reduction}
        options["optimizer"] = self._optimizer()
        for name in ("minibatch_size", "optimizations_per_minibatch"):
            if (count := int(getattr(comp.defaults, name))) != 1:
                options[name] = count
        return options

    def _constructor_samples(self) -> list[Component]:
        samples = []
        for spec in self._comp.targets or ():
            if not isinstance(spec, tuple):
                raise refusal(spec, "a loss of its own is not supported; pass `loss=` to `learn`")
            sample, target = spec
            if not isinstance(target, str):
                raise refusal(target, "targets must come from data, not from inside the model")
            samples.append(sample if isinstance(sample, pnl.OutputPort) else sample.output_port)
        return samples

    def _optimizer(self) -> Optimizer:
        comp = self._comp
        if comp.optimizer_type not in _OPTIMIZERS:
            raise refusal(comp, f"its optimizer {comp.optimizer_type!r} is not supported")
        lr = self._rate(None)
        lr = float(comp.class_defaults.learning_rate) if lr is None else lr
        # A rate also covers the names that extend its own with a dot, so those get theirs.
        rates = {name: rate for name, rate in self._rates.items() if rate != lr or "." in name}
        return _OPTIMIZERS[comp.optimizer_type](
            lr, weight_decay=float(comp.weight_decay), rates=rates
        )

    def _rate(self, projection: Component | None) -> float | None:
        """PsyNeuLink's own ruling among the many places that may give one. None if frozen."""
        context = self._settings.context(self._comp, "learning_rate")
        rate = self._comp._get_optimizer_param_value("learning_rate", context, projection)
        return None if rate is None or rate is False else float(rate)

    def _add_mechanism(self, mechanism: Component) -> None:
        if isinstance(mechanism, pnl.TransferMechanism):
            self._settings.require(mechanism, mechanism, integrator_mode=False, noise=0, clip=None)
        if getattr(mechanism, "exclude_from_gradient_calc", False):
            raise refusal(mechanism, "`exclude_from_gradient_calc` is not supported")
        for index, port in enumerate(mechanism.input_ports):
            received = self._received(port)
            function = transfer_function(mechanism, index, self._settings)
            self._define(_name(mechanism, index), function(received))
            if difference := function.disagreement():
                self._warn(mechanism, difference)

    def _add_memory(self, em: Component) -> None:
        repeats = self._comp.defaults.optimizations_per_minibatch
        if repeats > 1:
            self._settings.require(em, em, store_on_optimization=pnl.LAST)
        memory = self.net.add(em.name, ImportedMemory(em, self._settings))
        given = {
            field.name: self._define(field.input_node.name, self._received(port))
            for field, port in zip(em.fields, Circuit.input_ports(em), strict=True)
        }
        weights = {field.name: self._slot_weights(field) for field in em.key_fields}
        retrieved = memory.retrieve(given, weights)
        for field in em.fields:
            self._define(field.retrieved_node.name, retrieved[field.name])
        if memory.normalize:
            self._warn(em, "divides by the norm of the whole memory instead of taking cosines")
        if memory.normalize and memory.has_empty_keys():
            self.disagreements.append(
                f"{em.name!r} holds keys of all zeros. PsyNeuLink's `run` divides by their norm, "
                "and retrieves nothing until they are overwritten. graphc gives them a cosine of 0."
            )

    def _slot_weights(self, field: Component) -> ValueLike:
        if field.weight_node is None:
            return 1.0
        weight = np.asarray(field.weight_node.input_port.defaults.variable).item()
        return float(weight) * self._matrix(field.weight_projection)[0]

    def _define(self, name: str, value: Value) -> Value:
        """An input has its mechanism's name already, so what that computes from it has none."""
        self._values[name] = value if name in self.net.inputs else self.net.node(name, value)
        return self._values[name]

    def _output(self, name: str) -> str:
        if name in self.net.nodes:
            return name
        self.net.node(f"{name} [OUTPUT]", self._values[name])
        return f"{name} [OUTPUT]"

    def _received(self, port: Component) -> Value:
        mechanism, width = port.owner, _width(port)
        if type(port.function) is pnl.LinearCombination:
            plain_sum = {"operation": pnl.SUM, "weights": None, "exponents": None}
            self._settings.require(mechanism, port.function, **plain_sum, scale=1, offset=0)
        else:
            self._require_identity(port)
        terms = [self._data[port]] if port in self._data else []
        for projection, sender in self._circuit.links[port]:
            terms.append(self._values[self._source(sender)] @ self._matrix(projection))
        if not terms:  # a bias
            return asarray(np.ravel(port.defaults.variable)[:width].astype(np.float64))
        return sum(terms[1:], terms[0])

    def _source(self, port: Component) -> str:
        """The name of the value that an output port repeats."""
        mechanism, spec = port.owner, port._variable_spec
        self._require_identity(port)
        match spec[0] if isinstance(spec, list) and len(spec) == 1 else spec:
            case (pnl.OWNER_VALUE, int(index)):
                name = _name(mechanism, index % len(mechanism.input_ports))
            case _:
                raise refusal(mechanism, f"its port {port.name!r} is not one item of its value")
        if name not in self._values:
            raise refusal(mechanism, "only the retrieved fields of a memory can be read")
        return name

    def _require_identity(self, port: Component) -> None:
        if type(port.function) is not pnl.Linear:
            raise refusal(port.owner, f"its port {port.name!r} has a function of its own")
        self._settings.require(port.owner, port.function, slope=1, intercept=0, scale=1, offset=0)

    def _matrix(self, projection: Component) -> Value:
        settings, named = self._settings, originals(projection)[-1]
        function = projection.function
        if type(named) is not pnl.MappingProjection or type(function) is not pnl.MatrixTransform:
            raise refusal(named, "only a MappingProjection with a plain matrix is supported")
        settings.require(named, named, weight=None, exponent=None)
        settings.require(named, function, operation=pnl.DOT_PRODUCT, normalize=False)
        # A memory takes no optimization steps unless it is nested.
        learns = (
            projection.learnable and not named.exclude_in_autodiff and not is_memory(self._comp)
        )
        rate = self._rate(projection) if learns else None
        name = weight_name(projection)
        if rate is not None:
            self._rates[name] = rate
        matrix = np.asarray(settings.get(projection, "matrix"), np.float64)
        return self.net.parameter(name, matrix, trainable=rate is not None)

    def _warn(self, component: Component, difference: str) -> None:
        warning = (
            f"PsyNeuLink trains {component.name!r} by another formula than it runs: in PyTorch "
            f"mode it {difference}. graphc follows `run` for both, so their losses will differ."
        )
        if warning not in self.disagreements:
            self.disagreements.append(warning)
