"""`run` and validation: a pass over some data that learns nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from graphc.data.dataset import Dataset, Field, Results, split
from graphc.data.sampler import Sampler, TiledSampler, UnevenSampler
from graphc.driver.backends import Backend
from graphc.driver.batched import SUMS, TRIAL_LOSSES, BatchedQuery, batched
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
    return minibatch_size or (1 if query.states else query.working_set.minibatch_size)


def running_program(step: BatchedQuery) -> Program:
    losses = {} if step.losses is None else {TRIAL_LOSSES: Output(step.losses, EXAMPLES)}
    return step.program(losses, step.states)


def compile_run(query: Query, minibatch_size: int | None, backend: Backend) -> Compiled:
    step = batched(query, run_size(query, minibatch_size), differentiable=False)
    return step.compiled(Compiled, "run", lambda: running_program(step), backend)


class RunOptions(NamedTuple):
    minibatch_size: int | None = None
    batched_results: bool = False
    progress: bool | None = False
    seed: int | None = None
    repeats: int | None = None


def run(
    cache: ModelCache, query: Query, compiled: Compiled, data: Dataset, options: RunOptions
) -> Results:
    """The query's results for every example."""
    model, repeats = cache.model, options.repeats
    rows = {
        field: room_for(field, (repeats or 1) * data.rows(field.axis)) for field in query.results
    }
    into = {field.column: (field.axis, array) for field, array in rows.items()}
    states = [model.variables[name] for name in compiled.updated]
    with (
        in_turn(states),
        _noise_position(model, options.seed) as (seed, counter),
        Progress(options.progress, data.count * (repeats or 1), "example") as bar,
    ):
        sampler = _sampler(model, query, data, options.minibatch_size, seed, counter)
        if repeats is None:
            _evaluate(cache, compiled, sampler, model.variables, into, bar)
        else:
            for part in _repeated(query, sampler, options):
                variables = _with_own_states(compiled, model.variables)
                _evaluate(cache, compiled, part, variables, into, bar)
    cuts = None
    if options.batched_results:
        cuts = sampler.steps(0, sampler.length).bounds if data.count else np.zeros(1, np.int64)
    return {field.name: arranged(field, x, data, cuts, repeats) for field, x in rows.items()}


@contextmanager
def _noise_position(model: Model, seed: int | None) -> Iterator[tuple[int, int]]:
    """The seed and the counter of a call's noise. Only a call with no `seed` moves the model's."""
    if seed is not None:
        yield seed, 0
        return
    counter = model.count_run()
    try:
        yield model.seed, counter
    except BaseException:
        model.uncount_run(counter)
        raise


def _repeated(query: Query, sampler: Sampler, options: RunOptions) -> Iterator[Sampler]:
    """Samplers for all of the repeats. Few examples that are independent share steps."""
    data, repeats, copies = sampler.data, options.repeats or 1, 1
    if sampler.length == 1 and not (options.minibatch_size or query.states or query.statistics):
        copies = query.working_set.copies(data, run_size(query, None), repeats)
    for first in range(0, repeats, copies):
        if copies > 1:
            count = min(copies, repeats - first)
            sampler = TiledSampler(data, count, sampler.seed, sampler.counter)
        sampler.sample = first
        yield sampler


def arranged(
    field: Field, rows: Array, data: Dataset, cuts: Array | None, repeats: int | None
) -> Any:
    """Rows as the caller gets them: by repeat if there are `repeats`, by minibatch if `cuts`."""
    if repeats is not None:
        by_repeat = rows.reshape(repeats, data.rows(field.axis), *field.shape)
        if field.axis == EXAMPLES and cuts is None:
            return by_repeat
        return [arranged(field, each, data, cuts, None) for each in by_repeat]
    examples = rows if field.axis == EXAMPLES else Ragged(rows, data.offsets[field.axis])
    return examples if cuts is None else split(examples, cuts)


def example_losses(
    cache: ModelCache,
    query: Query,
    data: Dataset,
    backend: Backend,
    variables: Mapping[str, Variable],
    scalars: Mapping[str, float | Array],
) -> tuple[Array, Array]:
    """Each example's loss, and the query's sums, as the next `run` would find them.

    The states stay as they are.
    """
    model, compiled = cache.model, compile_run(query, None, backend)
    losses = np.empty(data.count, model.dtype)
    sampler = _sampler(model, query, data, None, model.seed, model.runs)
    into = {TRIAL_LOSSES: (EXAMPLES, losses)}
    variables = _with_own_states(compiled, variables)
    sums = np.zeros(2 * len(query.ratios))
    _evaluate(cache, compiled, sampler, variables, into, Progress(False), scalars, sums)
    return losses, sums


def _with_own_states(compiled: Compiled, variables: Mapping[str, Variable]) -> dict[str, Variable]:
    """For a pass whose updates are to be dropped."""
    return {**variables, **{name: Variable(variables[name].array) for name in compiled.updated}}


def _sampler(
    model: Model, query: Query, data: Dataset, size: int | None, seed: int, counter: int
) -> Sampler:
    """Minibatches of `size`, or without one, as large as is useful and fits in memory."""
    most = run_size(query, size)
    query.check_statistics(model, data, most)
    if size or query.states:
        return Sampler(data, most, seed, counter)
    cuts = query.working_set.cuts(data, most)
    if query.statistics:  # they need two examples
        inner = cuts[1:-1]
        cuts = np.unique([0, *(inner - inner % 2)[inner < data.count - 1], data.count])
    return UnevenSampler(data, cuts, seed, counter)


def room_for(field: Field, rows: int) -> Array:
    try:
        return np.empty((rows, *field.shape), field.dtype)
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
    scalars: Mapping[str, float | Array] = {},
    sums: Array | None = None,
) -> None:
    """Fill arrays, each with rows along an axis, and add to `sums`.

    States change only if every step succeeds.
    """
    if not sampler.length:
        return
    runner, pace, done = Runner.acquire(cache, compiled), Pace(compiled, sampler), 0
    runner.load(variables)
    filled = {axis: sampler.sample * sampler.data.rows(axis) for axis, _ in into.values()}
    visited = sampler.sample * sampler.data.count
    while done < sampler.length:
        steps = pace.begin(done, sampler.length)
        block = compiled.block(steps, scalars)
        ends = {axis: start + block.bounds[axis].item(-1) for axis, start in filled.items()}
        parts = {name: x[filled[axis] : ends[axis]] for name, (axis, x) in into.items()}
        outputs = compiled.allocate(block, parts)
        runner.run(block, outputs)
        if runner.session.completed < block.steps:
            compiled.raise_fault(steps, runner.session.completed, outputs)
        if sums is not None and SUMS in outputs:
            sums += outputs[SUMS].sum(axis=0, dtype=np.float64)
        pace.end(steps)
        done, filled, visited = steps.stop, ends, visited + steps.bounds.item(-1)
        bar.show(visited)
    if compiled.updated:
        runner.store(variables)
    runner.release(cache)
