"""Frozen parts: what `learn` would change in one, and its graph without those changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphc.composing.builder import is_role, name_of
from graphc.ir.arrays import broadcast
from graphc.ir.elementwise import is_a
from graphc.ir.example import TRAINING, Pool
from graphc.ir.graph import rewrite, walk
from graphc.ir.node import Node
from graphc.model import Model
from graphc.value import Value


def statistics(model: Model) -> set[str]:
    """The names of the states that only learning moves, as batch norm's running mean."""
    return {name_of(x) for update in model.updates if not update.scope for x in update.states}


def with_running_statistics(model: Model) -> Model:
    """The model with batch norms that use and keep their running statistics. Dropout stays."""
    pooled: set[Node] = set()

    def rule(node: Node, operands: list[Node]) -> Node:
        if is_a(node, "where") and operands[0] is TRAINING:
            _, learning, running = operands
            if learning in pooled and running not in pooled:
                return broadcast(running, node.shape)
        new = node.with_operands(operands)
        if isinstance(node.op, Pool) or not pooled.isdisjoint(operands):
            pooled.add(new)
        return new

    updates = [update for update in model.updates if update.scope]
    roots = [*model.nodes.values(), *(x for update in updates for x in update.results)]
    new = dict(zip(roots, rewrite(roots, rule), strict=True))
    return replace(
        model,
        nodes={name: new[node] for name, node in model.nodes.items()},
        updates=[update.with_results(new.__getitem__) for update in updates],
    )


def learned_reads(results: Sequence[Value], arguments: Sequence[Value]) -> list[str]:
    """The variables that learning changes, and that `results` read other than by `arguments`."""
    model = next((value._model for value in results if value._model), None)
    if model is None:
        return []
    given, moving = {value._node for value in arguments}, statistics(model)
    reached = walk((x._node for x in results), lambda x: () if x in given else x.operands)
    names = [name_of(x) for x in reached if is_role(x, "variable") and x not in given]
    return [name for name in names if name in moving or model.learns(model.variables[name])]


def values_in(data: Any) -> list[Value]:
    """Those of a layer's arguments or results, at any depth of tuples, lists and dicts."""
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, tuple | list):
        return [value for item in data for value in values_in(item)]
    return [data] if isinstance(data, Value) else []
