"""Optimizers. Each formula is written once, in the IR, and compiled into the learning step."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np

from graphc.arguments import amount, unknown
from graphc.errors import InputError
from graphc.ir.elementwise import maximum, sqrt
from graphc.ir.node import Array, Node
from graphc.model import Model, Variable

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


class Optimizer:
    """The base of `SGD`, `Adam` and `AdamW`.

    `lr` and `rates` may be changed at any time, and nothing is compiled again. `rates` gives
    absolute learning rates by a parameter's or a layer's name; the longest match wins.
    """

    _settings: ClassVar[tuple[str, ...]]
    """The attributes that are compiled into the step."""
    _moments: ClassVar[tuple[str, ...]]

    def __init__(self, lr: float, weight_decay: float, rates: Mapping[str, float] | None) -> None:
        if not isinstance(rates, Mapping | None):
            raise InputError("`rates` must be a dict such as {'fc1': 0.01}.")
        self.lr = amount("lr", lr)
        self.weight_decay = amount("weight_decay", weight_decay)
        self.rates = {name: amount(f"rates[{name!r}]", x) for name, x in (rates or {}).items()}
        self._slots: dict[Variable, Slot] = {}
        self._copied: dict[str, Variable] = {}
        """In a copy, the parameters that were copied with it, by name."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._copied = {slot.name: parameter for parameter, slot in self._slots.items()}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={x!r}" for name, x in self._arguments().items())
        return f"{type(self).__name__}({arguments})"

    def _arguments(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self._settings}
        rates = {name: float(rate) for name, rate in self.rates.items()}
        return {"lr": float(self.lr), **settings, "rates": rates}

    def _formula(self) -> tuple[object, ...]:
        """Equal for two optimizers exactly when their steps are the same program."""
        formula: list[object] = [type(self)]
        for name in self._settings:
            setting = getattr(self, name)
            formula.append(setting if type(setting) in (float, bool) else repr(setting))
        return tuple(formula)

    def _slot(self, name: str, parameter: Variable) -> Slot:
        slot = self._find(name, parameter) or Slot(name)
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

    def _rate_key(self, names: Sequence[str]) -> str | None:
        """The key that leaves the fewest parts of any of a weight's names unmatched."""
        matches = [
            (name.count(".") - key.count("."), number, key)
            for number, name in enumerate(names)
            for key in self.rates
            if _covers(key, name)
        ]
        return min(matches)[-1] if matches else None

    def _rate(self, key: str | None) -> float:
        return amount("lr", self.lr) if key is None else amount(f"rates[{key!r}]", self.rates[key])

    def _check_rates(self, model: Model) -> None:
        for key in self.rates:
            if not any(_covers(key, name) for name in model.variables):
                raise unknown("name in `rates`", key, model.variables)

    def _coefficients(self, lr: float, taken: int, steps: int) -> Coefficients:
        """What varies with the rate or with time, for `steps` steps that follow `taken` others."""
        raise NotImplementedError

    def _step(
        self, weight: Node, gradient: Node, moment: Lookup, coefficient: Lookup
    ) -> tuple[Node, dict[str, Node]]:
        """The new weight and its new moments."""
        raise NotImplementedError

    def _penalized(self, weight: Node, gradient: Node) -> Node:
        return gradient + self.weight_decay * weight if self.weight_decay else gradient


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
        self.momentum = amount("momentum", momentum)
        self.dampening = amount("dampening", dampening)
        self.nesterov = bool(nesterov)
        if nesterov and (not momentum or dampening):
            raise InputError("`nesterov` needs a momentum and no dampening.")

    def _coefficients(self, lr: float, taken: int, steps: int) -> Coefficients:
        if not self.dampening:
            return {"rate": lr}
        is_first = np.arange(taken, taken + steps) == 0
        return {"rate": lr, "gain": np.where(is_first, 1, 1 - self.dampening)}

    def _step(
        self, weight: Node, gradient: Node, moment: Lookup, coefficient: Lookup
    ) -> tuple[Node, dict[str, Node]]:
        gradient = self._penalized(weight, gradient)
        if not self.momentum:
            return weight - coefficient("rate") * gradient, {}
        push = coefficient("gain") * gradient if self.dampening else gradient
        velocity = self.momentum * moment("momentum_buffer") + push
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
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
        if np.shape(betas) != (2,):
            raise InputError(f"`betas` must be two numbers, not {betas!r}.")
        self.betas = amount("betas[0]", betas[0], 1), amount("betas[1]", betas[1], 1)
        self.eps = amount("eps", eps)
        self.amsgrad = bool(amsgrad)

    def _coefficients(self, lr: float, taken: int, steps: int) -> Coefficients:
        # With both bias corrections folded into these, a weight costs one root and one division.
        first, second = (_bias_correction(beta, taken, steps) for beta in self.betas)
        root = np.sqrt(second)
        return {"rate": lr * root / first, "eps": self.eps * root}

    def _step(
        self, weight: Node, gradient: Node, moment: Lookup, coefficient: Lookup
    ) -> tuple[Node, dict[str, Node]]:
        weight, gradient = self._decayed(weight, gradient, coefficient)
        first, second = self.betas
        mean = first * moment("exp_avg") + (1 - first) * gradient
        square = second * moment("exp_avg_sq") + (1 - second) * gradient * gradient
        moments = {"exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = moments["max_exp_avg_sq"] = maximum(moment("max_exp_avg_sq"), square)
        return weight - coefficient("rate") * (mean / (sqrt(square) + coefficient("eps"))), moments

    def _decayed(self, weight: Node, gradient: Node, coefficient: Lookup) -> tuple[Node, Node]:
        return weight, self._penalized(weight, gradient)


def _bias_correction(beta: float, taken: int, steps: int) -> float | Array:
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

    def _coefficients(self, lr: float, taken: int, steps: int) -> Coefficients:
        return super()._coefficients(lr, taken, steps) | {"kept": 1 - lr * self.weight_decay}

    def _decayed(self, weight: Node, gradient: Node, coefficient: Lookup) -> tuple[Node, Node]:
        return weight * coefficient("kept") if self.weight_decay else weight, gradient


_KINDS: dict[str, type[SGD | Adam]] = {"SGD": SGD, "Adam": Adam, "AdamW": AdamW}


def checked_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, SGD | Adam):
        raise InputError(
            f"`optimizer` must be a gx.SGD, gx.Adam or gx.AdamW, such as gx.Adam(1e-3), "
            f"not {optimizer!r}."
        )
    return optimizer


def optimizer_state(optimizer: Optimizer, model: Model) -> tuple[dict[str, Any], dict[str, Array]]:
    """A JSON description, and the moments of `model`'s parameters as `<moment>:<parameter>`."""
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
