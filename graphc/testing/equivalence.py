"""`assert_equivalent`: trains a model in several ways and finds where they first part."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.arguments import amount
from graphc.composition import Composition
from graphc.driver.backends import ExecutionMode, checked_backend
from graphc.errors import DivergenceError, InputError
from graphc.ir.node import Array
from graphc.learning.history import Event
from graphc.learning.streams import is_stream
from graphc.population import Population
from graphc.testing.course import Course, Probe
from graphc.testing.members import MemberComparison
from graphc.testing.tolerance import Tolerance, distance

if TYPE_CHECKING:
    from graphc.testing.reference import Reference

_TOLERANCES = {"float64": (1e-9, 1e-9), "float32": (1e-4, 1e-6)}


def assert_equivalent(
    net: Composition | Population,
    inputs: Any,
    targets: Any = None,
    *,
    modes: Iterable[ExecutionMode | str] = ("numpy", "llvm", "torch"),
    reference: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    **learn_options: Any,
) -> str:
    """Train a copy of `net` in each mode, and compare it with `reference` or with the first mode.

    In float64, every step's loss and the final weights must agree to 1e-9. In float32 rounding
    adds up over steps, so each step's loss and gradients are compared from the same weights, to
    1e-4. A lone mode with no reference is compared with the NumPy interpreter.

    `reference` is a batched `torch.nn.Module` with the same parameter names. It gets the
    minibatch's inputs in order, ragged ones as lists of tensors, and returns a tensor or a dict by
    node. Neither it, `net` nor the optimizer changes.

    For a population, each mode is compared with every member alone in the first mode, and that
    with the `reference`.

    Returns a report. The `AssertionError` names the first step, and node or gradient, that differs.
    """
    chosen = [
        checked_backend(mode, None).mode for mode in ([modes] if isinstance(modes, str) else modes)
    ]
    if not chosen:
        raise InputError("`modes` must name at least one execution mode.")
    if "execution_mode" in learn_options:
        raise InputError("`assert_equivalent` takes `modes`, not `execution_mode`.")
    if not any(mode._uses_torch for mode in chosen):
        checked_backend(chosen[0], learn_options.get("device"))  # no mode would use it
    default_rtol, default_atol = _TOLERANCES[net.dtype.name]
    tolerance = Tolerance(
        default_rtol if rtol is None else amount("rtol", rtol),
        default_atol if atol is None else amount("atol", atol),
    )
    if isinstance(net, Population):
        members = MemberComparison(net, inputs, targets, learn_options, chosen[0], tolerance)
        if reference is not None:
            limits = {"modes": chosen[:1], "reference": reference, "rtol": rtol, "atol": atol}
            members.check_each(partial(assert_equivalent, **limits))
        return _report(members.name, net, tolerance, {x: members.compare(x) for x in chosen})
    if is_stream(net._model, inputs, targets, learn_options.get("minimize")):
        inputs = list(inputs)
    if reference is None:
        standard = chosen.pop(0) if len(chosen) > 1 else ExecutionMode.NUMPY
    else:
        standard = reference
    comparison = _Comparison(
        partial(Course, net, inputs, targets, learn_options), standard, tolerance
    )
    compare = comparison.whole if net.dtype == np.float64 else comparison.stepwise
    return _report(comparison.name, net, tolerance, {mode: compare(mode) for mode in chosen})


def _report(
    standard: str,
    net: Composition | Population,
    tolerance: Tolerance,
    differences: Mapping[ExecutionMode, str],
) -> str:
    lines = [f"  {mode.value:12}{found}" for mode, found in differences.items()]
    heading = f"Equivalent to {standard} in {net.dtype} (rtol={tolerance.rtol:g}, "
    return "\n".join([f"{heading}atol={tolerance.atol:g}). Largest differences:", *lines])


class _Comparison:
    """Of modes with a standard, which is a mode or a module."""

    def __init__(self, course: Callable[[], Course], standard: Any, tolerance: Tolerance) -> None:
        self._course, self._standard, self._tolerance = course, standard, tolerance
        self._is_mode = isinstance(standard, ExecutionMode)
        self.name = str(standard) if self._is_mode else "the reference"
        self._trained: tuple[Array, dict[str, Array]] | None = None
        self._metrics: dict[str, Array] = {}

    def _reference(self, course: Course) -> Reference:
        from graphc.testing.reference import Reference

        return Reference(self._standard, course)

    def _expected(self, steps: int, best: int | None) -> tuple[Array, dict[str, Array]]:
        if self._trained is None:
            course = self._course()
            if self._is_mode:
                self._trained = course.learn(self._standard), course.net.state_dict()
                self._metrics = course.metrics
            else:
                reference = self._reference(course)
                self._trained = reference.learn(steps, best), reference.state_dict()
        return self._trained

    def whole(self, mode: ExecutionMode) -> str:
        """Both learn on their own. Only a difference makes it worth examining each step."""
        course = self._course()
        try:
            losses, weights = course.learn(mode), course.net.state_dict()
            expected_losses, expected = self._expected(len(losses), course.best)
        except DivergenceError:
            self.stepwise(mode)
            raise
        pair, count = f"between {mode} and {self.name}", min(len(losses), len(expected_losses))
        wrong = np.flatnonzero(self._tolerance.exceeded(losses[:count], expected_losses[:count]))
        gaps = {
            name: np.abs(weights[name].astype(np.float64) - x).max(initial=0)
            for name, x in expected.items()
        }
        parted = [n for n, x in expected.items() if self._tolerance.exceeded(weights[n], x).any()]
        if not len(wrong) and not parted and len(losses) == len(expected_losses):
            for name, x in self._metrics.items():
                if self._tolerance.exceeded(own := course.metrics[name], x).any():
                    raise AssertionError(f"the metric {name!r} differs {pair}: {own} and {x}.")
            loss_gap = np.abs(losses - expected_losses).max(initial=0)
            weight_gap = max(gaps.values(), default=0)
            return f"{count} steps, losses {loss_gap:.1e}, final weights {weight_gap:.1e}"

        self.stepwise(mode)
        found = [
            f"step {step}: the loss differs {pair}: {losses[step]} and {expected_losses[step]}."
            for step in wrong[:1]
        ]
        if len(losses) != len(expected_losses):
            found.append(f"Learning took {len(losses)} and {len(expected_losses)} steps {pair}.")
        for name in parted[:1]:
            found.append(f"After step {count - 1}, {name!r} differs by {gaps[name]:.3g} {pair}.")
        raise AssertionError(
            " ".join(found) + " From the same weights every step's gradients agree, so the cause "
            "lies in the updates, or in rounding that learning amplifies."
        )

    def stepwise(self, mode: ExecutionMode) -> str:
        """`mode` learns, and before each of its steps both sides examine it from those weights."""
        course = self._course()
        standard = (
            partial(course.probe, self._standard)
            if self._is_mode
            else self._reference(course).probe
        )
        steps, pair = course.steps(), f"between {mode} and {self.name}"
        expected_losses: list[float] = []
        gradient_gaps = [0.0]

        def examine_next(event: Event | None = None) -> None:
            if event is not None and event.loss is not None:
                self._check_loss(len(expected_losses) - 1, event.loss, expected_losses[-1], pair)
            if (step := next(steps, None)) is not None:
                found, expected = course.probe(mode, step), standard(step)
                gradient_gaps.append(self._check_step(len(expected_losses), found, expected, pair))
                expected_losses.append(expected.loss)

        examine_next()
        losses = course.learn(mode, examine_next)
        loss_gap = np.abs(losses - expected_losses[: len(losses)]).max(initial=0)
        return f"{len(losses)} steps, losses {loss_gap:.1e}, gradients {max(gradient_gaps):.1e}"

    def _check_loss(self, step: int, found: float, expected: float, pair: str) -> None:
        if self._tolerance.exceeded(found, expected):
            raise AssertionError(f"step {step}: the loss differs {pair}: {found} and {expected}.")

    def _check_step(self, step: int, found: Probe, expected: Probe, pair: str) -> float:
        """Blames a node, else the loss, else a gradient: each feeds the next."""
        tolerance = self._tolerance
        gradients = tolerance.differing(found.gradients, expected.gradients, overall=True)
        if gradients or tolerance.exceeded(found.loss, expected.loss):
            for name, gap in tolerance.differing(
                found.nodes(), expected.nodes(), overall=False
            ).items():
                raise AssertionError(
                    f"step {step}: the node {name!r} differs {pair} by {gap}. The losses are "
                    f"{found.loss} and {expected.loss}."
                )
        self._check_loss(step, found.loss, expected.loss, pair)
        for name, gap in gradients.items():
            others = ", ".join(map(repr, list(gradients)[1:])) or "none"
            raise AssertionError(
                f"step {step}: the gradient of {name!r} differs {pair} by {gap}. Other gradients "
                f"that differ: {others}."
            )
        return math.hypot(*(distance(x, expected.gradients[n]) for n, x in found.gradients.items()))
