"""Which of a model's state updates a call applies, and their combined effect."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.elementwise import where
from graphc.ir.example import Carry, InOrder, new_scope, results
from graphc.ir.graph import substitute, walk
from graphc.ir.leaves import placeholder
from graphc.ir.node import Node
from graphc.model import Model, Update

LAST_STEP = "last step"
"""The flag that marks the last optimization step on a minibatch."""


def next_states(
    model: Model, asked: Sequence[Node], *, training: bool, repeated: bool, dropped: bool = False
) -> dict[Node, Node]:
    """Each state that a step changes in computing `asked`, with its new value.

    With `repeated`, a minibatch takes several steps and ordered updates wait for `LAST_STEP`.
    If the new states will be `dropped`, only those count that bear on `asked`.
    """
    if not model.updates:
        return {}
    (_, computed), read = model.upstream(asked), set(walk(model.nodes.values()))

    def is_due(update: Update) -> bool:
        is_log = read.isdisjoint(update.states)
        return not computed.isdisjoint(update.states) or (is_log and not dropped)

    ordered = [update for update in model.updates if update.scope is not None and is_due(update)]
    computed.update(walk(result for update in ordered for result in update.results))
    current: dict[Node, Node] = {}
    for update in model.updates:
        if training and update.scope is None and computed.issuperset(pools := update.pools()):
            # The pooled values saw the states as they were before the step.
            new = substitute(update.results, current | {pool: pool for pool in pools})
            current.update(zip(update.states, new, strict=True))
    is_last = placeholder("step", LAST_STEP, "bool")
    for state, value in _interleaved(ordered, current).items():
        current[state] = where(is_last, value, current.get(state, state)) if repeated else value
    return current


def _interleaved(updates: Sequence[Update], current: dict[Node, Node]) -> dict[Node, Node]:
    """One pass over the examples, in which each applies all the updates before the next begins."""
    if not updates:
        return {}
    scope = new_scope()
    states = list(dict.fromkeys(state for update in updates for state in update.states))
    carries = [Carry(i)(scope, current.get(state, state)) for i, state in enumerate(states)]
    latest = dict(zip(states, carries, strict=True))
    for update in updates:
        assert update.scope is not None
        old = {Carry(i)(update.scope, x): latest[x] for i, x in enumerate(update.states)}
        new = substitute(update.results, old | {update.scope: scope})
        latest.update(zip(update.states, new, strict=True))
    region = InOrder()(scope, *carries, *latest.values())
    return dict(zip(states, results(region), strict=True))
