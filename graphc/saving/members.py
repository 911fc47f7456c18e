"""What a population adds to the file of a composition, which then serves for the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.ir.node import Array, require
from graphc.learning.optimizers import Optimizer
from graphc.model import Model
from graphc.populations.members import Members, Memory, Stacks, is_shared, repeated
from graphc.saving import optimizers as saved
from graphc.saving.graphs import is_count, normalized

KEY = "members"
_PREFIX = "members:"
_POSITION = {"seed": np.uint64, "epochs": np.int64, "runs": np.int64}


def describe(
    members: Members, optimizers: Sequence[Optimizer], apart: list[Optimizer] | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """There is one optimizer for all members, or one for each."""
    moments = {f"{kind}:{name}": x for (name, kind), x in members.memory.moments.items()}
    groups = {
        "variable": members.variables,
        "initial": members.initial,
        "position": members.position,
        "steps": members.memory.counts,
        "moment": moments,
        "lacking": members.memory.lacking,
    }
    tensors = {
        f"{_PREFIX}{group}:{name}": array[:1] if is_shared(array) else array
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }
    described = [saved.describe(optimizer, {}, apart) for optimizer in optimizers]
    return {KEY: {"size": len(members), "optimizers": described}}, tensors


def decode(
    description: Mapping[str, Any],
    tensors: Mapping[str, Array],
    model: Model,
    apart: Sequence[Optimizer],
) -> tuple[Members, list[Optimizer]]:
    """Undo `describe`. Call it under `files.refusing`."""
    size, described = description[KEY]["size"], description[KEY]["optimizers"]
    require(is_count(size) and size > 0 and len(described) in (1, size), "its size is wrong")
    optimizers = [saved.decode(one, {}, model, apart).settings for one in described]

    def read(key: str, like: Array) -> Array:
        array = normalized(tensors[_PREFIX + key])
        fits = (array.dtype, array.shape[1:]) == (like.dtype, like.shape)
        require(fits and array.shape[:1] in ((1,), (size,)), f"{key!r} does not fit the graph")
        return repeated(array[0, ...], size) if len(array) == 1 else array

    def names(group: str) -> list[str]:
        start = f"{_PREFIX}{group}:"
        return [key.removeprefix(start) for key in tensors if key.startswith(start)]

    members = Members(Stacks(), Stacks(), Stacks(), Memory())
    for variable, (name, *_) in model.variable_names().items():
        members.variables[name] = array = read(f"variable:{name}", variable.array)
        if variable.bounds:
            variable.bounds.require(name, array[:1] if is_shared(array) else array)
        if variable.initial is not None:
            members.initial[name] = read(f"initial:{name}", variable.array)
    for name, dtype in _POSITION.items():
        members.position[name] = read(f"position:{name}", np.zeros((), dtype))
    for name in names("steps"):
        require(name in members.variables, f"{name!r} is no parameter")
        members.memory.counts[name] = read(f"steps:{name}", np.zeros((), np.int64))
    for key in names("moment"):
        kind, name = key.split(":", 1)
        require(any(x._may_have(kind) for x in optimizers), f"{key!r} is no moment")
        require(name in members.memory.counts, f"{key!r} has no count of steps")
        like = model.variables[name].array
        if any(x._is_traced for x in optimizers):  # its rule says what it needs, once it learns
            like = tensors[f"{_PREFIX}moment:{key}"][0, ...]
        members.memory.moments[name, kind] = read(f"moment:{key}", like)
    for name in names("lacking"):
        require(name in members.memory.counts, f"{name!r} has no count of steps")
        members.memory.lacking[name] = read(f"lacking:{name}", np.zeros((), bool))
    counters = *members.position.values(), *members.memory.counts.values()
    require(all(x.min() >= 0 for x in counters), "a counter is out of range")
    return members, optimizers
