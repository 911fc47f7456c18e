"""Says why a loss or a weight is not finite, in terms of what the user wrote."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphc.data.dataset import Dataset, Field
from graphc.data.sampler import Steps
from graphc.driver.query import Query
from graphc.errors import DivergenceError
from graphc.ir.arrays import Contract, Reduce
from graphc.ir.elementwise import is_a
from graphc.ir.example import Named
from graphc.ir.fused_attention import FusedAttention
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Array, Node
from graphc.ir.program import placeholders
from graphc.ir.sliding import ReduceWindow, Sliding
from graphc.learning.anomalies import Culprit, find_culprit
from graphc.learning.journal import Failure, Snapshot
from graphc.learning.learner import Learner
from graphc.passes.convolutions import convolution
from graphc.ragged import Ragged, segment_of

_TOO_STEEP = (
    "Lower the learning rate, set `max_grad_norm`, or look for a log, a root or a division at or "
    "beyond the edge of its domain."
)
_UNMASKED = (
    "Remove it or fill it in. To skip it, replace it with `gx.where` before any arithmetic: "
    "masking the result leaves it in the gradient."
)
_MISSING = (
    "To skip missing targets, pass a loss such as `partial(gx.nn.losses.mse, ignore_nan=True)`."
)


def divergence_error(
    learner: Learner,
    failure: Failure,
    before: Snapshot,
    place: tuple[int, int],
    loss: float | None,
) -> DivergenceError:
    """For the step that follows `before`. `place` is its epoch and its minibatch."""
    step = f"step {before.taken} (epoch {place[0]}, minibatch {place[1]})"
    problem = f"the loss is {loss} at {step}, which was not applied."
    if failure.spoiled:
        problem = f"{_spoiled(learner, failure)} is not finite after {step}, which was undone."
    return DivergenceError(f"{problem} {_diagnosis(learner, failure, before)}")


def _spoiled(learner: Learner, failure: Failure) -> str:
    """What a message calls the first variable that the step left not finite."""
    weights = learner.batched.parameters
    name = min(failure.spoiled, key=lambda x: x not in weights)
    if moment := learner.moments.get(name):
        return f"the optimizer's {moment[1]} for {moment[0]!r}"
    return f"the {'weight' if name in weights else 'statistic'} {name!r}"


def _diagnosis(learner: Learner, failure: Failure, before: Snapshot) -> str:
    """Sentences on where the failed step's first NaN or infinity arose, and on the remedy."""
    step, moments = failure.step, learner.moments
    weights = {moments[name][0] if name in moments else name for name in failure.spoiled}
    culprit = find_culprit(learner, failure, before, weights)
    if culprit is None:
        data = step.sampler.data
        found = bad_data(
            data, step.indices, step.sampler.first_example, unmasked(learner.query, data)
        )
        return f"{found} Remove it or fill it in." if found else _TOO_STEEP
    return _sentences(learner.query, step, culprit)


def _sentences(query: Query, step: Steps, culprit: Culprit) -> str:
    op, number, place = culprit.node.op, culprit.number, _place(query, culprit.user)
    data, example, index = step.sampler.data, "", int(step.indices[culprit.example or 0])
    if culprit.example is not None or len(step.indices) == 1:
        example = f"example {index + step.sampler.first_example}"
    if not isinstance(op, Placeholder):
        part = "the derivative of " if culprit.in_derivative else ""
        whose = example and f" for {example}"
        return f"The first {number}{whose} arose in {part}{place}. {_TOO_STEEP}"
    for field in data.fields:
        if field.column == op.name:
            whose = example and f" of {example}"
            held = f"{number}{example and _first_row(data, field, index)}"
            is_missing = field.kind == "target" and math.isnan(number)
            remedy = f"{_UNMASKED} {_MISSING}" if is_missing else _UNMASKED
            return f"The {field.label}{whose} holds {held}, which reached {place}. {remedy}"
    if culprit.node in query.states:
        cause = _bad_update(query, step, query.states[culprit.node])
        return f"The state {op.name!r} holds {number}, which reached {place}. {cause}"
    return f"{op.name!r} holds {number}, which reached {place}. Give it finite values."


def _first_row(data: Dataset, field: Field, example: int) -> str:
    """Words on where a ragged example is first not finite."""
    picked = data.pick(field, slice(example, example + 1))
    if isinstance(picked, Ragged):
        for place in np.argwhere(~np.isfinite(picked.values))[:1]:
            return f" (first in row {place[0]})"
    return ""


def _bad_update(query: Query, step: Steps, update: Node) -> str:
    """Sentences on the latest bad data that a state's update has read before this step."""
    sampler, found = step.sampler, ""
    if step.start:
        earlier = sampler.steps(max(0, step.start - sampler.epoch_steps), step.start).indices
        read = placeholders([update], "data")
        fields = [field for field in sampler.data.fields if field.column in read]
        found = bad_data(sampler.data, earlier[::-1], sampler.first_example, fields)
    return f"{found} Keep such numbers out of its update, and call `reset_state`.".strip()


def _place(query: Query, node: Node) -> str:
    """An op of the query's loss, with the user's line and the first named node that needs it."""
    assert query.graph.loss is not None and query.loss is not None
    named = {x.op.name: x for x in walk([query.graph.loss]) if isinstance(x.op, Named)}
    # This also brings the lines up to date, which another composition of the graph may have set.
    *values, _ = query.specialized([*named.values(), query.graph.loss])
    inside = (f"node {name!r}" for name, x in zip(named, values, strict=True) if node in walk([x]))
    later, site = {node}, node.site
    for x in walk([query.loss]):  # an op that a pass has made has no line, but its readers do
        if site is None and not later.isdisjoint(x.operands):
            later.add(x)
            site = x.site
    return f"{_op_name(node)} in {next(inside, 'the loss')}" + (f" ({site})" if site else "")


def _op_name(node: Node) -> str:
    if isinstance(node.op, FusedAttention):
        return "attention"
    if isinstance(node.op, ReduceWindow):
        return "a pooling"
    if isinstance(node.op, Sliding) or convolution(node):
        return "a convolution"
    if isinstance(node.op, Contract):
        return "a matrix product"
    return f"`{node.op.kind if isinstance(node.op, Reduce) else node.op.label}`"


def unmasked(query: Query, data: Dataset) -> list[Field]:
    """The fields that may be at fault: all but those tested for NaN, as by `ignore_nan`."""
    nodes = walk(filter(None, [query.loss]))
    tested = (x.operands[0].op for x in nodes if is_a(x, "ne") and x.operands[0] is x.operands[1])
    columns = {op.name for op in tested if isinstance(op, Placeholder)}
    return [field for field in data.fields if field.column not in columns]


def bad_data(
    data: Dataset, examples: Array, first_example: int, fields: Sequence[Field] | None = None
) -> str:
    """A sentence that names the first of `examples` whose data is not finite, if there is one."""
    for field in data.fields if fields is None else fields:
        picked = data.pick(field, examples)
        rows = picked.values if isinstance(picked, Ragged) else picked
        for place in np.argwhere(~np.isfinite(rows))[:1]:
            i = segment_of(picked.offsets, place[0]) if isinstance(picked, Ragged) else place[0]
            return (
                f"The {field.label} of example {examples[i] + first_example} holds "
                f"{rows[tuple(place)]}."
            )
    return ""
