"""The checks of an optimizer's arguments, which are made whenever one is set."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphc.arguments import amount
from graphc.errors import InputError
from graphc.marks import Each
from graphc.schedules import Schedule, stacked


def checked_number(name: str, value: Any, below: float = math.inf) -> Any:
    """A float, or one for each member of a population."""
    if not isinstance(value, Each):
        if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
            raise InputError(
                f"`{name}` must be a number, not {value!r}. For one number for each member of a "
                "population, pass `gx.each(numbers)`."
            )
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


def checked_rate(name: str, value: Any) -> Any:
    """A number or a schedule, or one for each member."""
    if isinstance(value, Each) and any(map(callable, value.values)):
        return stacked(value.checked(lambda x: checked_rate(name, x)))
    if isinstance(value, Schedule) and _is_negative(value):
        raise InputError(f"`{name}` cannot be negative, as it would be with {value!r}.")
    return value if callable(value) else checked_number(name, value)


def _is_negative(x: Any) -> bool:
    """Whether any of a schedule's numbers is."""
    if isinstance(x, Schedule):
        return any(map(_is_negative, x.arguments))
    if isinstance(x, Each):
        return any(map(_is_negative, x.values) if x.values.dtype.hasobject else x.values < 0)
    return not callable(x) and x < 0


def by_name(name: str, given: Any, check: Callable[[str, Any], Any]) -> dict[str, Any]:
    """A checked copy of a dict by parameter's or layer's name."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"`{name}` must be a dict such as {{'fc1': 0.01}}.")
    return {key: check(f"{name}[{key!r}]", x) for key, x in (given or {}).items()}


def _checked_rates(name: str, rates: Any) -> Any:
    """The dict itself, so that its owner's later changes count."""
    by_name(name, rates, checked_rate)
    return {} if rates is None else rates


def _checked_decay(name: str, decay: Any) -> Any:
    if not isinstance(decay, Mapping):
        return checked_number(name, decay)
    by_name(name, decay, checked_number)
    return decay


def as_numbers(name: str, mark: Each) -> Any:
    """A `gx.each` in an attribute of a user's optimizer, as floats or as a tuple of such marks."""
    numbers = np.asarray(mark.values)
    if numbers.dtype.kind not in "iuf" or numbers.ndim > 2 or not np.isfinite(numbers).all():
        raise InputError(f"`{name}` is the same for all members. Only numbers can be `gx.each`.")
    numbers = numbers.astype(np.float64, copy=False)
    return Each(numbers) if numbers.ndim == 1 else tuple(map(Each, numbers.T))


def _checked_betas(name: str, betas: Any) -> tuple[float, float]:
    if isinstance(betas, Each) and all(np.shape(pair) == (2,) for pair in betas.values):
        betas = [Each(numbers) for numbers in zip(*betas.values, strict=True)]
    if np.shape(betas) != (2,):
        raise InputError(f"`{name}` must be two numbers, not {betas!r}.")
    return checked_number(f"{name}[0]", betas[0], 1), checked_number(f"{name}[1]", betas[1], 1)


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["momentum", "dampening", "eps", "alpha"], checked_number),
    **dict.fromkeys(["lr_decay", "initial_accumulator_value"], checked_number),
    **dict.fromkeys(["nesterov", "amsgrad", "centered"], _checked_flag),
    "lr": checked_rate,
    "weight_decay": _checked_decay,
    "rates": _checked_rates,
    "betas": _checked_betas,
}
"""Each takes a setting's name and a new value, and gives what to store."""
