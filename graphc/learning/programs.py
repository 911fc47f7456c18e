"""Batched programs: one step of running, of taking gradients, or of learning."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

from graphc.ir.arrays import filled_with, reduce
from graphc.ir.elementwise import absolute, cast, minimum, sqrt
from graphc.ir.leaves import EXAMPLES, Placeholder, as_node, placeholder
from graphc.ir.node import Node
from graphc.ir.program import Gradient, Output, Program
from graphc.learning.checks import Faults
from graphc.learning.futility import has_slope
from graphc.learning.optimizers import Optimizer
from graphc.learning.query import Query
from graphc.learning.team import ALONE, Team
from graphc.passes import reached

LOSS, TRIAL_LOSSES, FAULT = "loss", "trial losses", "fault"
MAX_GRAD_NORM = "max_grad_norm"
_LARGE_MINIBATCH = 1 << 14


def gradient_name(parameter: str) -> str:
    return f"gradient:{parameter}"


def moment_name(parameter: str, moment: str) -> str:
    return f"<{moment} of {parameter}>"


def coefficient_name(group: int, coefficient: str) -> str:
    return f"{coefficient} {group}"


class Plan(NamedTuple):
    program: Program
    checks: Faults
    """What the numbers in the output `FAULT` stand for."""
    moments: Mapping[str, tuple[str, str]] = {}
    """The parameter and the kind of each variable that belongs to the optimizer."""


class Forward:
    """A query, batched for minibatches of at most about `examples`; of exactly one if it is 1."""

    def __init__(
        self, query: Query, examples: int, team: Team = ALONE, *, differentiable: bool
    ) -> None:
        self._examples = min(examples, _LARGE_MINIBATCH)
        self._size, self._team = team.minibatch_size(examples), team
        batcher = team.batcher(examples, differentiable=differentiable)
        self._losses = None if query.loss is None else batcher.rows(query.loss)
        self._outputs = {
            field.column: Output(batcher.rows(node), field.axis)
            for field, node in query.results.items()
        }
        self._states = {state: batcher.shared(new) for state, new in query.states.items()}
        self._checks = Faults(batcher.checks, query.checks)
        self._faulted = None
        if (fault := batcher.fault()) is not None and filled_with(fault) != 0:
            self._outputs[FAULT] = Output(fault, EXAMPLES)
            self._faulted = team.totals([reduce(fault, "sum")])[0] > 0
        self.parameters: dict[str, Node] = {}
        """The trainable variables that the loss depends on, in the model's order."""
        if differentiable and self._losses is not None:
            nodes = reached(reduce(self._losses, "sum"))
            found = {node.op.name: node for node in nodes if isinstance(node.op, Placeholder)}
            for name, variable in query.model.variables.items():
                if variable.trainable and name in found:
                    self.parameters[name] = found[name]

    @functools.cached_property
    def can_learn(self) -> bool:
        """Whether a step could change a state, or a weight by its gradient."""
        return bool(self._states) or has_slope(self._loss("sum"), self.parameters.values())

    def running(self) -> Plan:
        outputs = dict(self._outputs)
        if self._losses is not None:
            outputs[TRIAL_LOSSES] = Output(self._losses, EXAMPLES)
        return Plan(Program(outputs, self._states, self._faulted, self._examples), self._checks)

    def differentiating(self, reduction: str) -> Plan:
        loss = self._loss(reduction)
        outputs = {
            gradient_name(n): Output(Gradient()(loss, x)) for n, x in self.parameters.items()
        }
        outputs |= self._outputs | {LOSS: Output(loss)}
        return Plan(Program(outputs, {}, self._faulted, self._examples), self._checks)

    def learning(
        self,
        reduction: str,
        optimizer: Optimizer,
        groups: Mapping[str, int],
        *,
        clipped: bool,
        trial_losses: bool,
    ) -> Plan:
        """Parameters of one group share the optimizer's coefficients."""
        share = self._loss(reduction)
        slopes = [Gradient()(share, x) for x in self.parameters.values()]
        loss, *slopes = self._team.totals([share, *slopes])
        outputs = self._outputs | {LOSS: Output(loss)}
        if trial_losses and self._losses is not None:
            outputs[TRIAL_LOSSES] = Output(self._losses, EXAMPLES)
        gradients = dict(zip(self.parameters, slopes, strict=True))
        if clipped and gradients:
            gradients = _clipped(gradients)
        updates, moments = dict(self._states), {}
        for name, weight in self.parameters.items():
            moment = functools.partial(_moment, name, weight)
            coefficient = functools.partial(_coefficient, groups[name], weight)
            updates[weight], new = optimizer._step(weight, gradients[name], moment, coefficient)
            for kind, value in new.items():
                updates[moment(kind)] = value
                moments[moment_name(name, kind)] = name, kind
        halt = ~(absolute(loss) < math.inf)
        if self._faulted is not None:
            halt = halt | self._faulted
        return Plan(Program(outputs, updates, halt, self._examples), self._checks, moments)

    def _loss(self, reduction: str) -> Node:
        assert self._losses is not None
        total = reduce(self._losses, "sum")
        if reduction == "sum" or self._size == 1:
            return total
        return total / cast(as_node(self._size), total.dtype)


def _moment(name: str, weight: Node, kind: str) -> Node:
    return placeholder("variable", moment_name(name, kind), *weight.type)


def _coefficient(group: int, weight: Node, kind: str) -> Node:
    return placeholder("step", coefficient_name(group, kind), weight.dtype)


def _clipped(gradients: dict[str, Node]) -> dict[str, Node]:
    """As `torch.nn.utils.clip_grad_norm_`."""
    squares = [reduce(gradient * gradient, "sum") for gradient in gradients.values()]
    norm = sqrt(functools.reduce(operator.add, squares))
    scale = minimum(placeholder("step", MAX_GRAD_NORM, norm.dtype) / (norm + 1e-6), 1)
    return {name: gradient * scale for name, gradient in gradients.items()}
