"""The program of one learning step: the loss, its gradient and the optimizer's update."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

from graphc.driver.batched import LOSS, TRIAL_LOSSES, BatchedQuery
from graphc.ir.arrays import reduce
from graphc.ir.elementwise import absolute, eq, maximum, minimum, sqrt, where
from graphc.ir.leaves import EXAMPLES, constant, placeholder
from graphc.ir.node import Node
from graphc.ir.program import Gradient, Output, Program
from graphc.learning.optimizers import Coefficients, Optimizer

MAX_GRAD_NORM = "max_grad_norm"


class StepOptions(NamedTuple):
    """Those of `learn`'s options that change its program."""

    reduction: str = "mean"
    is_clipped: bool = False
    has_trial_losses: bool = False


def moment_name(parameter: str, moment: str) -> str:
    return f"<{moment} of {parameter}>"


def coefficient_name(group: int, coefficient: str) -> str:
    return f"{coefficient} {group}"


def learning_program(
    step: BatchedQuery, optimizer: Optimizer, groups: Mapping[str, int], options: StepOptions
) -> Program:
    """A step that halts on a loss that is not finite. `groups` share their coefficients."""
    share = step.loss(options.reduction)
    slopes = [Gradient()(share, weight) for weight in step.parameters.values()]
    loss, *slopes = step.team.totals([share, *slopes])
    if options.is_clipped and slopes:
        slopes = _clipped(slopes)
    updates, constants = dict(step.states), optimizer._constants()
    for (name, weight), slope in zip(step.parameters.items(), slopes, strict=True):
        moment = functools.partial(_moment, name, weight)
        coefficient = functools.partial(_coefficient, constants, groups[name], weight)
        new, moments = optimizer._step(weight, slope, moment, coefficient)
        updates[weight] = _within(weight, new, *step.bounds.get(name, ()))
        updates |= {moment(kind): value for kind, value in moments.items()}
    outputs = {LOSS: Output(loss)}
    if options.has_trial_losses and step.losses is not None:
        outputs[TRIAL_LOSSES] = Output(step.losses, EXAMPLES)
    return step.program(outputs, updates, ~(absolute(loss) < math.inf))


def _moment(name: str, weight: Node, kind: str) -> Node:
    return placeholder("variable", moment_name(name, kind), *weight.type)


def _coefficient(constants: Coefficients, group: int, weight: Node, kind: str) -> Node:
    if isinstance(number := constants.get(kind), float | int):
        return constant(number, weight.dtype)
    return placeholder("step", coefficient_name(group, kind), weight.dtype)


def _within(old: Node, new: Node, low: Node | None = None, high: Node | None = None) -> Node:
    """`new`, clipped. It says that what has not moved stays, so that a backend may skip that."""
    clipped = new if low is None else maximum(new, low)
    clipped = clipped if high is None else minimum(clipped, high)
    return new if clipped is new else where(eq(new, old), old, clipped)


def _clipped(gradients: list[Node]) -> list[Node]:
    """As `torch.nn.utils.clip_grad_norm_`."""
    norm = sqrt(functools.reduce(operator.add, (reduce(x * x, "sum") for x in gradients)))
    scale = minimum(placeholder("step", MAX_GRAD_NORM, norm.dtype) / (norm + 1e-6), 1)
    return [gradient * scale for gradient in gradients]
