"""`run` and validation: a pass over some data that learns nothing."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.data.dataset import Dataset, Field, Results, split
from graphc.data.sampler import Sampler, UnevenSampler
from graphc.driver.backends import Backend
from graphc.driver.batched import TRIAL_LOSSES, BatchedQuery, batched
from graphc.driver.cache import ModelCache
from graphc.driver.claims import in_turn
from graphc.driver.compiled import Compiled
from graphc.driver.pace import Pace
from graphc.driver.progress import Progress
from graphc.driver.query import Query
from graphc.driver.runner import Runner
from graphc.errors import BackendError
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ir.program import Output, Program
from graphc.model import Model, Variable
from graphc.ragged import Ragged


def run_size(query: Query, minibatch_size: int | None) -> int:
    """The most examples in a step of `run`."""
    return minibatch_size or (1 if query.states else query.footprint.minibatch_size)


def running_program(step: BatchedQuery) -> Program:
    losses = {} if step.losses is None else {TRIAL_LOSSES: Output(step.losses, EXAMPLES)}
    return step.program(losses, step.states)


def compile_run(query: Query, minibatch_size: int | None, backend: Backend) -> Compiled:
    step = batched(query, run_size(query, minibatch_size), differentiable=False)
    return step.compiled("run", lambda: running_program(step), backend)


def run(
    cache: ModelCache,
    query: Query,
    compiled: Compiled,
    data: Dataset,
    size: int | None,
    *,
    batched_results: bool = False,
    progress: bool | None = False,
) -> Results:
    """The query's results, in minibatches of `size` if that is given."""
    model = cache.model
    rows = {field: _room_for(field, data) for field in query.results}
    into = {field.column: (field.axis, array) for field, array in rows.items()}
    states = [model.variables[name] for name in compiled.updated]
    with in_turn(states), Progress(progress, data.count, "example") as bar:
        counter = model.count_run()
        try:
            sampler = _sampler(model, query, data, size, counter)
            _evaluate(cache, compiled, sampler, model.variables, into, bar)
        except BaseException:
            model.uncount_run(counter)
            raise
    results: Results = {
        field.name: x if field.axis == EXAMPLES else Ragged(x, data.offsets[field.axis])
        for field, x in rows.items()
    }
    if batched_results:
        bounds = sampler.steps(0, sampler.length).bounds if data.count else np.zeros(1, np.int64)
        return {name: split(examples, bounds) for name, examples in results.items()}
    return results


def example_losses(
    cache: ModelCache,
    query: Query,
    data: Dataset,
    backend: Backend,
    variables: Mapping[str, Variable],
) -> Array:
    """Each example's loss, as the next `run` would find it. The states stay as they are."""
    model, compiled = cache.model, compile_run(query, None, backend)
    losses = np.empty(data.count, model.dtype)
    sampler = _sampler(model, query, data, None, model.runs)
    copies = {**variables, **{name: Variable(variables[name].array) for name in compiled.updated}}
    _evaluate(cache, compiled, sampler, copies, {TRIAL_LOSSES: (EXAMPLES, losses)}, Progress(False))
    return losses


def _sampler(model: Model, query: Query, data: Dataset, size: int | None, counter: int) -> Sampler:
    """Minibatches of `size`, or without one, as large as is useful and fits in memory."""
    most = run_size(query, size)
    for statistics in query.statistics if data.count else ():
        statistics.check(model, data, most)
    if size or query.states:
        return Sampler(data, most, model.seed, counter)
    cuts = query.footprint.cuts(data, most)
    if query.statistics:  # they need two examples
        inner = cuts[1:-1]
        cuts = np.unique([0, *(inner - inner % 2)[inner < data.count - 1], data.count])
    return UnevenSampler(data, cuts, model.seed, counter)


def _room_for(field: Field, data: Dataset) -> Array:
    try:
        return np.empty((data.rows(field.axis), *field.shape), field.dtype)
    except (MemoryError, ValueError) as error:  # the second past 2**63 bytes
        raise BackendError(
            f"the results of {field.label} do not fit in memory ({error}). Run fewer examples at "
            "a time, or choose other `outputs`."
        ) from None


def _evaluate(
    cache: ModelCache,
    compiled: Compiled,
    sampler: Sampler,
    variables: Mapping[str, Variable],
    into: Mapping[str, tuple[str, Array]],
    bar: Progress,
) -> None:
    """Fill arrays, each with rows along an axis. States change only if every step succeeds."""
    if not sampler.length:
        return
    runner, pace, done = Runner.acquire(cache, compiled), Pace(compiled, sampler), 0
    runner.load(variables)
    while done < sampler.length:
        steps = pace.begin(done, sampler.length)
        assert isinstance(steps.examples, slice)
        block, rows_in = compiled.block(steps, {}), sampler.data.rows_in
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
    runner.release(cache)
