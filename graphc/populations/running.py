"""`run`, `gradients` and validation for a population: passes over data that learn nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from graphc.data.dataset import Field, Results
from graphc.driver.backends import Backend
from graphc.driver.batched import SUMS, TRIAL_LOSSES, BatchedQuery, batched
from graphc.driver.compiled import FAULT
from graphc.driver.gradients import gradient_program
from graphc.driver.progress import Progress
from graphc.driver.query import Query
from graphc.driver.running import RunOptions, arranged, room_for, run_size, running_program
from graphc.driver.team import ALONE, Team
from graphc.ir.ensemble import Blocks, Outcome
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ir.program import Program
from graphc.marks import blaming
from graphc.model import Model
from graphc.populations.data import MemberData
from graphc.populations.members import Members, rows
from graphc.populations.runner import MemberProgram, MemberRunner
from graphc.populations.sampler import MemberSampler, Part, even_cuts
from graphc.ragged import offsets_of, spans

_ONCE = range(1)


def check_statistics(
    query: Query, model: Model, members: Members, data: MemberData, size: int
) -> None:
    """Raise if minibatches of `size` are too small for a batch norm of some member."""
    for member in range(len(members)) if query.statistics else ():
        own = data.member(member)
        if own.count and not all(x.has_rows(own, size) for x in query.statistics):
            with blaming(member):
                query.check_statistics(members.model_of(model, member), own, size)


class Pass:
    """One pass over each member's data. `sampler` numbers its members in its own way."""

    def __init__(
        self,
        query: Query,
        program: MemberProgram,
        sampler: MemberSampler,
        variables: Mapping[str, Array],
        size: int,
        team: Team = ALONE,
    ) -> None:
        step_bytes = query.working_set.step_bytes(sampler.data, sampler.size)
        self._runner = MemberRunner(program, variables, size, step_bytes, team)
        self.sampler = sampler

    def parts(
        self,
        variables: Mapping[str, Array],
        members: Array,
        scalars: Mapping[str, Array],
        *,
        by_owner: bool = False,
        strict: bool = True,
    ) -> Iterator[tuple[Part, Blocks, Outcome]]:
        """Take every step of some members. States go on from a part.

        Scalars are by member. So are variables, unless they are `by_owner`, as the data is. Unless
        it is `strict`, a failed check only halts its member.
        """
        runner, sampler = self._runner, self.sampler
        for cohort in runner.cohorts(members):
            holders = sampler.owners(cohort) if by_owner else cohort
            given, done = runner.variables(variables, holders), 0
            numbers = {name: rows(x, cohort)[:, None, None] for name, x in scalars.items()}
            while done < (last := sampler.longest(cohort)):
                count = 1 if last == 1 else runner.fitting_steps(sampler, len(cohort))
                part = Part(cohort, _ONCE, range(done, min(done + count, last)))
                blocks, outcome = runner.take(given, sampler, part, numbers)
                if strict:
                    halted = np.flatnonzero(outcome.completed < blocks.steps[:, 0])
                    runner.raise_fault(sampler, part, blocks, outcome, halted)
                given, done = given | outcome.variables, part.steps.stop
                yield part, blocks, outcome


class _Rows:
    """An output's rows for some members, end to end, which parts fill in any order."""

    def __init__(self, field: Field, counts: Array) -> None:
        self.offsets, self._axis = offsets_of(counts), field.axis
        self.array = room_for(field, int(self.offsets[-1]))
        self._filled = self.offsets[:-1].copy()

    def fill(self, members: Array, blocks: Blocks, values: Array) -> None:
        counts = np.broadcast_to(blocks.bounds[self._axis][:, 0, -1], len(members))
        starts = self._filled[members]
        self._filled[members] += counts
        if len(values) == len(self.array):
            self.array = values
        elif (starts[1:] == (starts + counts)[:-1]).all():
            self.array[starts[0] : starts[0] + len(values)] = values
        else:
            self.array[spans(starts, counts)[1]] = values


def _minibatches(query: Query, data: MemberData, most: int, *, is_chosen: bool) -> Array:
    """Cuts into minibatches of `most` if that `is_chosen`, and otherwise of what fits in memory."""
    if is_chosen or not data.count:
        return even_cuts(data.counts, most)
    most = min(most, int(data.counts.max()))
    fitting = np.diff(query.working_set.cuts(data, most))
    cuts = even_cuts(data.counts, int(fitting[:-1].min(initial=most)))
    if query.statistics:  # they need two examples
        inner, counts = cuts[:, 1:], data.counts[:, None]
        inner[...] = np.where(inner < counts - 1, np.maximum(2, inner - inner % 2), counts)
    return cuts


def _running_pass(
    query: Query,
    sampler: MemberSampler,
    variables: Mapping[str, Array],
    size: int,
    backend: Backend,
    team: Team = ALONE,
) -> Pass:
    step = batched(query, sampler.tuned_size, differentiable=False)
    program = step.compiled(MemberProgram, "run", partial(running_program, step), backend)
    return Pass(query, program, sampler, variables, size, team)


class Run(NamedTuple):
    results: Results
    states: dict[str, Array]
    """The new values of those that changed."""


def run(
    query: Query, members: Members, data: MemberData, backend: Backend, options: RunOptions
) -> Run:
    """The query's results for every member and example. Nothing changes."""
    size, repeats = len(members), options.repeats or 1
    most, is_chosen = run_size(query, options.minibatch_size), options.minibatch_size is not None
    cuts = _minibatches(query, data, most, is_chosen=is_chosen or bool(query.states))
    seeds, counters = members.position["seed"], members.position["runs"]
    if options.seed is not None:
        seeds, counters = np.array([options.seed], np.uint64), np.zeros(1, np.int64)
    if repeats == 1:
        sampler = MemberSampler(data, cuts, seeds, counters)
    elif is_chosen or query.states or query.statistics:  # each repeat is a member of its own
        owners, samples = np.divmod(np.arange(size * repeats), repeats)
        seeds, counters = rows(seeds, owners), rows(counters, owners)
        sampler = MemberSampler(data, cuts, seeds, counters, owners=owners, samples=samples)
    else:  # independent examples, so the repeats share steps
        tiles = even_cuts(repeats * data.counts, query.working_set.fitting(data, most))
        sampler = MemberSampler(data, tiles, seeds, counters, copies=repeats)
    everyone = np.arange(size * repeats // sampler.copies)

    def counts(axis: str) -> Array:
        by_member = sampler.by_member(data.rows_by_member(axis)) * sampler.copies
        return np.broadcast_to(by_member, len(everyone))

    found = {field: _Rows(field, counts(field.axis)) for field in query.results}
    states = members.snapshot().variables
    work, visited = _running_pass(query, sampler, states, len(everyone), backend), 0
    with Progress(options.progress, int(counts(EXAMPLES).sum()), "example") as bar:
        for part, blocks, outcome in work.parts(dict(states), everyone, {}, by_owner=True):
            for field, filling in found.items():
                filling.fill(part.members, blocks, outcome.outputs[field.column])
            for name, array in outcome.variables.items() if options.repeats is None else ():
                states.put(name, part.members, array)
            bar.show(visited := visited + int(blocks.output_offsets(EXAMPLES)[-1]))
    results = {
        field.name: _by_member(field, x.array, size, data, cuts, options)
        for field, x in found.items()
    }
    return Run(results, {x: states[x] for x in states if states[x].flags.writeable})


def _by_member(
    field: Field, flat: Array, size: int, data: MemberData, cuts: Array, options: RunOptions
) -> Any:
    """An array with members on axis 0, or where there can be none, a list of members' results."""
    repeats = options.repeats
    if field.axis == EXAMPLES and len(data.counts) == 1 and not options.batched_results:
        leading = (size,) if repeats is None else (size, repeats)
        return flat.reshape(*leading, data.counts[0], *field.shape)
    counts = np.broadcast_to(data.rows_by_member(field.axis), size) * (repeats or 1)
    found = []
    for member, own in enumerate(np.split(flat, np.cumsum(counts)[:-1])):
        ends = np.unique(cuts[member % len(cuts)]) if options.batched_results else None
        found.append(arranged(field, own, data.member(member), ends, repeats))
    return found


def mean_losses(
    query: Query,
    members: Members,
    chosen: Array,
    data: MemberData,
    backend: Backend,
    team: Team,
    numbers: tuple[Mapping[str, Array], Mapping[str, Array]],
) -> tuple[Array, Array]:
    """Each `chosen` member's mean loss, and the query's sums, as its next `run` would find them.

    `numbers` are the variables and the scalars that the loss reads beside the members' own.
    """
    cuts = _minibatches(query, data, run_size(query, None), is_chosen=bool(query.states))
    sampler = MemberSampler(data, cuts, members.position["seed"], members.position["runs"])
    variables, totals = members.variables | dict(numbers[0]), np.zeros(len(members))
    work = _running_pass(query, sampler, variables, len(members), backend, team)
    sums = np.zeros((len(members), 2 * len(query.ratios)))
    for part, blocks, outcome in work.parts(variables, chosen, numbers[1]):
        if query.ratios:
            sums[part.members] += sums_by_pass(outcome, blocks.steps)[:, 0]
        counts = np.diff(blocks.output_offsets(EXAMPLES))
        owners = np.repeat(np.arange(len(counts)), counts)
        totals[part.members] += np.bincount(owners, outcome.outputs[TRIAL_LOSSES], len(counts))
    return (totals / data.counts)[chosen], sums[chosen]


def sums_by_pass(outcome: Outcome, done: Array) -> Array:
    """A query's sums over the steps that are `done` in each pass: `(members, passes, sums)`."""
    by_step = outcome.outputs[SUMS]
    is_done = np.arange(by_step.shape[2]) < done[..., None]
    sums: Array = np.where(is_done[..., None], by_step, 0).sum(axis=2, dtype=np.float64)
    return sums


class Differentiation:
    """The loss of each member's examples as one minibatch, and its gradients, for any weights.

    Examples that are independent are taken in parts that fit in memory. The noise is that which
    each member's next epoch would draw. With `owners`, member `i` has the data of `owners[i]`.
    Another `program` may give other outputs, which are summed over the parts in the same way.
    """

    def __init__(
        self,
        query: Query,
        members: Members,
        variables: Mapping[str, Array],
        data: MemberData,
        backend: Backend,
        reduction: str,
        owners: Array | None = None,
        program: Callable[[BatchedQuery, str], Program] = gradient_program,
    ) -> None:
        most = int(data.counts.max())
        cuts = _minibatches(query, data, most, is_chosen=not query.is_divisible)
        seeds, epochs = members.position["seed"], members.position["epochs"]
        sampler = MemberSampler(data, cuts, seeds, epochs, owners=owners)
        step = batched(query, sampler.tuned_size, differentiable=True)
        make, key = partial(program, step, reduction), (program, reduction)
        compiled = step.compiled(MemberProgram, key, make, backend)
        self._work = Pass(query, compiled, sampler, variables, len(members))
        self._outputs = {x: rows for x, rows in compiled.outputs.items() if x not in (FAULT, SUMS)}
        self._is_mean = reduction != "sum"

    def __call__(
        self,
        variables: Mapping[str, Array],
        chosen: Array,
        scalars: Mapping[str, Array],
        *,
        strict: bool = True,
    ) -> dict[str, Array]:
        """The program's outputs for the `chosen` members, who are in rising order.

        Unless it is `strict`, a member who fails a check gets NaN.
        """
        counts = np.zeros(len(chosen))
        totals = {x: np.zeros((len(chosen), *y.shape), y.dtype) for x, y in self._outputs.items()}
        for part, blocks, outcome in self._work.parts(variables, chosen, scalars, strict=strict):
            places = chosen.searchsorted(part.members)
            sizes = np.diff(blocks.bounds[EXAMPLES][:, 0])
            shares = sizes if self._is_mean else sizes > 0
            if self._is_mean and SUMS in outcome.outputs:
                shares = np.where(sizes > 0, outcome.outputs[SUMS][:, 0, :, 1], 0)
            counts[places] += shares.sum(axis=1)
            for name, total in totals.items():
                by_step = outcome.outputs[name][:, 0]
                weights = shares.reshape(*shares.shape, *(1,) * (total.ndim - 1))
                with np.errstate(all="ignore"):  # steps that were not taken hold anything
                    total[places] += np.sum(by_step * weights, axis=1, where=weights > 0)
                total[places[outcome.completed < blocks.steps[:, 0]]] = np.nan
        for total in totals.values() if self._is_mean else ():
            np.divide(total.T, counts, out=total.T, where=counts > 0)
        return totals
