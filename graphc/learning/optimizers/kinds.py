"""The optimizers of `torch.optim`.

`SGD` and `Adam` are formulas in the IR, whose coefficients are computed for a block of steps at
once. The others are written in ops, as a user's are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphc import ops
from graphc.errors import InputError
from graphc.ir.elementwise import maximum, sqrt, where
from graphc.ir.node import Array, Node
from graphc.learning.optimizers.base import Coefficients, Decay, Lookup, Optimizer
from graphc.marks import map_each
from graphc.model import Model
from graphc.schedules import Rate
from graphc.value import Value

State = dict[str, Value]


class SGD(Optimizer):
    """As `torch.optim.SGD`."""

    _settings = ("momentum", "weight_decay", "dampening", "nesterov")
    _moments = ("momentum_buffer",)

    def __init__(
        self,
        lr: Rate = 0.001,
        momentum: float = 0,
        weight_decay: Decay = 0,
        *,
        dampening: float = 0,
        nesterov: bool = False,
        rates: Mapping[str, Rate] | None = None,
    ) -> None:
        super().__init__(lr, rates=rates)
        self.weight_decay = weight_decay
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        self._check_nesterov()

    def _check(self, model: Model, members: int | None = None) -> None:
        super()._check(model, members)
        self._check_nesterov()

    def _check_nesterov(self) -> None:
        if not self.nesterov:
            return
        momentum, dampening = map_each((self.momentum, self.dampening), lambda x: x.values)
        for is_wrong in np.equal(momentum, 0), np.not_equal(dampening, 0):
            if is_wrong.any():
                where = f"in member {is_wrong.argmax()}: " if is_wrong.ndim else ""
                raise InputError(f"{where}`nesterov` needs a momentum and no dampening.")

    @property
    def _keeps_moments(self) -> bool | Array:
        return self._is_traced or self.momentum != 0

    @property
    def _counts_from_its_moments(self) -> bool | Array:
        """The step that starts the momentum is not dampened, however late."""
        return not self._is_traced and (self.momentum != 0) & (self.dampening != 0)

    def _constants(self) -> Coefficients:
        is_kept = 1.0 * self._keeps_moments
        return super()._constants() | {"momentum": self.momentum, "is kept": is_kept}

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
        old = moment("momentum_buffer")
        velocity = coefficient("momentum") * old + push
        direction = gradient + coefficient("momentum") * velocity if self.nesterov else velocity
        if np.ndim(self.momentum):  # a member without momentum leaves its buffer as it is
            velocity = where(coefficient("is kept") > 0, velocity, old)
        return weight - coefficient("rate") * direction, {"momentum_buffer": velocity}


class Adam(Optimizer):
    """As `torch.optim.Adam`."""

    _settings = ("betas", "eps", "weight_decay", "amsgrad")
    _moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _member_factors = ("correction",)

    def __init__(
        self,
        lr: Rate = 0.001,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Decay = 0,
        amsgrad: bool = False,
        *,
        rates: Mapping[str, Rate] | None = None,
    ) -> None:
        super().__init__(lr, rates=rates)
        self.weight_decay = weight_decay
        self.betas, self.eps, self.amsgrad = betas, eps, amsgrad

    def _constants(self) -> Coefficients:
        first, second = self.betas
        betas = {"beta1": first, "1 - beta1": 1 - first, "beta2": second, "1 - beta2": 1 - second}
        return super()._constants() | betas

    def _coefficients(self, lr: float, taken: int | Array, steps: int) -> Coefficients:
        # With both bias corrections folded into these, a weight costs one root and one division.
        first, second = (_bias_correction(beta, taken, steps) for beta in self.betas)
        root = np.sqrt(second)
        if isinstance(taken, np.ndarray):  # their product would have members by steps
            return {"rate": lr, "correction": root / first, "eps": self.eps * root}
        return {"rate": lr * (root / first), "eps": self.eps * root}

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
        rate = coefficient("rate") * coefficient("correction")
        return weight - rate * (mean / (sqrt(square) + coefficient("eps"))), moments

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
        lr: Rate = 0.001,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Decay = 0.01,
        amsgrad: bool = False,
        *,
        rates: Mapping[str, Rate] | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, rates=rates)

    def _coefficients(self, lr: float, taken: int | Array, steps: int) -> Coefficients:
        kept = 1 - lr * self._constants()["weight_decay"]
        return super()._coefficients(lr, taken, steps) | {"kept": kept}

    def _decayed(self, weight: Node, gradient: Node, coefficient: Lookup) -> tuple[Node, Node]:
        return weight * coefficient("kept") if self._uses("weight_decay") else weight, gradient


class RMSprop(Optimizer):
    """As `torch.optim.RMSprop`."""

    _settings = ("alpha", "eps", "weight_decay", "momentum", "centered")

    def __init__(
        self,
        lr: Rate = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: Decay = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        rates: Mapping[str, Rate] | None = None,
    ) -> None:
        super().__init__(lr, rates=rates)
        self.alpha, self.eps, self.weight_decay = alpha, eps, weight_decay
        self.momentum, self.centered = momentum, centered

    def init(self, weight: Value) -> State:
        used = {"square_avg": True, "grad_avg": self.centered}
        used["momentum_buffer"] = self._uses("momentum")
        return {kind: ops.zeros_like(weight) for kind in used if used[kind]}

    def update(
        self, weight: Value, gradient: Value, state: State, lr: Value
    ) -> tuple[Value, State]:
        if self._uses("weight_decay"):
            gradient = gradient + self.weight_decay * weight
        square = self.alpha * state["square_avg"] + (1 - self.alpha) * gradient * gradient
        state["square_avg"] = square
        if self.centered:
            state["grad_avg"] += (1 - self.alpha) * (gradient - state["grad_avg"])
            square = square - state["grad_avg"] * state["grad_avg"]
        direction = gradient / (ops.sqrt(square) + self.eps)
        if self._uses("momentum"):
            old = state["momentum_buffer"]
            direction = self.momentum * old + direction
            state["momentum_buffer"] = ops.where(self.momentum != 0, direction, old)
        return weight - lr * direction, state


class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    _settings = ("lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def __init__(
        self,
        lr: Rate = 0.01,
        lr_decay: float = 0,
        weight_decay: Decay = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        rates: Mapping[str, Rate] | None = None,
    ) -> None:
        super().__init__(lr, rates=rates)
        self.lr_decay, self.weight_decay, self.eps = lr_decay, weight_decay, eps
        self.initial_accumulator_value = initial_accumulator_value

    def init(self, weight: Value) -> State:
        first = ops.zeros_like(weight) + self.initial_accumulator_value
        return {"sum": first, "step": ops.zeros((), int)}

    def update(
        self, weight: Value, gradient: Value, state: State, lr: Value
    ) -> tuple[Value, State]:
        if self._uses("weight_decay"):
            gradient = gradient + self.weight_decay * weight
        if self._uses("lr_decay"):
            lr = lr / (1 + state["step"] * self.lr_decay)
        total = state["sum"] + gradient * gradient
        direction = gradient / (ops.sqrt(total) + self.eps)
        return weight - lr * direction, {"sum": total, "step": state["step"] + 1}
