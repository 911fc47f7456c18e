"""`profile`: the time of a step by layer and node.

Kernels are fused across layers, so no clock can be read between two of them. Instead, the graph up
to each layer and node is compiled and timed, and a part's time is what it adds to those before.
"""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from graphc import ops
from graphc.composing.summary import table
from graphc.data.dataset import Dataset
from graphc.data.sampler import Sampler
from graphc.driver import running
from graphc.driver.backends import Backend
from graphc.driver.batched import batched
from graphc.driver.cache import ModelCache
from graphc.driver.compiled import Compiled
from graphc.driver.objective import Objective
from graphc.driver.query import Query, query_for
from graphc.driver.runner import Runner
from graphc.driver.updates import LAST_STEP
from graphc.errors import DivergenceError, InputError
from graphc.ir.example import Named, unmarked
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Node
from graphc.ir.program import Column
from graphc.learning.learner import Learner, Slots
from graphc.learning.optimizers import Optimizer
from graphc.learning.optimizers.descent import descent_of
from graphc.learning.step import MAX_GRAD_NORM, StepOptions, learning_program
from graphc.learning.task import Task
from graphc.llvm.runtime.threads import one_thread
from graphc.model import Model, Variable
from graphc.value import Value

_BLOCK_SECONDS, _MOST_STEPS = 0.005, 1 << 14
"""A block is timed whole, so that the Python round it does not count."""
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 15, 2.0


class Profile(str):
    """A table of times. `seconds` has each row's for one step, by name."""

    seconds: dict[str, float]

    def __new__(cls, text: str, seconds: Mapping[str, float] = {}) -> Self:
        profile = super().__new__(cls, text)
        profile.seconds = dict(seconds)
        return profile

    def __repr__(self) -> str:
        return str(self)


class Part(NamedTuple):
    name: str
    kind: str
    ends: tuple[Node, ...]
    """The values that all parts up to this one leave for later ones."""


class Step(NamedTuple):
    compiled: Compiled
    variables: Mapping[str, Variable]
    scalars: Callable[[int], Mapping[str, Any]]
    """For a block of so many steps."""


def profile_run(
    cache: ModelCache, query: Query, data: Dataset, size: int | None, backend: Backend
) -> Profile:
    if not data.count:
        raise InputError("there are no examples to profile on.")
    model, most = cache.model, running.run_size(query, size)
    query.check_statistics(model, data, most)

    def step_of(query: Query) -> Step:
        return Step(running.compile_run(query, most, backend), model.variables, lambda steps: {})

    parts = list(_parts(model, [node for _, node in query.graph.results]))
    steps = [step_of(query_for(cache, (), _probe(model, part))) for part in parts]
    size = size or int(query.working_set.cuts(data, most)[1])
    return _profile(parts, [*steps, step_of(query)], data, size, "results and updates", "run")


def profile_learning(task: Task, optimizer: Optimizer) -> Profile:
    """It changes the optimizer. At a rate of 0, the weights stay as they are while it is timed."""
    cache, model, options = task.cache, task.cache.model, task.options
    optimizer._check(model)
    optimizer.lr, optimizer.rates = 0, {}
    whole = Learner(task, optimizer)

    def step_of(part: Part) -> Step:
        query = query_for(cache, (), _probe(model, part), training=True)
        step = batched(query, task.size, differentiable=True)
        descent = descent_of(
            optimizer, model, step.parameters, Slots(optimizer, model, step.parameters)
        )
        chosen = StepOptions(is_clipped=options.max_grad_norm is not None)
        program = replace(learning_program(step, descent, chosen), halt=None)
        compiled = step.compiled(
            Compiled, (Profile, chosen, descent.key), lambda: program, options.backend
        )
        variables, taken = dict(model.variables), [0] * len(descent.groups)
        for name, (parameter, kind) in descent.moments(compiled.updated).items():
            variables[name] = Variable(descent.ready(parameter, kind, variables[parameter].array))
        limit = {MAX_GRAD_NORM: options.max_grad_norm}
        return Step(compiled, variables, lambda steps: descent.scalars(taken, 0, steps) | limit)

    def scalars(steps: int) -> Mapping[str, Any]:
        return whole.scalars(whole.counts(), 0, steps) | {LAST_STEP: True}

    parts = list(_parts(model, [model.nodes[name] for name in task.objective.names]))
    steps = [*map(step_of, parts), Step(whole.compiled, whole.variables, scalars)]
    size = task.data.count if task.stream else options.minibatch_size
    return _profile(parts, steps, task.data, size, "loss and updates", "learn")


def _parts(model: Model, roots: Sequence[Node]) -> Iterator[Part]:
    """The nodes, and the places where layers' weights meet the data, in an order of computing."""
    owners: dict[Node, dict[str, str]] = {}
    """For a value, the layers whose weights have gone into it and are in no part yet."""
    by_example: set[Node] = set()
    cuts: list[tuple[str, str, Node]] = []
    for node in walk(roots):
        op, owners[node] = node.op, {k: v for x in node.operands for k, v in owners[x].items()}
        if isinstance(op, Placeholder) and op.role == "variable":
            layer, is_state = (
                op.name.rpartition(".")[0],
                model.variables[op.name].initial is not None,
            )
            owners[node] = (
                {layer: "layer"} if layer else {op.name: "state" if is_state else "weight"}
            )
        if (isinstance(op, Placeholder) and op.role == "data") or by_example & {*node.operands}:
            by_example.add(node)
        is_met = node in by_example and not (node.free or op.region)
        if owners[node] and (is_met or isinstance(op, Named)):
            name, kinds = ", ".join(owners[node]), owners[node].values()
            cuts.append((name, ", ".join(dict.fromkeys(kinds)), node))
            owners[node] = {}
        if isinstance(op, Named):
            cuts.append((op.name, "node", node))
    ends: list[Node] = []
    for (name, kind, node), following in zip(cuts, [*cuts[1:], None], strict=False):
        inside = set(walk([node]))
        ends = [*(x for x in ends if x not in inside), unmarked(node)]
        if following is None or following[0] != name:
            yield Part(name, kind, tuple(ends))


def _probe(model: Model, part: Part) -> Objective:
    """A cheap loss that needs all of a part, and gives it a gradient that no pass can foresee."""
    sums = (ops.sum(ops.astype(Value(x, model), float) ** 2) for x in part.ends)
    return Objective(functools.reduce(operator.add, sums)._node, ())


def _timer(step: Step, sampler: Sampler, count: int) -> Callable[[], float]:
    """A function that takes `count` steps, and gives the seconds of one.

    A state may be fit for only one pass over the data, so a fault after that just ends the block.
    """
    compiled, runner, steps = step.compiled, Runner(step.compiled), sampler.steps(0, count)
    block = compiled.block(steps, step.scalars(count))
    data = {name: Column(x.take(compiled.columns[name].dtype)) for name, x in block.data.items()}
    block, outputs = block._replace(data=data), compiled.allocate(block)
    runner.load(step.variables)
    updated = {name: step.variables[name] for name in compiled.updated}
    states = {name: x.array for name, x in updated.items() if x.initial is not None}

    def seconds() -> float:
        runner.session.write(states)
        began = time.perf_counter()
        runner.run(block, outputs)
        spent, completed = time.perf_counter() - began, runner.session.completed
        if completed < min(count, sampler.epoch_steps):
            compiled.raise_fault(steps, completed, outputs)
            raise DivergenceError("the loss is not finite. `learn` says where that arises.")
        return spent / completed

    seconds()  # the first call may compile, and finds no memory ready
    return seconds


@one_thread()  # what threads gain comes and goes, and would swamp the differences
def _profile(
    parts: Sequence[Part], steps: Sequence[Step], data: Dataset, size: int, rest: str, call: str
) -> Profile:
    """There is a step for each part, and then the whole one."""
    sampler, count = Sampler(data, size, 0, 0, epochs=_MOST_STEPS), 1
    for _ in range(2):
        count = min(_MOST_STEPS, int(_BLOCK_SECONDS / _timer(steps[-1], sampler, count)()) + 1)
    distinct = {step.compiled: step for step in steps}
    timers = {compiled: _timer(step, sampler, count) for compiled, step in distinct.items()}
    least, began = dict.fromkeys(timers, np.inf), time.perf_counter()
    for number in range(1, _MOST_ROUNDS + 1):
        least = {compiled: min(least[compiled], timer()) for compiled, timer in timers.items()}
        if number >= _LEAST_ROUNDS and time.perf_counter() - began > _ENOUGH_SECONDS:
            break
    totals = np.minimum.accumulate([least[step.compiled] for step in reversed(steps)])[::-1]
    kinds = {part.name: part.kind for part in parts} | {f"({rest})": ""}
    seconds, names = dict.fromkeys(kinds, 0.0), [*(part.name for part in parts), f"({rest})"]
    for name, own in zip(names, np.diff(totals, prepend=0).tolist(), strict=True):
        seconds[name] += own

    total = totals[-1]
    unit, scale = ("ms", 1e3) if total > 0.01 else ("us", 1e6) if total > 1e-5 else ("ns", 1e9)
    rows = [
        (name, kinds.get(name, ""), f"{own * scale:9,.1f}", f"{own / total:5.0%}")
        for name, own in (*seconds.items(), ("(all)", total))
    ]
    mode = steps[-1].compiled.backend.mode.value
    title = f"One step of `{call}` on a minibatch of {sampler.size}, in {mode} mode"
    title += " on one thread" * (mode == "llvm")
    return Profile(f"{title}\n\n{table([('name', 'kind', f'{unit:>9}', 'share'), *rows])}", seconds)
