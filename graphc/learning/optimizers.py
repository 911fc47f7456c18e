"""Optimizers. Each formula is written once, in the IR, and compiled into the learning step."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from graphc.arguments import amount, unknown
from graphc.attributes import Strict
from graphc.errors import InputError
from graphc.ir.elementwise import maximum, sqrt
from graphc.ir.node import Array, Node
from graphc.marks import Each, map_each
from graphc.model import Model, Variable, at_one_step

Lookup: TypeAlias = Callable[[str], Node]
Coefficients: TypeAlias = dict[str, float | Array]


@dataclass
class Slot:
    """What an optimizer remembers of one parameter."""

    name: str
    steps: int = 0
    moments: dict[str, Variable] = field(default_factory=dict)

    def moment(self, name: str, parameter: Variable) -> Variable:
        if name not in self.moments:
            self.moments[name] = Variable(np.zeros_like(parameter.array))
        return self.moments[name]


def _number(name: str, value: Any, below: float = math.inf) -> Any:
    """A float, or one for each member of a population."""
    if not isinstance(value, Each):
        return amount(name, value, below)
    numbers = value.values
    if type(numbers) is np.ndarray and numbers.ndim == 1 and numbers.dtype.kind in "iuf":
        if ((numbers >= 0) & (numbers < below)).all():
            return Each(numbers.astype(np.float64))
        numbers = numbers.tolist()
    numbers = [x.item() if getattr(x, "ndim", 1) == 0 else x for x in numbers]
    return Each(
        np.array([amount(name, x, below, f" of member {i}") for i, x in enumerate(numbers)])
    )


def _checked_flag(name: str, flag: Any) -> bool:
    if isinstance(flag, Each):
        raise InputError(f"`{name}` is the same for all members. Only numbers can be `gx.each`.")
    return bool(flag)


def _checked_rates(name: str, rates: Any) -> Any:
    """The dict itself, so that its owner's later changes count."""
    if not isinstance(rates, Mapping | None):
        raise InputError(f"`{name}` must be a dict such as {{'fc1': 0.01}}.")
    for key, rate in (rates or {}).items():
        _number(f"{name}[{key!r}]", rate)
    return {} if rates is None else rates


def _checked_betas(name: str, betas: Any) -> tuple[float, float]:
    if isinstance(betas, Each) and all(np.shape(pair) == (2,) for pair in betas.values):
        betas = [Each(numbers) for numbers in zip(*betas.values, strict=True)]
    if np.shape(betas) != (2,):
        raise InputError(f"`{name}` must be two numbers, not {betas!r}.")
    return _number(f"{name}[0]", betas[0], 1), _number(f"{name}[1]", betas[1], 1)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["lr", "weight_decay", "momentum", "dampening", "eps"], _number),
    **dict.fromkeys(["nesterov", "amsgrad"], _checked_flag),
    "rates": _checked_rates,
    "betas": _checked_betas,
}
"""Each takes a setting's name and a new value, and gives what to store."""


class Optimizer(Strict):
    """The base of `SGD`, `Adam` and `AdamW`.

    Each argument is an attribute, and a change to it counts from the next step. For `lr` and
    `rates` nothing is compiled again. `rates` gives absolute learning rates by a parameter's or a
    layer's name; the longest match wins. For a population, any number may be a `gx.each`.
    """

    _remedies: ClassVar = {"learning_rate": "The learning rate is called `lr`."}

    _settings: ClassVar[tuple[str, ...]] = ("weight_decay",)
    """The attributes that are compiled into the step."""
    _moments: ClassVar[tuple[str, ...]]

    def __init__(self, lr: float, weight_decay: float, rates: Mapping[str, float] | None) -> None:
        self.lr, self.weight_decay = lr, weight_decay
        self.rates: dict[str, float] = dict(_checked_rates("rates", rates))
        self._slots: dict[Variable, Slot] = {}
        self._copied: dict[str, Variable] = {}
        """In a copy, the parameters that were copied with it, by name."""

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_setting(name):
            object.__setattr__(self, name, _CHECKS[name](name, value))
        else:
            super().__setattr__(name, value)

    def _is_setting(self, name: str) -> bool:
        return name in ("lr", "rates") or name in self._settings

    def _can_set(self, name: str) -> bool:
        return self._is_setting(name) or super()._can_set(name)

    def __getstate__(self) -> dict[str, Any]:
        with at_one_step(self._slots):
            return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copied = {slot.name: parameter for parameter, slot in self._slots.items()}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={x!r}" for name, x in self._arguments().items())
        return f"{type(self).__name__}({arguments})"

    def _arguments(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self._settings}
        rates = {key: self._rate(key) for key in self.rates}
        return {"lr": self._rate(None), **settings, "rates": rates}

    def _with(self, arguments: Mapping[str, Any]) -> Self:
        """One of the same kind that remembers nothing. The arguments are not checked."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **arguments, _slots={}, _copied={})
        return twin

    def _uses(self, setting: str) -> bool:
        """Whether a setting is other than 0, or may differ between members."""
        number = getattr(self, setting)
        return isinstance(number, np.ndarray) or bool(number)

    @property
    def _counts_from_its_moments(self) -> bool:
        """Whether a parameter's count of steps starts again when its moments are first made."""
        return False

    def _formula(self) -> tuple[object, ...]:
        """Equal for two optimizers exactly when their steps are the same program."""
        formula: list[object] = [type(self)]
        for name in self._settings:
            setting = getattr(self, name)
            formula.append(setting if type(setting) in (float, bool) else repr(setting))
        return tuple(formula)

    def _slot(self, name: str, parameter: Variable) -> Slot:
        slot = self._find(name, parameter) or Slot(name)
        if self._counts_from_its_moments and not slot.moments:
            slot.steps = 0
        return self._slots.setdefault(parameter, slot)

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

    def _rate_key(self, names: Sequence[str]) -> str | None:
        """The key that leaves the fewest parts of any of a weight's names unmatched."""
        matches = [
            (name.count(".") - key.count("."), number, key)
            for number, name in enumerate(names)
            for key in self.rates
            if _covers(key, name)
        ]
        return min(matches)[-1] if matches else None

    def _rate(self, key: str | None) -> Any:
        return self.lr if key is None else _number(f"rates[{key!r}]", self.rates[key])

    def _check_size(self, members: int | None) -> None:
        """Refuse a `gx.each` that does not fit that many members, or with None, a composition."""

        def check(name: str, numbers: Each) -> None:
            if members is None:
                raise InputError(
                    f"`{name}` is a `gx.each`, which is for a population. Make one, as with "
                    f"`gx.Population.repeat(net, {len(numbers.values)})`."
                )
            numbers.require_size(members, f"`{name}`")

        for name in ("lr", "rates", *self._settings):
            if type(setting := getattr(self, name)) not in (float, bool):
                map_each(setting, partial(check, name))

    def _check(self, model: Model, members: int | None = None) -> None:
        """Refuse what would have no effect on `model`. Each setting was checked alone when set."""
        self._check_size(members)
        for key in self.rates:
            covered = [x for name, x in model.variables.items() if _covers(key, name)]
            if not covered:
                raise unknown("name in `rates`", key, model.variables)
            if self._rate(key) and not any(map(model.learns, covered)):
                raise InputError(
                    f"`rates[{key!r}]` would have no effect, since all that it names is frozen or "
                    "is a state. Leave it out, or do not freeze that part."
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


class SGD(Optimizer):
    """As `torch.optim.SGD`."""

    _settings = ("momentum", "weight_decay", "dampening", "nesterov")
    _moments = ("momentum_buffer",)

    def __init__(
        self,
        lr: float = 0.001,
        momentum: float = 0,
        weight_decay: float = 0,
        *,
        dampening: float = 0,
        nesterov: bool = False,
        rates: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, rates)
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        self._check_nesterov()

    def _check(self, model: Model, members: int | None = None) -> None:
        super()._check(model, members)
        self._check_nesterov()

    def _check_nesterov(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("`nesterov` needs a momentum and no dampening.")

    @property
    def _counts_from_its_moments(self) -> bool:
        """The step that starts the momentum is not dampened, however late."""
        return bool(self.momentum and self.dampening)

    def _constants(self) -> Coefficients:
        return super()._constants() | {"momentum": self.momentum}

    def _coefficients(self, lr: float, taken: int | Array, steps: int) -> Coefficients:
        if not self._uses("dampening"):
            return {"rate": lr}
        is_whole = (taken + np.arange(steps) == 0) | (self.momentum == 0)
        return {"rate": lr, "gain": np.where(is_whole, 1, 1 - self.dampening)}

    def _step(
        self, weight: Node, gradient: Node, moment: Lookup, coefficient: Lookup
    ) -> tuple[Node, dict[str, Node]]:
        gradient = self._penalized(weight, gradient, coefficient)
        if not self._uses("momentum"):
            return weight - coefficient("rate") * gradient, {}
        push = coefficient("gain") * gradient if self._uses("dampening") else gradient
        velocity = coefficient("momentum") * moment("momentum_buffer") + push
        direction = gradient + coefficient("momentum") * velocity if self.nesterov else velocity
        return weight - coefficient("rate") * direction, {"momentum_buffer": velocity}


class Adam(Optimizer):
    """As `torch.optim.Adam`."""

    _settings = ("betas", "eps", "weight_decay", "amsgrad")
    _moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self,
        lr: float = 0.001,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        rates: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, rates)
        self.betas, self.eps, self.amsgrad = betas, eps, amsgrad

    def _constants(self) -> Coefficients:
        first, second = self.betas
        betas = {"beta1": first, "1 - beta1": 1 - first, "beta2": second, "1 - beta2": 1 - second}
        return super()._constants() | betas

    def _coefficients(self, lr: float, taken: int | Array, steps: int) -> Coefficients:
        # With both bias corrections folded into these, a weight costs one root and one division.
        first, second = (_bias_correction(beta, taken, steps) for beta in self.betas)
        root = np.sqrt(second)
        return {"rate": lr * root / first, "eps": self.eps * root}

    def _step(
        self, weight: Node, gradient: Node, moment: Lookup, coefficient: Lookup
    ) -> tuple[Node, dict[str, Node]]:
        weight, gradient = self._decayed(weight, gradient, coefficient)
        mean = coefficient("beta1") * moment("exp_avg") + coefficient("1 - beta1") * gradient
        square = coefficient("beta2") * moment("exp_avg_sq")
        square += coefficient("1 - beta2") * gradient * gradient
        moments = {"exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = moments["max_exp_avg_sq"] = maximum(moment("max_exp_avg_sq"), square)
        return weight - coefficient("rate") * (mean / (sqrt(square) + coefficient("eps"))), moments

    def _decayed(self, weight: Node, gradient: Node, coefficient: Lookup) -> tuple[Node, Node]:
        return weight, self._penalized(weight, gradient, coefficient)


def _bias_correction(beta: float, taken: int | Array, steps: int) -> float | Array:
    if isinstance(taken, np.ndarray):
        is_late = np.max(beta) ** float(taken.min()) < 2.0**-60
        return 1.0 if is_late else 1 - beta ** (taken + np.arange(1.0, steps + 1))
    early = min(steps, int(math.log(2.0**-60, beta)) - taken) if beta else 0
    if early <= 0:  # later on it rounds to 1
        return 1.0
    correction = np.ones(steps)
    correction[:early] -= np.exp(np.arange(taken + 1.0, taken + 1 + early) * math.log(beta))
    return correction


class AdamW(Adam):
    """As `torch.optim.AdamW`: Adam with the weight decay kept out of the moments."""

    def __init__(
        self,
        lr: float = 0.001,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        rates: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, rates=rates)

    def _coefficients(self, lr: float, taken: int | Array, steps: int) -> Coefficients:
        return super()._coefficients(lr, taken, steps) | {"kept": 1 - lr * self.weight_decay}

    def _decayed(self, weight: Node, gradient: Node, coefficient: Lookup) -> tuple[Node, Node]:
        return weight * coefficient("kept") if self._uses("weight_decay") else weight, gradient


_KINDS: dict[str, type[SGD | Adam]] = {"SGD": SGD, "Adam": Adam, "AdamW": AdamW}


def checked_optimizer(optimizer: object, members: int | None = None) -> Optimizer:
    """For a composition, or for a population of that many `members`."""
    if isinstance(optimizer, Each):
        raise InputError(
            "all members share one kind of `optimizer`. Mark its numbers instead, as in "
            "`gx.Adam(gx.each(rates))`."
        )
    if not isinstance(optimizer, SGD | Adam):
        raise InputError(
            f"`optimizer` must be a gx.SGD, gx.Adam or gx.AdamW, such as gx.Adam(1e-3), "
            f"not {optimizer!r}."
        )
    optimizer._check_size(members)
    return optimizer


def optimizer_state(optimizer: Optimizer, model: Model) -> tuple[dict[str, Any], dict[str, Array]]:
    """A JSON description, and the moments of `model`'s parameters as `<moment>:<parameter>`."""
    optimizer._check_size(None)
    kind = next(cls.__name__ for cls in type(optimizer).__mro__ if cls in _KINDS.values())
    slots = {n: slot for n, x in model.variables.items() if (slot := optimizer._find(n, x))}
    steps = {name: slot.steps for name, slot in slots.items()}
    arrays = {
        f"{moment}:{name}": variable.array
        for name, slot in slots.items()
        for moment, variable in slot.moments.items()
    }
    return {"kind": kind, "arguments": optimizer._arguments(), "steps": steps}, arrays


def restore_optimizer(
    description: Mapping[str, Any], arrays: Mapping[str, Array], model: Model
) -> Optimizer:
    """Undo `optimizer_state`. Raises `InputError` unless the parts fit each other and `model`."""
    try:
        optimizer = _KINDS[description["kind"]](**description["arguments"])
        for name, steps in description["steps"].items():
            if type(steps) is not int or not 0 <= steps < 2**62:
                raise ValueError(f"{name!r} has taken {steps!r} steps")
            optimizer._slot(name, model.variables[name]).steps = steps
        for key, array in arrays.items():
            moment, name = key.split(":", 1)
            parameter = model.variables[name]
            fits = (array.shape, array.dtype) == (parameter.array.shape, parameter.array.dtype)
            if moment not in optimizer._moments or not fits:
                raise ValueError(f"{key!r} does not fit its parameter")
            optimizer._slots[parameter].moments[moment] = Variable(np.array(array))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the optimizer's saved state is damaged: {error!r}.") from error
    return optimizer
