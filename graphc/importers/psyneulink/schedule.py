"""Checks that a composition's scheduler gives each node its senders' values of the same trial."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import psyneulink as pnl

from graphc.importers.psyneulink.circuit import is_memory, teachers
from graphc.importers.psyneulink.components import Blocker, Component


def schedule(comp: Component) -> Iterator[Blocker]:
    conditions = comp.scheduler.conditions
    blockers = [
        Blocker(node, "it lies on a cycle; write the recurrence with `gx.scan` or `net.state`")
        for node in comp.get_nodes_by_role(pnl.NodeRole.CYCLE)
    ]
    for node, condition in conditions.conditions_basic.items():
        if node not in teachers(comp) and not _is_alike_in_all_trials(condition):
            blockers.append(Blocker(node, f"its scheduling condition {condition} is not supported"))
    yield from blockers
    yield from _endings(comp)
    if not blockers and _ends_as_usual(comp, pnl.TimeScale.TRIAL):
        yield from dict.fromkeys(itertools.chain(*(_out_of_turn(comp, x) for x in _trials(comp))))


def memory_schedule(em: Component) -> Iterator[Blocker]:
    """A memory sets conditions of its own, which must stand."""
    kinds = {"input": pnl.BeforeNCalls, "weight": pnl.BeforeNCalls, "memory": pnl.Any}
    kinds["retrieved"] = pnl.AfterNCalls
    own = {getattr(x, f"{role}_node"): kind for x in em.fields for role, kind in kinds.items()}
    conditions = em.scheduler.conditions
    changed = [
        node
        for node, condition in conditions.conditions_basic.items()
        if not (type(condition) is own[node] if node in own else _is_alike_in_all_trials(condition))
    ]
    for node in [*changed, *conditions.conditions_structural]:
        yield Blocker(em, f"the scheduling condition that {node.name!r} was given is not supported")
    yield from _endings(em)


_ENDINGS = {pnl.TimeScale.TRIAL: pnl.AllHaveRun, pnl.TimeScale.RUN: pnl.Never}


def _ends_as_usual(comp: Component, scale: Component) -> bool:
    return type(comp.termination_processing[scale]) is _ENDINGS[scale]


def _endings(comp: Component) -> Iterator[Blocker]:
    for scale, name in zip(_ENDINGS, ("trial", "run"), strict=True):
        if not _ends_as_usual(comp, scale):
            yield Blocker(comp, f"its condition for ending a {name} is not supported")


def _is_alike_in_all_trials(condition: Component) -> bool:
    if type(condition) is pnl.All:
        return all(map(_is_alike_in_all_trials, condition.args))
    kind = type(condition)
    return kind is pnl.Always or (kind is pnl.EveryNCalls and condition.args[1] == 1)


def _trials(comp: Component) -> list[list[set[Component]]]:
    """The nodes of each time step, in two trials of the scheduler alone."""
    scheduler, context = comp.scheduler, pnl.Context(execution_id="graphc")
    most = 2 * (len(comp.nodes) + 1) ** 2  # nodes that wait for each other would never end
    scheduler._init_counts(context.execution_id)
    try:
        runs = (scheduler.run(context=context, base_context=context) for _ in range(2))
        return [list(itertools.islice(steps, most)) for steps in runs]
    finally:
        scheduler._delete_counts(context.execution_id)


def _out_of_turn(comp: Component, steps: list[set[Component]]) -> Iterator[Blocker]:
    """A node without a memory may run early or again, if it also runs after all its senders."""
    nodes = [node for node in comp.nodes if node not in teachers(comp)]
    graph = comp.graph_processing.prune_feedback_edges()[0]
    senders = {node: set(graph.get(node, ())).intersection(nodes) for node in nodes}
    settled: set[Component] = set()
    for step in steps:
        settled |= {node for node in step if node in senders and senders[node] <= settled}
    added = comp.scheduler.conditions.conditions_structural
    kinds = sorted({type(x).__name__ for conditions in added.values() for x in conditions})
    cause = f"the scheduling conditions ({', '.join(kinds) or 'or the end of the trial'})"
    for node in nodes:
        if node not in settled and senders[node] <= settled:
            yield Blocker(node, f"{cause} keep it from running after its senders in each trial")
        elif _holds_a_memory(node) and sum(node in step for step in steps) > 1:
            yield Blocker(node, f"{cause} make it run more than once in a trial")


def _holds_a_memory(node: Component) -> bool:
    is_nest = isinstance(node, pnl.Composition)
    return is_memory(node) or (is_nest and any(map(_holds_a_memory, node.nodes)))
