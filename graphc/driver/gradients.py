"""`gradients`: one step of learning without its update."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from graphc.data.dataset import Dataset
from graphc.data.sampler import Steps, UnevenSampler
from graphc.data.working_set import even_cuts
from graphc.driver.backends import Backend
from graphc.driver.batched import LOSS, SUMS, BatchedQuery, batched
from graphc.driver.cache import ModelCache
from graphc.driver.compiled import FAULT, Compiled
from graphc.driver.objective import Objective
from graphc.driver.query import Query
from graphc.driver.runner import Runner
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.ir.program import Gradient, Output, Program
from graphc.model import Model, at_one_step

GRADIENT = "gradient:"


def gradients(
    cache: ModelCache,
    query: Query,
    objective: Objective,
    data: Dataset,
    backend: Backend,
    reduction: str,
    taken: int,
) -> tuple[float, dict[str, Array]]:
    """Of all the examples as one minibatch, with the noise that the next epoch would draw.

    Examples that are independent are taken in parts that fit in memory. The optimizer has `taken`
    so many steps.
    """
    if not data.count:
        raise InputError("there are no examples to take gradients on.")
    model, count = cache.model, data.count
    cuts = query.working_set.cuts(data, count) if query.is_divisible else even_cuts(count, count)
    with at_one_step(model.variables.values()):
        sampler = UnevenSampler(data, cuts, model.seed, model.epochs)
    steps = (sampler.steps(i, i + 1) for i in range(sampler.length))
    parts = differentiate(cache, query, objective, steps, backend, reduction, taken)
    if sampler.length == 1:
        return loss_and_gradients(model, *parts)
    totals: dict[str, Array] = {}
    counted = 0.0
    for size, outputs in zip(np.diff(cuts).tolist(), parts, strict=True):
        outputs.pop(FAULT, None)
        share = 1 if reduction == "sum" else outputs[SUMS].item(1) if query.ratios else size
        counted += share
        totals = {name: totals.get(name, 0) + share * x for name, x in outputs.items()}
    divisor = 1 if reduction == "sum" else counted or 1
    return loss_and_gradients(model, {name: x / divisor for name, x in totals.items()})


def differentiate(
    cache: ModelCache,
    query: Query,
    objective: Objective,
    steps: Iterable[Steps],
    backend: Backend,
    reduction: str,
    taken: int,
) -> Iterator[dict[str, Array]]:
    """The outputs of each of these steps: its loss, its gradients and the query's results."""
    step = batched(query, query.working_set.minibatch_size, differentiable=True)

    program = partial(gradient_program, step, reduction)
    compiled = step.compiled(Compiled, (gradient_program, reduction), program, backend)
    runner = Runner.acquire(cache, compiled)
    runner.load({**cache.model.variables, **objective.variables})
    scalars = objective.scalars(taken)
    for one in steps:
        block = compiled.block(one, scalars)
        outputs = compiled.allocate(block)
        runner.run(block, outputs)
        compiled.raise_fault(one, 0, outputs)
        yield outputs
    runner.release(cache)


def gradient_program(step: BatchedQuery, reduction: str) -> Program:
    loss = step.loss(reduction)
    slopes = {GRADIENT + name: Gradient()(loss, x) for name, x in step.parameters.items()}
    return step.program({name: Output(x) for name, x in (slopes | {LOSS: loss}).items()}, {})


def learned(query: Query) -> Iterable[str]:
    """The parameters that a gradient of the query's loss reaches."""
    return batched(query, query.working_set.minibatch_size, differentiable=True).parameters


def loss_and_gradients(
    model: Model, outputs: Mapping[str, Array]
) -> tuple[float, dict[str, Array]]:
    """From the outputs of `differentiate`, with a gradient for every name of a trainable weight."""
    found = {}
    for variable, (name, *tied) in model.variable_names().items():
        if model.learns(variable):
            gradient = outputs.get(GRADIENT + name)
            found[name] = np.zeros_like(variable.array) if gradient is None else gradient[0, ...]
            found |= {other: found[name].copy() for other in tied}
    return float(outputs[LOSS][0]), found
