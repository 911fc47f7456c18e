"""The base of all optimizers: their settings, and what they remember of each parameter."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from graphc.arguments import unknown
from graphc.attributes import Strict, is_graphcs
from graphc.errors import InputError
from graphc.ir.node import Array, Node
from graphc.learning.guards import Guards
from graphc.learning.optimizers.settings import (
    CHECKS,
    as_numbers,
    by_name,
    checked_number,
    checked_rate,
)
from graphc.marks import Each, map_each, marks_in
from graphc.model import Model, Variable, at_one_step
from graphc.schedules import Rate
from graphc.value import Value

Lookup: TypeAlias = Callable[[str], Node]
Coefficients: TypeAlias = dict[str, float | Array]
Decay: TypeAlias = Any
"""A number, or a dict of numbers by a parameter's or a layer's name."""
RESERVED = frozenset({"lr", "rates", "_slots", "_copied", "_traces"})
"""The attributes that every optimizer has."""


@dataclass
class Slot:
    """What an optimizer remembers of one parameter."""

    name: str
    steps: int = 0
    moments: dict[str, Variable] = field(default_factory=dict)


class Optimizer(Strict):
    """The base of optimizers. For one of your own, define `init` and `update` with graphc's ops.

    Each argument is an attribute, and a change to it counts from the next step. For `lr` and
    `rates` nothing is compiled again. `rates` gives absolute learning rates by a parameter's or a
    layer's name; the longest match wins. A rate is a number, or a function of the count of steps
    such as those of `gx.schedules`. For a population, any number or rate may be a `gx.each`.
    """

    _remedies: ClassVar = {"learning_rate": "The learning rate is called `lr`."}

    _settings: ClassVar[tuple[str, ...]] = ()
    """The arguments that are compiled into the step."""
    _moments: ClassVar[tuple[str, ...]] = ()
    """Those of a formula in the IR, which is written as `_step` and `_coefficients`."""
    _member_factors: ClassVar[tuple[str, ...]] = ()
    """Coefficients that only a population has. A composition folds them into others."""
    _is_traced: ClassVar = False
    _is_users: ClassVar = False
    """Whether `init` or `update` is a user's, and so may read any attribute."""
    _traces: tuple[list[Any], Guards, dict[Hashable, Any]] | None = None
    weight_decay: Decay

    def __init_subclass__(cls) -> None:
        owners = [
            x for x in cls.__mro__ if x is not Optimizer and vars(x).keys() & {"init", "update"}
        ]
        cls._is_traced, cls._is_users = bool(owners), not all(map(is_graphcs, owners))

    def __init__(self, lr: Rate, *, rates: Mapping[str, Rate] | None = None) -> None:
        self.lr = lr
        self.rates: dict[str, Rate] = by_name("rates", rates, checked_rate)
        self._slots: dict[Variable, Slot] = {}
        self._copied: dict[str, Variable] = {}
        """In a copy, the parameters that were copied with it, by name."""

    def init(self, weight: Value) -> Any:
        """What to remember of a weight at first: None, a value, or a tuple or a dict of them."""
        return None

    def update(self, weight: Value, gradient: Value, state: Any, lr: Value) -> tuple[Value, Any]:
        """The weight and its state after one step. It is traced, and compiled into the step."""
        raise InputError(
            f"`{type(self).__name__}` must define `update(self, weight, gradient, state, lr)` in "
            "full, with graphc's ops. It returns the new weight and the new state."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_setting(name):
            object.__setattr__(self, name, CHECKS[name](name, value))
        else:
            super().__setattr__(name, value)

    def _is_setting(self, name: str) -> bool:
        return name in ("lr", "rates") or name in self._settings

    def _can_set(self, name: str) -> bool:
        return self._is_setting(name) or super()._can_set(name)

    def __getstate__(self) -> dict[str, Any]:
        with at_one_step(self._slots):
            return {name: x for name, x in vars(self).items() if name != "_traces"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copied = {slot.name: parameter for parameter, slot in self._slots.items()}

    def __repr__(self) -> str:
        shown = (f"{name}={x!r}" for name, x in self._arguments().items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _arguments(self) -> dict[str, Any]:
        """All that sets it apart from others of its kind, checked."""
        rates = by_name("rates", self.rates, checked_rate) if self.rates else {}
        return {"lr": self.lr, **self._attributes(), "rates": rates}

    def _attributes(self) -> dict[str, Any]:
        """The arguments that are compiled into the step."""
        found = {name: getattr(self, name) for name in self._settings}
        for name, x in vars(self).items() if self._is_users else ():
            if name not in RESERVED and name not in found:
                found[name] = map_each(x, partial(as_numbers, name)) if marks_in(x) else x
        if self._decay_keys():
            found["weight_decay"] = by_name("weight_decay", self.weight_decay, checked_number)
        return found

    def _with(self, arguments: Mapping[str, Any]) -> Self:
        """One of the same kind that remembers nothing. The arguments are not checked."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **arguments, _slots={}, _copied={}, _traces=None)
        return twin

    def _mapped(self, replace: Callable[[Each], Any] = lambda mark: mark) -> Self:
        """A copy that remembers nothing, with `replace(x)` for each `gx.each`."""
        copies = {
            name: x.copy() if isinstance(x, list | dict | set | np.ndarray) else x
            for name, x in self._arguments().items()
        }
        return self._with(_replaced(copies, replace))

    def _marked(self, replace: Callable[[Each], Any]) -> Self:
        """As `_mapped`, except that the rates stay as they are."""
        return self._with(_replaced(self._attributes(), replace))

    def _decay_keys(self) -> tuple[str, ...]:
        decay = getattr(self, "weight_decay", 0.0)
        return tuple(decay) if type(decay) is not float and isinstance(decay, Mapping) else ()

    def _narrowed(self, key: str | None) -> Self:
        """Itself, or if its `weight_decay` is a dict, one with the number that has this key."""
        decay = getattr(self, "weight_decay", 0.0)
        if type(decay) is float or not isinstance(decay, Mapping):
            return self
        number = checked_number(f"weight_decay[{key!r}]", decay.get(key, 0.0))
        return self._with({"weight_decay": number})

    def _kept_traces(self) -> dict[Hashable, Any]:
        """What `_keep_traces` was given, unless anything has changed that `update` may read."""
        if self._traces:
            before, guards, traces = self._traces
            if list(map(id, before)) == list(map(id, self._readable())) and guards.hold():
                return traces
        return {}

    def _keep_traces(self, traces: dict[Hashable, Any]) -> None:
        readable = self._readable()
        self._traces = readable, Guards([type(self), readable]), traces

    def _readable(self) -> list[Any]:
        return [x for item in vars(self).items() if item[0] not in RESERVED for x in item]

    def _uses(self, setting: str) -> bool:
        """Whether a setting is other than 0, or may differ between members."""
        number = getattr(self, setting)
        return isinstance(number, np.ndarray | Value) or bool(number)

    def _may_have(self, moment: str) -> bool:
        return self._is_traced or moment in self._moments

    @property
    def _keeps_moments(self) -> bool | Array:
        """Whether a step makes moments. Where settings are arrays by member, so may this be."""
        return True

    @property
    def _counts_from_its_moments(self) -> bool | Array:
        """Whether a parameter's count of steps starts again when its moments are first made."""
        return False

    def _formula(self) -> tuple[object, ...]:
        """Equal for two optimizers exactly when their steps are the same program."""
        own = self.__dict__
        settings = [
            own[x] if type(own[x]) in (float, bool) else repr(own[x]) for x in self._settings
        ]
        return type(self), *settings

    def _slot(self, name: str, parameter: Variable) -> Slot:
        slot = self._find(name, parameter) or Slot(name)
        if slot.steps != self._steps_in(slot):
            self._check_restart()
            slot.steps = 0
        return self._slots.setdefault(parameter, slot)

    def _check_restart(self) -> None:
        """Raise if it matters to a rate that a count of steps starts again from 0."""
        for rate in self.lr, *self.rates.values():
            if any(map(callable, rate.values if isinstance(rate, Each) else [rate])):
                raise InputError(
                    "a momentum with `dampening` that begins late counts its steps from 0, which "
                    "would restart the rate's schedule. Set `dampening=0`, or pass a new optimizer."
                )

    def _steps_in(self, slot: Slot | None) -> int:
        """The count of steps from which a parameter goes on."""
        return slot.steps if slot and (slot.moments or not self._counts_from_its_moments) else 0

    def _find(self, name: str, parameter: Variable) -> Slot | None:
        """A copy that was made apart from its composition knows a weight by its name and value."""
        if parameter in self._slots:
            return self._slots[parameter]
        known = self._copied.get(name)
        if known is None or known.array.dtype != parameter.array.dtype:
            return None
        is_same = np.array_equal(known.array, parameter.array)
        return copy.deepcopy(self._slots[known]) if is_same else None

    def _count(self, model: Model, parameters: Iterable[str]) -> int:
        """What a schedule is given: the most steps that any of these parameters has taken."""
        slots = (self._find(name, model.variables[name]) for name in parameters)
        return max((slot.steps for slot in slots if slot), default=0)

    def _keys(self, names: Sequence[str]) -> tuple[str | None, str | None]:
        """Those in `rates` and in `weight_decay` that count for a weight with these names."""
        return _best_key(self.rates, names), _best_key(self._decay_keys(), names)

    def _rate(self, key: str | None) -> Any:
        return self.lr if key is None else checked_rate(f"rates[{key!r}]", self.rates[key])

    def _check_size(self, members: int | None) -> None:
        """Refuse a `gx.each` that does not fit that many members, or with None, a composition."""

        def check(name: str, numbers: Each) -> None:
            if members is None:
                raise InputError(
                    f"`{name}` is a `gx.each`, which is for a population. Make one, as with "
                    f"`gx.Population.repeat(net, {len(numbers.values)})`."
                )
            numbers.require_size(members, f"`{name}`")

        for name, setting in self._arguments().items():
            if type(setting) not in (float, bool) and (type(setting) is not dict or setting):
                map_each(setting, partial(check, name))

    def _check(self, model: Model, members: int | None = None) -> None:
        """Refuse what would have no effect on `model`. Each setting was checked alone when set."""
        self._check_size(members)
        decays = self.weight_decay if self._decay_keys() else {}
        for option, by_key in ("rates", self.rates), ("weight_decay", decays):
            for key, number in by_key.items():
                covered = [x for name, x in model.variables.items() if _covers(key, name)]
                if not covered:
                    raise unknown(f"name in `{option}`", key, model.variables)
                if number and not any(map(model.learns, covered)):
                    raise InputError(
                        f"`{option}[{key!r}]` would have no effect, since all that it names is "
                        "frozen or is a state. Leave it out, or do not freeze that part."
                    )

    def _constants(self) -> Coefficients:
        """The coefficients that are compiled into the step, unless they differ between members."""
        return {"weight_decay": self.weight_decay}

    def _coefficients(self, lr: float, taken: int | Array, steps: int) -> Coefficients:
        """What varies with the rate or with time, for `steps` steps that follow `taken` others.

        Steps lie along the last axis. In a population, all numbers are arrays that broadcast.
        """
        raise NotImplementedError

    def _step(
        self, weight: Node, gradient: Node, moment: Lookup, coefficient: Lookup
    ) -> tuple[Node, dict[str, Node]]:
        """The new weight and its new moments."""
        raise NotImplementedError

    def _penalized(self, weight: Node, gradient: Node, coefficient: Lookup) -> Node:
        if not self._uses("weight_decay"):
            return gradient
        return gradient + coefficient("weight_decay") * weight


def _covers(key: str, name: str) -> bool:
    return name == key or name.startswith(f"{key}.")


def _best_key(keys: Iterable[str], names: Sequence[str]) -> str | None:
    """The key that leaves the fewest parts of any of a weight's names unmatched."""
    matches = [
        (name.count(".") - key.count("."), number, key)
        for number, name in enumerate(names)
        for key in keys
        if _covers(key, name)
    ]
    return min(matches)[-1] if matches else None


def _replaced(arguments: Mapping[str, Any], replace: Callable[[Each], Any]) -> dict[str, Any]:
    return {name: map_each(x, replace) if marks_in(x) else x for name, x in arguments.items()}


def checked_optimizer(optimizer: object, members: int | None = None) -> Optimizer:
    """For a composition, or for a population of that many `members`."""
    if isinstance(optimizer, Each):
        raise InputError(
            "all members share one kind of `optimizer`. Mark its numbers instead, as in "
            "`gx.Adam(gx.each(rates))`."
        )
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"`optimizer` must be one of graphc's, such as gx.Adam(1e-3), not {optimizer!r}."
        )
    name = type(optimizer).__name__
    if not hasattr(optimizer, "_slots"):
        raise InputError(f"`{name}.__init__` must call `super().__init__(lr, rates=rates)`.")
    if not (optimizer._is_traced or optimizer._moments):
        raise InputError(f"`{name}` must define `update(self, weight, gradient, state, lr)`.")
    optimizer._check_size(members)
    return optimizer
