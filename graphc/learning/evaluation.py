"""The calls that learn nothing: `run`, `gradients` and validation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from graphc.errors import BackendError, InputError
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.learning.cache import Cache
from graphc.learning.claims import in_turn
from graphc.learning.compiled import Compiled, Pace
from graphc.learning.data import Dataset, Field
from graphc.learning.footprint import even_cuts
from graphc.learning.history import Results, split
from graphc.learning.objective import Objective
from graphc.learning.options import Backend
from graphc.learning.programs import FAULT, LOSS, TRIAL_LOSSES, Forward, gradient_name
from graphc.learning.progress import Progress
from graphc.learning.query import Query
from graphc.learning.schedule import Schedule, Steps, UnevenSchedule
from graphc.model import Model, Variable, at_one_step
from graphc.ragged import Ragged


def compile_run(cache: Cache, query: Query, size: int, backend: Backend) -> Compiled:
    return cache.get(
        ("run", query, size, backend),
        lambda: Compiled(Forward(query, size, differentiable=False).running(), backend),
    )


def run_size(query: Query, minibatch_size: int | None) -> int:
    """The most examples in a step of `run`."""
    return minibatch_size or (1 if query.states else query.footprint.minibatch_size)


def _run_schedule(query: Query, data: Dataset, size: int | None, counter: int) -> Schedule:
    """Minibatches of `size`, or without one, as large as is useful and fits in memory."""
    most, seed = run_size(query, size), query.model.seed
    for statistics in query.statistics if data.count else ():
        statistics.check(data, most)
    if size or query.states:
        return Schedule(data, most, seed, counter)
    cuts = query.footprint.cuts(data, most)
    if query.statistics:  # they need two examples
        inner = cuts[1:-1]
        cuts = np.unique([0, *(inner - inner % 2)[inner < data.count - 1], data.count])
    return UnevenSchedule(data, cuts, seed, counter)


def run(
    compiled: Compiled,
    query: Query,
    data: Dataset,
    size: int | None,
    *,
    batched_results: bool = False,
    progress: bool | None = False,
) -> Results:
    model = query.model
    rows = {field: _room_for(field, data) for field in query.results}
    with (
        in_turn(model.variables[name] for name in compiled.updated),
        _counted(model) as counter,
        Progress(progress, data.count, "example") as bar,
    ):
        schedule = _run_schedule(query, data, size, counter)
        into = {field.column: (field.axis, array) for field, array in rows.items()}
        _evaluate(compiled, schedule, model.variables, into, bar)
    results: Results = {field.name: _examples(field, x, data) for field, x in rows.items()}
    if batched_results:
        bounds = schedule.steps(0, schedule.length).bounds if data.count else np.zeros(1, np.int64)
        return {name: split(examples, bounds) for name, examples in results.items()}
    return results


def _room_for(field: Field, data: Dataset) -> Array:
    try:
        return np.empty((data.rows(field.axis), *field.shape), field.dtype)
    except (MemoryError, ValueError) as error:  # the second past 2**63 bytes
        raise BackendError(
            f"the results of {field.label} do not fit in memory ({error}). Run fewer examples at "
            "a time, or choose other `outputs`."
        ) from None


def _examples(field: Field, rows: Array, data: Dataset) -> Array | Ragged:
    return rows if field.axis == EXAMPLES else Ragged(rows, data.offsets[field.axis])


@contextlib.contextmanager
def _counted(model: Model) -> Iterator[int]:
    counter = model.count_run()
    try:
        yield counter
    except BaseException:
        model.uncount_run(counter)
        raise


def _evaluate(
    compiled: Compiled,
    schedule: Schedule,
    variables: Mapping[str, Variable],
    into: Mapping[str, tuple[str, Array]],
    bar: Progress,
) -> None:
    """Fill arrays, each with rows along an axis. States change only if every step succeeds."""
    if not schedule.length:
        return
    runner, pace, done = compiled.acquire(), Pace(compiled, schedule), 0
    runner.load(variables)
    while done < schedule.length:
        steps = pace.begin(done, schedule.length)
        assert isinstance(steps.examples, slice)
        block, rows_in = compiled.block(steps, {}), schedule.data.rows_in
        parts = {name: x[rows_in(axis, steps.examples)] for name, (axis, x) in into.items()}
        outputs = compiled.allocate(block, parts)
        runner.run(block, outputs)
        if runner.session.completed < block.steps:
            compiled.raise_fault(steps, runner.session.completed, outputs)
        pace.end(steps)
        bar.show(steps.examples.stop)
        done = steps.stop
    if compiled.updated:
        runner.store(variables)
    compiled.release(runner)


def example_losses(
    compiled: Compiled, query: Query, data: Dataset, variables: Mapping[str, Variable]
) -> Array:
    """Each example's loss, as the next `run` would find it. The states stay as they are."""
    model = query.model
    losses = np.empty(data.count, model.dtype)
    schedule = _run_schedule(query, data, None, model.runs)
    variables = {**variables, **{x: Variable(variables[x].array) for x in compiled.updated}}
    _evaluate(compiled, schedule, variables, {TRIAL_LOSSES: (EXAMPLES, losses)}, Progress(False))
    return losses


def gradients(
    cache: Cache,
    query: Query,
    objective: Objective,
    data: Dataset,
    backend: Backend,
    reduction: str,
) -> tuple[float, dict[str, Array]]:
    """Of all the examples as one minibatch, with the noise that the next epoch would draw."""
    if not data.count:
        raise InputError("there are no examples to take gradients on.")
    model, count = cache.model, data.count
    cuts = even_cuts(count, count) if query.statistics else query.footprint.cuts(data, count)
    with at_one_step(model.variables.values()):
        schedule = UnevenSchedule(data, cuts, model.seed, model.epochs)
    steps = (schedule.steps(i, i + 1) for i in range(schedule.length))
    parts = differentiate(cache, query, objective, steps, backend, reduction)
    if schedule.length == 1:
        return loss_and_gradients(model, *parts)
    totals: dict[str, Array] = {}
    for size, outputs in zip(np.diff(cuts).tolist(), parts, strict=True):
        outputs.pop(FAULT, None)
        share = size / count if reduction == "mean" else 1
        totals = {name: totals.get(name, 0) + share * x for name, x in outputs.items()}
    return loss_and_gradients(model, totals)


def differentiate(
    cache: Cache,
    query: Query,
    objective: Objective,
    steps: Iterable[Steps],
    backend: Backend,
    reduction: str,
) -> Iterator[dict[str, Array]]:
    """The outputs of each of these steps of learning, without its update."""

    def compile_gradients() -> Compiled:
        forward = Forward(query, query.footprint.minibatch_size, differentiable=True)
        return Compiled(forward.differentiating(reduction), backend)

    compiled = cache.get((query, reduction, backend), compile_gradients)
    runner = compiled.acquire()
    runner.load({**cache.model.variables, **objective.variables})
    for step in steps:
        block = compiled.block(step, {})
        outputs = compiled.allocate(block, {})
        runner.run(block, outputs)
        compiled.raise_fault(step, 0, outputs)
        yield outputs
    compiled.release(runner)


def loss_and_gradients(
    model: Model, outputs: Mapping[str, Array]
) -> tuple[float, dict[str, Array]]:
    found = {}
    for variable, (name, *tied) in model.variable_names().items():
        if model.learns(variable):
            gradient = outputs.get(gradient_name(name))
            found[name] = np.zeros_like(variable.array) if gradient is None else gradient[0, ...]
            found |= {other: found[name].copy() for other in tied}
    return float(outputs[LOSS][0]), found
