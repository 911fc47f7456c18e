"""Refuses a call of `learn` that could change nothing, and says what stops the gradient."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from graphc.driver.batched import BatchedQuery
from graphc.driver.query import Query
from graphc.errors import InputError
from graphc.ir.arrays import Reduce
from graphc.ir.elementwise import RULES, Cast, Elementwise, is_a, stop_gradient
from graphc.ir.example import Result, While
from graphc.ir.graph import rewrite, walk
from graphc.ir.node import Node, is_float
from graphc.ir.program import placeholders
from graphc.model import Model
from graphc.passes import reached


def require_gradient(
    model: Model, query: Query, step: BatchedQuery, targets: Sequence[str]
) -> None:
    """Raise unless a step could change a state, or a weight by the gradient from `targets`."""

    def can_learn() -> bool:
        return bool(step.states) or _has_slope(step.loss("sum"), step.parameters.values())

    if not query.programs.get(require_gradient, can_learn):
        raise _nothing_to_learn(model, query, targets)


def _has_slope(loss: Node, weights: Collection[Node]) -> bool:
    """Whether a gradient of a batched loss gets to any of `weights`, past no op that is flat."""

    def rule(node: Node, operands: list[Node]) -> Node:
        new = node.with_operands(operands)
        return stop_gradient(new) if is_float(node.dtype) and _is_flat(node) else new

    return not reached(*rewrite([loss], rule)).isdisjoint(weights)


def _nothing_to_learn(model: Model, query: Query, targets: Sequence[str]) -> InputError:
    """The error for a query that updates no state, and whose loss has no slope."""
    assert query.loss is not None
    variables = model.variables
    read = placeholders([query.loss], "variable")
    learning = [name for name, variable in variables.items() if model.learns(variable)]
    if trainable := {read[name]: name for name in learning if name in read}:
        cause = (
            f"It depends on {_listed(list(trainable.values()))} only through "
            f"{' and '.join(_barriers(query.loss, trainable))}, which no gradient passes. Give the "
            "target to a node that varies smoothly with a weight, such as logits or an evidence."
        )
    elif placeholders([model.nodes[name] for name in targets], "variable").keys() & learning:
        cause = "The loss function must compute with its first argument, the output."
    elif learning:
        cause = f"Give a target to a node that depends on a trainable weight: {_listed(learning)}."
    elif frozen := [name for name, variable in variables.items() if variable.initial is None]:
        cause = f"Every weight is frozen: {_listed(frozen)}. Leave some trainable, or use `run`."
    else:
        cause = "The composition has no weights. Add a parameter or a layer, or use `run`."
    return InputError(
        "there is nothing to learn: no state changes, and no gradient reaches any weight from the "
        f"loss of {_listed(targets)}. {cause}"
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (", ..." if len(names) > 4 else "")


def _is_flat(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and not any(RULES[node.op.name].slopes)


def _barriers(loss: Node, weights: Collection[Node]) -> list[str]:
    """What a gradient meets on its ways from the loss of one example to `weights`."""
    dependent = set(weights)
    for node in walk([loss]):
        if not dependent.isdisjoint(node.operands):
            dependent.add(node)

    def sources(node: Node) -> list[Node]:
        return [] if _barrier(node) else [x for x in node.operands if x in dependent]

    found = [name for node in walk([loss], sources) if (name := _barrier(node))]
    return list(dict.fromkeys(found)) or ["the order of its control flow"]


def _barrier(node: Node) -> str | None:
    """What users call this op, if it is one at which a gradient ends."""
    op = node.op
    if isinstance(op, Result) and isinstance(node.operands[0].op, While) and node.dtype == "int64":
        return "a `while_loop`'s count of steps"
    if isinstance(op, Reduce) and (op.kind, node.dtype) == ("min", "int64"):
        return "an argmax or argmin"
    if isinstance(op, Cast) and is_float(node.operands[0].dtype) and not is_float(node.dtype):
        return f"a conversion to {node.dtype}"
    if is_a(node, "stop_gradient"):
        return "`stop_gradient`"
    if is_float(node.dtype) and _is_flat(node):
        return "`//`" if is_a(node, "floordiv") else f"`{op.label}`"
    if _is_flat(node) and is_float(node.operands[0].dtype):
        return "a comparison"
    return None
