"""Turns compositions of one graph into members, and a member back into a composition's parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphc import schedules
from graphc.driver.query import with_numbered_scopes
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.learning.optimizers import Optimizer
from graphc.marks import Each, marks_in
from graphc.model import Model, Variable
from graphc.populations.members import Members, Memory, Stacks, stacked


def traits(model: Model) -> dict[str, object]:
    """All that members must have in common, by what a message calls it, upstream parts first."""
    updates = [(*x.states, *x.results, *filter(None, [x.scope])) for x in model.updates]
    roots = [*model.nodes.values(), *(node for update in updates for node in update)]
    numbered = dict(zip(roots, with_numbered_scopes(roots), strict=True))
    found: dict[str, object] = {"the dtype": model.dtype}
    found |= {f"the input {name!r}": node for name, node in model.inputs.items()}
    found |= {f"the node {name!r}": numbered[node] for name, node in model.nodes.items()}
    for variable, names in model.variable_names().items():
        shape, bounds = variable.array.shape, variable.bounds
        found[f"the variable {names[0]!r}"] = (
            (shape, variable.array.dtype, names),
            (model.learns(variable), variable.initial is None, variable.is_transient),
            bounds and [x.tobytes() for x in bounds.dense(shape)],
        )
    found["the updates of states"] = [[numbered[node] for node in update] for update in updates]
    return found


def require_alike(first: Mapping[str, object], other: Mapping[str, object], member: int) -> None:
    """Compare a member's traits with those of member 0."""
    differing = [x for x in {**first, **other} if first.get(x) != other.get(x)]
    if differing:
        lacks = [
            f"member {lacking} lacks {x}"
            for x in differing[:1]
            for lacking, has in ((0, first), (member, other))
            if x not in has
        ]
        problem = lacks[0] if lacks else ", and in ".join(differing[:3])
        raise InputError(
            f"member {member} differs from member 0{': ' if lacks else ' in '}{problem}. Members "
            "share one graph, and may differ only in weights, state and seed. Make a number that "
            "differs a weight, as with `net.parameter(name, value, trainable=False)`."
        )


def common_columns(template: Model, model: Model, member: int) -> None:
    """Give the template a member's column names, unless they contradict its own."""
    for name in model.headers:
        own, known = model.columns(name), template.columns(name)
        if own and known and own != known:
            raise InputError(
                f"member {member} learned {name!r} with the columns {list(own[0])}, and an "
                f"earlier member with {list(known[0])}. Members must agree on them."
            )
        if own:
            template.name_columns({name: own[0]})


def gather(models: Sequence[Model], optimizers: Sequence[Optimizer]) -> Members:
    """Copies of what some compositions own. Their graphs are alike."""
    members = Members(Stacks(), Stacks(), Stacks(), Memory())
    for name, *_ in models[0].variable_names().values():
        variables = [model.variables[name] for model in models]
        members.variables[name] = stacked([x.array for x in variables])
        if initial := [x.initial for x in variables if x.initial is not None]:
            members.initial[name] = stacked(initial)
        slots = [x._find(name, v) for x, v in zip(optimizers, variables, strict=True)]
        if any(slots):
            steps = [x._steps_in(slot) for x, slot in zip(optimizers, slots, strict=True)]
            members.memory.counts[name] = np.array(steps, np.int64)
        for kind in dict.fromkeys(kind for slot in slots if slot for kind in slot.moments):
            moments = [slot.moments.get(kind) if slot else None for slot in slots]
            members.memory.moments[name, kind] = _stacked_moments(f"{kind!r} for {name!r}", moments)
        lacking = [not (slot and slot.moments) for slot in slots]
        if any(lacking) and not all(lacking):
            members.memory.lacking[name] = np.array(lacking)
    members.position["seed"] = np.array([model.seed for model in models], np.uint64)
    for counter in "epochs", "runs":
        members.position[counter] = np.array([getattr(x, counter) for x in models], np.int64)
    return members


def _stacked_moments(what: str, moments: Sequence[Variable | None]) -> Array:
    """Zeros stand for those that members lack."""
    zeros = np.zeros_like(next(filter(None, moments)).array)
    arrays = [zeros if x is None else x.array for x in moments]
    for member, array in enumerate(arrays):
        if (array.shape, array.dtype) != (zeros.shape, zeros.dtype):
            raise InputError(
                f"the optimizer's {what} has another type in member {member} than in an earlier "
                "one. Give the members new optimizers, or ones of one kind."
            )
    return stacked(arrays)


def remember(optimizer: Optimizer, model: Model, memory: Memory, member: int) -> None:
    """Give a new optimizer what was remembered of one member, for that member's own model."""
    for name, counts in memory.counts.items():
        optimizer._slot(name, model.variables[name]).steps = int(counts[member])
    for (name, kind), array in memory.moments.items():
        if optimizer._may_have(kind) and not (
            name in memory.lacking and memory.lacking[name][member]
        ):
            slot = optimizer._slots[model.variables[name]]
            slot.moments[kind] = Variable(np.array(array[member, ...]))


def first_unlike(optimizers: Sequence[Optimizer]) -> int | None:
    """The first that differs from the others in more than numbers, if any does."""
    if len(optimizers) == 1:
        return None
    forms = [(type(x), sorted(x.rates), *_form(x._attributes())) for x in optimizers]
    return next((member for member, form in enumerate(forms) if form != forms[0]), None)


def merged(optimizers: Sequence[Optimizer]) -> Optimizer:
    """One optimizer with no memory, and with a `gx.each` wherever these differ in a number."""
    return optimizers[0]._with(_merged([x._arguments() for x in optimizers]))


def has_marks(optimizer: Optimizer) -> bool:
    return bool(marks_in(optimizer._arguments()))


def _form(tree: Any) -> Iterator[object]:
    """All but the numbers."""
    if type(tree) in (dict, tuple):
        for key, part in sorted(tree.items()) if isinstance(tree, dict) else enumerate(tree):
            yield from (key, *_form(part))
    elif not isinstance(tree, float):
        yield tree.tolist() if isinstance(tree, np.ndarray) else tree


def _merged(trees: Sequence[Any]) -> Any:
    first = trees[0]
    if type(first) is dict:
        return {key: _merged([tree[key] for tree in trees]) for key in first}
    if type(first) is tuple:
        return tuple(map(_merged, zip(*trees, strict=True)))
    may_differ = isinstance(first, float) or callable(first)
    return schedules.stacked(trees) if may_differ and any(x != first for x in trees) else first


def of_members(optimizer: Optimizer, chosen: Array) -> Optimizer:
    """A copy with no memory, for some of the members."""
    return optimizer._mapped(lambda x: Each(x.values[chosen]))


def of_member(optimizer: Optimizer, member: int) -> Optimizer:
    """A copy with no memory, for one member as a composition."""
    return optimizer._mapped(lambda x: x.values.item(member))
