"""The program of one learning step: the loss, its gradient and the optimizer's update."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from graphc.driver.batched import LOSS, TRIAL_LOSSES, BatchedQuery, Kind
from graphc.ir.arrays import reduce
from graphc.ir.elementwise import absolute, eq, maximum, minimum, sqrt, where
from graphc.ir.leaves import EXAMPLES, placeholder
from graphc.ir.node import Node
from graphc.ir.program import Gradient, Output, Program
from graphc.learning.optimizers.descent import Descent
from graphc.learning.options import LearnOptions

MAX_GRAD_NORM = "max_grad_norm"


class StepOptions(NamedTuple):
    """Those of `learn`'s options that change its program."""

    reduction: str = "mean"
    is_clipped: bool = False
    has_trial_losses: bool = False


def compiled_step(
    kind: type[Kind], step: BatchedQuery, descent: Descent, options: LearnOptions
) -> Kind:
    is_clipped = options.max_grad_norm is not None
    chosen = StepOptions(options.reduction, is_clipped, options.needs_trial_losses)
    make = functools.partial(learning_program, step, descent, chosen)
    return step.compiled(kind, (chosen, descent.key), make, options.backend)


def learning_program(step: BatchedQuery, descent: Descent, options: StepOptions) -> Program:
    """A step that halts on a loss that is not finite."""
    share = step.loss(options.reduction)
    slopes = [Gradient()(share, weight) for weight in step.parameters.values()]
    loss, *slopes = step.team.totals([share, *slopes])
    if options.is_clipped and slopes:
        slopes = _clipped(slopes)
    updates = step.states | descent.step(dict(zip(step.parameters, slopes, strict=True)))
    for name, weight in step.parameters.items():
        updates[weight] = _within(weight, updates[weight], *step.bounds.get(name, ()))
    outputs = {LOSS: Output(loss)}
    if options.has_trial_losses and step.losses is not None:
        outputs[TRIAL_LOSSES] = Output(step.losses, EXAMPLES)
    return step.program(outputs, updates, ~(absolute(loss) < math.inf))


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
