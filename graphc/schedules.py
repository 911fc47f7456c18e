"""Schedules: functions of an optimizer's count of steps, for `lr`, `rates` and `minimize`.

Unlike a function of your own, these are saved, and are evaluated for many steps at once. For a
population's learning rates, any of their numbers may be a `gx.each`.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphc.arguments import amount, whole
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.marks import Each, map_each, marks_in

__all__ = ["cosine", "exponential", "linear", "warmup"]

Rate: TypeAlias = float | Callable[[int], float]
Counts: TypeAlias = "range | Array"
_LOW = 256
"""A count is split into a multiple of this and the rest, so that costly functions see few."""


class _Formula(NamedTuple):
    kind: str
    arguments: tuple[Any, ...]


class Schedule(_Formula):
    """What the functions of `gx.schedules` return. Call it with a count, or an array of them.

    If one of its numbers is a `gx.each`, the result has members on axis 0. It can be scaled as a
    number can, so `optimizer.lr /= 2` halves all the rates to come.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy number leaves its product with this to `__rmul__`

    def __call__(self, step: Any) -> Any:
        members = [len(mark.values) for mark in marks_in(self)[:1]]
        counts = np.reshape(step, (1, -1) if members else -1)
        found = values(map_each(self, lambda x: x.values[:, None]), counts, "the schedule")
        found = found.reshape((*members, *np.shape(step)))
        return found if found.ndim else found.item()

    def __mul__(self, factor: Any) -> Schedule:
        factor, places = _finite("factor", factor), _HEIGHTS[self.kind]
        scaled = (_scaled(x, factor) if i in places else x for i, x in enumerate(self.arguments))
        return BY_NAME[self.kind](*scaled)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Schedule:
        return self.__mul__(_each(lambda x: 1 / finite("`divisor`", x), divisor))

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.arguments))})"


def linear(start: float, end: float, steps: int) -> Schedule:
    """A straight line from `start` at step 0 to `end` at step `steps`, where it stays."""
    return Schedule("linear", (_finite("start", start), _finite("end", end), _span("steps", steps)))


def cosine(start: float, steps: int, end: float = 0) -> Schedule:
    """Half a cosine wave from `start` at step 0 to `end` at step `steps`, where it stays."""
    return Schedule("cosine", (_finite("start", start), _span("steps", steps), _finite("end", end)))


def exponential(start: float, rate: float, every: int = 1) -> Schedule:
    """`start * rate ** (step // every)`."""
    rate = _each(partial(amount, "rate"), rate)
    return Schedule("exponential", (_finite("start", start), rate, _span("every", every)))


def warmup(steps: int, then: Rate) -> Schedule:
    """A straight line from 0 to `then`'s first value at step `steps`, from where `then` goes on.

    `then` is a number or another schedule.
    """
    then = _each(lambda x: x if callable(x) else finite("`then`", x), then)
    return Schedule("warmup", (_each(partial(whole, "steps"), steps), then))


BY_NAME: dict[str, Callable[..., Schedule]] = {
    x.__name__: x for x in (linear, cosine, exponential, warmup)
}
_HEIGHTS = {"linear": (0, 1), "cosine": (0, 2), "exponential": (0,), "warmup": (1,)}
"""The places of the arguments to which a schedule is proportional."""


def _scaled(height: Any, factor: Any) -> Any:
    parts = height.values if isinstance(height, Each) else [height]
    if any(callable(x) and not isinstance(x, Schedule) for x in parts):
        raise InputError("a function of your own cannot be scaled. Write the factor into it.")
    return height * factor


def finite(label: str, number: Any, least: float = -math.inf) -> float:
    if getattr(number, "ndim", 1) == 0 and hasattr(number, "item"):  # as `np.where` gives
        number = number.item()
    if not (isinstance(number, numbers.Real) and math.isfinite(number) and float(number) >= least):
        limit = f" of at least {least}" * (least > -math.inf)
        raise InputError(f"{label} must be a finite number{limit}, not {number!r}.")
    return float(number)


def _finite(name: str, value: Any) -> Any:
    return _each(partial(finite, f"`{name}`"), value)


def _span(name: str, value: Any) -> Any:
    return _each(partial(whole, name, least=1), value)


def _each(check: Callable[[Any], Any], value: Any) -> Any:
    return stacked(value.checked(check)) if isinstance(value, Each) else check(value)


def stacked(rates: Sequence[Any]) -> Any:
    """The members' numbers or functions as a `gx.each`, or if it can be, one schedule of those."""
    if all(isinstance(x, Schedule) and x.kind == rates[0].kind for x in rates) and rates:
        first, *rest = zip(*(x.arguments for x in rates), strict=True)
        shared = (x[0] if x.count(x[0]) == len(x) else stacked(x) for x in rest)
        return Schedule(rates[0].kind, (stacked(first), *shared))
    return Each(np.fromiter(rates, object) if any(map(callable, rates)) else np.array(rates))


def counts_after(taken: int | Array, steps: int) -> Counts:
    """Of the `steps` steps that follow `taken` others, along the last axis."""
    return (
        taken + np.arange(steps) if isinstance(taken, np.ndarray) else range(taken, taken + steps)
    )


def values(rate: Any, counts: Counts, label: str, least: float = -math.inf) -> Any:
    """A rate at these counts, as something that broadcasts to them. An error gives its `label`.

    For a population, the counts are an array, and so is each `gx.each`, with members on axis 0.
    """
    evaluate = partial(values, label=label, least=least)
    if isinstance(rate, Schedule):
        if rate.kind == "warmup":
            return _warmup(counts, rate.arguments[0], partial(evaluate, rate.arguments[1]))
        return _FORMULAS[rate.kind](counts, *rate.arguments)
    if isinstance(rate, np.ndarray) and rate.dtype.hasobject:
        rows = np.broadcast_arrays(rate, counts)[1]
        pairs = zip(rate.flat, rows, strict=True)
        return np.stack([np.broadcast_to(evaluate(x, own), own.shape) for x, own in pairs])
    if not callable(rate):
        return rate
    if isinstance(counts, range):
        return _called(rate, counts, label, least)
    distinct, places = np.unique(counts, return_inverse=True)
    return _called(rate, distinct.tolist(), label, least)[places].reshape(counts.shape)


def _called(rate: Callable[[int], Any], counts: Sequence[int], label: str, least: float) -> Array:
    found = list(map(rate, counts))
    if {*map(type, found)} <= {float, int, np.float64}:
        array = np.array(found, np.float64)
        if np.isfinite(array).all() and array.min() >= least:
            return array
    pairs = zip(counts, found, strict=True)
    return np.array([finite(f"at step {i}, the result of {label}", x, least) for i, x in pairs])


def _in_parts(counts: Counts, formula: Callable[[Array, Array], Array]) -> Array:
    """`formula(high, low)`, where each count is `high + low`. Long ranges make it a table."""
    if isinstance(counts, range) and len(counts) > _LOW:
        skipped = counts.start % _LOW
        high = np.arange(counts.start - skipped, counts.stop, _LOW, np.float64)
        table = formula(high[:, None], np.arange(_LOW, dtype=np.float64))
        return table.ravel()[skipped : skipped + len(counts)]
    counts = as_array(counts).astype(np.float64)
    return formula(counts - (low := counts % _LOW), low)


def as_array(counts: Counts) -> Array:
    return np.arange(counts.start, counts.stop) if isinstance(counts, range) else counts


def _until(steps: Any, end: Any, counts: Counts, formula: Callable[[Array, Array], Array]) -> Any:
    """A formula for the first `steps` steps, and then `end`."""
    if not isinstance(counts, range):
        return np.where(counts < steps, _in_parts(counts, formula), end)
    if counts.start >= steps:
        return end
    found = _in_parts(counts, formula)
    found[steps - counts.start :] = end
    return found


def _linear(counts: Counts, start: Any, end: Any, steps: Any) -> Any:
    slope = (end - start) / steps
    return _until(steps, end, counts, lambda high, low: (start + slope * high) + slope * low)


def _cosine(counts: Counts, start: Any, steps: Any, end: Any) -> Any:
    angle, height = math.pi / steps, (start - end) / 2

    def formula(high: Array, low: Array) -> Array:
        found: Array = (height * np.cos(angle * high)) * np.cos(angle * low)
        found -= (height * np.sin(angle * high)) * np.sin(angle * low)
        found += end + height
        return found

    return _until(steps, end, counts, formula)


def geometric(counts: Counts, start: Any, rate: Any) -> Array:
    """`start * rate ** counts`."""
    with np.errstate(all="ignore"):
        return _in_parts(counts, lambda high, low: (start * rate**high) * rate**low)


def _exponential(counts: Counts, start: Any, rate: Any, every: Any) -> Array:
    if not isinstance(counts, range):
        return geometric(counts // every, start, rate)
    stairs = range(counts.start // every, -(-counts.stop // every))
    heights = geometric(stairs, start, rate)
    if every == 1:
        return heights
    edges = np.arange(stairs.start, stairs.stop + 1) * every
    edges[0], edges[-1] = counts.start, counts.stop
    return heights.repeat(edges[1:] - edges[:-1])


def _warmup(counts: Counts, steps: Any, then: Callable[[Counts], Any]) -> Any:
    if isinstance(counts, range) and counts.start >= steps:
        return then(range(counts.start - steps, counts.stop - steps))
    slope = then(np.zeros(1, np.int64)) / np.maximum(steps, 1)
    if isinstance(counts, range) and counts.stop <= steps:
        return np.arange(counts.start, counts.stop, dtype=np.float64) * slope
    counts = as_array(counts)
    return np.where(counts < steps, counts * slope, then(np.maximum(counts - steps, 0)))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "cosine": _cosine,
    "exponential": _exponential,
}
