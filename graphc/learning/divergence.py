"""Says why a loss or a weight is not finite, in terms of what the user wrote."""

from __future__ import annotations

import numpy as np

from graphc.data.dataset import Dataset
from graphc.driver.query import Query
from graphc.errors import DivergenceError
from graphc.ir.example import Named
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder
from graphc.ir.node import Array, Node
from graphc.learning.anomalies import Culprit, find_culprit
from graphc.learning.journal import Failure, Snapshot
from graphc.learning.learner import Learner
from graphc.ragged import Ragged, segment_of

_TOO_STEEP = (
    "Lower the learning rate, set `max_grad_norm`, or look for a log, a root or a division at or "
    "beyond the edge of its domain."
)
_UNMASKED = (
    "Remove it or fill it in. To skip it, replace it with `gx.where` before any arithmetic: "
    "masking the result leaves it in the gradient."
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
        found = bad_data(step.sampler.data, step.indices, step.sampler.first_example)
        return f"{found} Remove it or fill it in." if found else _TOO_STEEP
    example = ""
    if culprit.example is not None or len(step.indices) == 1:
        example = f"example {step.indices[culprit.example or 0] + step.sampler.first_example}"
    return _sentences(learner.query, step.sampler.data, culprit, example)


def _sentences(query: Query, data: Dataset, culprit: Culprit, example: str) -> str:
    op, number, place = culprit.node.op, culprit.number, _place(query, culprit.user)
    if not isinstance(op, Placeholder):
        part = "the derivative of " if culprit.in_derivative else ""
        whose = example and f" for {example}"
        return f"The first {number}{whose} arose in {part}{place}. {_TOO_STEEP}"
    for field in data.fields:
        if field.column == op.name:
            whose = example and f" of {example}"
            return f"The {field.label}{whose} holds {number}, which reached {place}. {_UNMASKED}"
    return f"{op.name!r} holds {number}, which reached {place}. Give it finite values."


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
    return f"`{node.op.label}` in {next(inside, 'the loss')}" + (f" ({site})" if site else "")


def bad_data(data: Dataset, examples: Array, first_example: int) -> str:
    """A sentence that names the first of `examples` whose data is not finite, if there is one."""
    for field in data.fields:
        picked = data.pick(field, examples)
        rows = picked.values if isinstance(picked, Ragged) else picked
        for place in np.argwhere(~np.isfinite(rows))[:1]:
            i = segment_of(picked.offsets, place[0]) if isinstance(picked, Ragged) else place[0]
            return (
                f"The {field.label} of example {examples[i] + first_example} holds "
                f"{rows[tuple(place)]}."
            )
    return ""
