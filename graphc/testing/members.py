"""`assert_equivalent` for a population, whose oracle is each member alone."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphc.composition import Composition
from graphc.driver.backends import ExecutionMode
from graphc.errors import DivergenceError, InputError
from graphc.ir.node import Array
from graphc.learning.history import Event
from graphc.learning.optimizers import checked_optimizer
from graphc.learning.streams import is_stream
from graphc.marks import Each, map_each
from graphc.population import Population
from graphc.populations.gathering import of_members
from graphc.populations.histories import MemberEvent
from graphc.testing.course import STEP, Course
from graphc.testing.tolerance import Tolerance, distance


class _Record(NamedTuple):
    """What one member did."""

    losses: Array
    weights: list[dict[str, Array]]
    """In float32 after each step, and otherwise only at the end."""
    has_diverged: bool


class MemberComparison:
    """Of a population in some modes with its members alone in the `standard` mode."""

    def __init__(
        self,
        population: Population,
        inputs: Any,
        targets: Any,
        options: Mapping[str, Any],
        standard: ExecutionMode,
        tolerance: Tolerance,
    ) -> None:
        if options.get("callbacks"):
            raise InputError("`assert_equivalent` takes no `callbacks` for a population.")
        self._population, self._options = population[:], dict(options)
        self._standard, self._tolerance = standard, tolerance
        self.name = f"each member alone in {standard}"
        optimizer, size = self._options.pop("optimizer", None), len(population)
        if optimizer is not None and [optimizer] != population._optimizers:
            copied = of_members(checked_optimizer(optimizer, size), np.arange(size))
            memory = population._memory_of(optimizer).map(np.array)
            self._population._memories.setdefault(copied, memory)
            self._population.optimizer = copied

        def listed(given: Any) -> Any:
            is_iterable = is_stream(population._model, given, targets, options.get("minimize"))
            return list(given) if is_iterable else given

        is_marked = isinstance(inputs, Each)
        self._inputs = Each(list(map(listed, inputs.values))) if is_marked else listed(inputs)
        self._targets, self._is_stepwise = targets, population.dtype == np.float32
        self._alone: dict[int, _Record] = {}

    def _call_of(self, member: int) -> tuple[Composition, Any, Any, dict[str, Any]]:
        def own(tree: Any) -> Any:
            if type(tree) is list and self._targets is None:  # minibatches may hold marks too
                return list(map(own, tree))
            return map_each(tree, lambda marked: marked.values[member])

        return self._population[member], own(self._inputs), own(self._targets), own(self._options)

    def check_each(self, check: Callable[..., object]) -> None:
        """Call `check` as `learn` would be called, for each member that does not diverge."""
        for member in range(len(self._population)):
            net, inputs, targets, options = self._call_of(member)
            with _naming(member), contextlib.suppress(DivergenceError):
                check(net, inputs, targets, **options)

    def compare(self, mode: ExecutionMode) -> str:
        pair, gaps = f"between the population in {mode} and the member alone", [(0.0, 0.0)]
        for member, found in enumerate(self._together(mode)):
            if self._is_stepwise or member not in self._alone:
                with _naming(member):
                    self._alone[member] = self._learn_alone(member, found, pair)
            with _naming(member):
                gaps.append(self._check(found, self._alone[member], pair))
        losses, weights = np.max(gaps, axis=0)
        return f"{len(gaps) - 1} members, losses {losses:.1e}, final weights {weights:.1e}"

    def _together(self, mode: ExecutionMode) -> Iterator[_Record]:
        population, options, states = self._population[:], dict(self._options), []
        options["retain"] = {**(options.get("retain") or {}), "losses": STEP}
        options["device"] = options.get("device") if mode._uses_torch else None

        def record(event: MemberEvent) -> None:
            states.append((event.loss, population.state_dict()))

        options["callbacks"] = {STEP: record} if self._is_stepwise else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "members? .* diverged", RuntimeWarning)
            given = {"progress": False, **options, "execution_mode": mode}
            histories = population.learn(self._inputs, self._targets, **given)
        last = population.state_dict()
        for member, history in enumerate(histories):
            own = [*(state for losses, state in states if not np.isnan(losses[member])), last]
            weights = [{name: x[member] for name, x in state.items()} for state in own]
            yield _Record(history.losses, weights, bool(histories.diverged[member]))

    def _learn_alone(self, member: int, found: _Record, pair: str) -> _Record:
        """In float32, it goes on after each step from the weights that the population reached."""
        course, losses = Course(*self._call_of(member)), list[float | None]()
        steps, gradients = course.steps(), dict[str, Array]()

        def look_ahead() -> None:
            if self._is_stepwise and (step := next(steps, None)) is not None:
                gradients.update(course.probe(self._standard, step).gradients)

        def after_step(event: Event) -> None:
            losses.append(event.loss)
            if self._is_stepwise and len(losses) < len(found.weights):
                reached = found.weights[len(losses) - 1]
                self._check_update(len(losses) - 1, reached, course.net, gradients, pair)
                course.net.load_state_dict(reached)
                look_ahead()

        look_ahead()
        try:
            course.learn(self._standard, after_step)
        except DivergenceError:
            return _Record(np.array(losses, float), [course.net.state_dict()], True)
        return _Record(np.array(losses, float), [course.net.state_dict()], False)

    def _check_update(
        self,
        step: int,
        reached: Mapping[str, Array],
        alone: Composition,
        gradients: Mapping[str, Array],
        pair: str,
    ) -> None:
        """Adam takes a whole step on a gradient of mere rounding, so such weights are left out."""
        expected, norm = alone.state_dict(), math.hypot(*map(np.linalg.norm, gradients.values()))
        rounding = self._tolerance.rtol * norm
        for name, gradient in gradients.items():
            expected[name] = np.where(abs(gradient) <= rounding, reached[name], expected[name])
        for name, gap in self._tolerance.differing(reached, expected, overall=False).items():
            raise AssertionError(f"after step {step}, {name!r} differs {pair} by {gap}.")

    def _check(self, found: _Record, expected: _Record, pair: str) -> tuple[float, float]:
        """The largest differences of a loss and of a final weight."""
        count = min(len(found.losses), len(expected.losses))
        ours, theirs = found.losses[:count], expected.losses[:count]
        for step in np.flatnonzero(self._tolerance.exceeded(ours, theirs))[:1]:
            raise AssertionError(
                f"step {step}: the loss differs {pair}: {ours[step]} and {theirs[step]}."
            )
        ends = [
            f"{'diverged' if x.has_diverged else 'ended'} after {len(x.losses)} steps"
            for x in (found, expected)
        ]
        if ends[0] != ends[1]:
            raise AssertionError(f"it {ends[0]} in the population, but {ends[1]} alone.")
        weights, gaps = expected.weights[-1], [0.0]
        for name, x in found.weights[-1].items():
            gaps.append(distance(x, weights[name]))
            if self._tolerance.exceeded(x, weights[name]).any():
                raise AssertionError(f"in the end, {name!r} differs {pair} by {gaps[-1]:.3g}.")
        return np.abs(ours - theirs).max(initial=0), max(gaps)


@contextlib.contextmanager
def _naming(member: int) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"member {member}: {error}") from None
