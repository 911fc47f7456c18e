"""All that a population's members own, as arrays with members on axis 0."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from graphc.coercion import as_array
from graphc.ir.node import Array
from graphc.model import Model, Position, Variable

K = TypeVar("K")


class Stacks(dict[K, Array]):
    """Arrays with members on axis 0. One that is read-only may be shared, and is copied on write.

    What is the same for all members is a broadcast, which takes the memory of one.
    """

    def map(self, function: Callable[[Array], Array]) -> Self:
        return type(self)({key: function(array) for key, array in self.items()})

    def put(self, key: K, members: Array, values: Array) -> None:
        """Set the rows of some members, who are in rising order. It may take over `values`."""
        if len(members) == len(self[key]):
            self[key] = values
            return
        if not self[key].flags.writeable:
            self[key] = np.array(self[key], order="C")
        self[key][members] = values


def is_shared(array: Array) -> bool:
    return len(array) == 1 or not array.strides[0]


def repeated(array: Any, size: int) -> Array:
    """One member's value for that many."""
    return np.broadcast_to(array, (size, *np.shape(array)))


def stacked(arrays: Sequence[Array]) -> Array:
    is_same = all(x is arrays[0] or x.tobytes() == arrays[0].tobytes() for x in arrays)
    return repeated(arrays[0], len(arrays)) if is_same else np.stack(arrays)


def rows(array: Array, members: Array) -> Array:
    """Those of some members, or the one row that stands for all."""
    if is_shared(array):
        return array[:1]
    first, count = members[0], len(members)
    is_run = members[-1] - first == count - 1 and (members[1:] > members[:-1]).all()
    return array[first : first + count] if is_run else array[members]


def collapsed(numbers: Array) -> Array:
    """One number if all members have the same, and otherwise all of them."""
    return numbers[:1] if (numbers == numbers[0]).all() else numbers


def chosen_members(index: Any, size: int) -> int | Array:
    """The member that an integer chooses, or those that a slice, indices or a mask do."""
    if isinstance(index, slice):
        return np.arange(size)[index]
    array = as_array(index, "the index")
    array = array if array.size else array.astype(np.int64)
    if array.ndim > 1 or array.dtype.kind not in ("iub" if array.ndim else "iu"):
        raise TypeError(
            f"members are chosen by an integer, a slice, or a list of integers or booleans, not "
            f"by {index!r}."
        )
    try:
        return np.arange(size)[array] if array.ndim else range(size)[array.item()]
    except IndexError:
        raise IndexError(f"{index!r} is no index or mask for {size} members.") from None


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


@dataclass(eq=False)
class Memory:
    """What one optimizer remembers of each member."""

    counts: Stacks[str] = field(default_factory=Stacks)
    """The steps taken, by parameter."""
    moments: Stacks[tuple[str, str]] = field(default_factory=Stacks)
    """By parameter and kind."""
    lacking: Stacks[str] = field(default_factory=Stacks)
    """By parameter, where only some members have its moments: the others, whose rows hold zeros."""

    def map(self, function: Callable[[Array], Array]) -> Memory:
        return Memory(*(part.map(function) for part in vars(self).values()))

    def steps(self, parameter: str) -> Array:
        return self.counts[parameter]

    def moment(self, parameter: str, kind: str) -> Array | None:
        return self.moments.get((parameter, kind))

    def most_steps(self, parameters: Iterable[str]) -> Array:
        """What a schedule is given: by member, the most steps that any of these has taken."""
        counts = (self.counts[name] for name in parameters if name in self.counts)
        return functools.reduce(np.maximum, counts, np.zeros(1, np.int64))


@dataclass(eq=False)
class Members:
    """Read or change them under `Variable.lock`, so that no thread sees half of a step."""

    variables: Stacks[str]
    """The weights and states. A tied weight is here under its first name."""
    initial: Stacks[str]
    """What `reset_state` restores."""
    position: Stacks[str]
    """The `seed`, and the counters `epochs` and `runs`, that key noise and shuffling."""
    memory: Memory
    """That of the population's present optimizer."""

    def __len__(self) -> int:
        return len(self.position["seed"])

    def map(self, function: Callable[[Array], Array]) -> Members:
        parts = self.variables, self.initial, self.position
        variables, initial, position = (part.map(function) for part in parts)
        return Members(variables, initial, position, self.memory.map(function))

    def snapshot(self) -> Members:
        """The members as they stand, at no cost until they change."""
        with Variable.lock:
            return self.map(_frozen)

    def restore(self, snapshot: Members) -> None:
        """Go back to a snapshot that was taken under the present optimizer."""
        self.variables, self.position = snapshot.variables, snapshot.position
        vars(self.memory).update(vars(snapshot.memory))

    def end_call(self, model: Model) -> None:
        """As `Variable.end_call`, for all the variables of the members' model."""
        with Variable.lock:
            for name, first in self.initial.items():
                if model.variables[name].is_transient:
                    self.variables[name] = _frozen(first)

    def select(self, chosen: Array) -> Members:
        def pick(array: Array) -> Array:
            return (
                repeated(array[0, ...].copy(), len(chosen)) if is_shared(array) else array[chosen]
            )

        return self.map(pick)

    def model_of(self, template: Model, member: int) -> Model:
        """The `template`'s graph, with copies of one member's variables and position."""
        own, position = self.select(np.array([member])).map(np.array), self.position
        model = with_arrays(template, {name: x[0, ...] for name, x in own.variables.items()})
        for name, array in own.initial.items():
            model.variables[name].initial = array[0, ...]
        model.seed = int(position["seed"][member])
        model.position = Position(int(position["epochs"][member]), int(position["runs"][member]))
        return model


def with_arrays(template: Model, arrays: Mapping[str, Array]) -> Model:
    """A model like `template` whose variables are new, and hold `arrays`."""
    twins = {}
    for variable, (name, *_) in template.variable_names().items():
        twins[variable] = twin = copy.copy(variable)
        twin.assign(arrays[name])
    return replace(
        template,
        inputs=dict(template.inputs),
        nodes=dict(template.nodes),
        variables={name: twins[variable] for name, variable in template.variables.items()},
        updates=list(template.updates),
        origins={},
        frozen={twins[x]: None for x in template.frozen if x in twins},
        headers=copy.deepcopy(template.headers),
    )
