"""PsyNeuLink's conditions, as tests of a scheduler's counts and clocks."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import psyneulink as pnl
from psyneulink.core.globals.utilities import call_with_pruned_args

from graphc.importers.psyneulink import slots
from graphc.importers.psyneulink.components import Component, Unsupported
from graphc.importers.psyneulink.functions import Rule, chosen
from graphc.importers.psyneulink.mechanisms import is_finished
from graphc.importers.psyneulink.simulation import Simulation
from graphc.importers.psyneulink.slots import LIFE, PASS, RUN, TIME_STEP, TRIAL
from graphc.importers.psyneulink.traced import Signal, array, both, either, negated, truth
from graphc.importers.psyneulink.user_code import trace


class View(NamedTuple):
    """What a condition sees: the simulation, and the composition whose scheduler asks."""

    sim: Simulation
    comp: Component
    tick: Any = None
    """The length of a time step, if any condition speaks of absolute time."""

    def holds(self, condition: Component) -> Signal:
        rule = chosen(_RULES, _kind(condition), "condition")
        arguments = _arguments(condition) | {"self": condition}
        names = list(inspect.signature(rule).parameters)[1:]
        return truth(rule(self, **{name: arguments[name] for name in names}))

    def calls(self, node: Component, within: Component) -> Signal:
        return self.sim.get(slots.Calls(self.comp, self.member(node), within))

    def member(self, node: Component) -> Component:
        if node not in self.comp.scheduler.nodes:
            raise Unsupported(f"{node.name!r} is not a node of {self.comp.name!r}")
        return node

    def since(self, time: Any) -> Signal:
        """The time steps that have gone by since an absolute time."""
        now = self.sim.get(slots.AbsoluteTime(self.comp, self.tick))
        return now - slots.in_ticks(time, self.tick)


def _kind(condition: Component) -> str | None:
    """The built-in class that defines the test, which shorthands such as `AtTrialStart` inherit."""
    homes = "graph_scheduler.condition", pnl.Condition.__module__
    if type(condition).is_satisfied.__module__ not in homes:
        raise Unsupported(f"{type(condition).__name__} has an `is_satisfied` of its own")
    test = condition.func
    return test.__qualname__.split(".")[0] if getattr(test, "__module__", None) in homes else None


def _arguments(condition: Component) -> dict[str, Any]:
    """A built-in condition passes some of its arguments to its test, and encloses the others."""
    if _kind(condition) is None:
        return {}
    bound = inspect.signature(condition.func).bind_partial(*condition.args)
    bound.apply_defaults()
    enclosed = inspect.getclosurevars(condition.func).nonlocals
    return {**bound.arguments, **enclosed, **condition.kwargs}


def awaited(condition: Component) -> Iterator[tuple[Component, Component]]:
    """For each `EveryNCalls` in a condition, the node that it counts and the one that waits."""
    if isinstance(condition, pnl.EveryNCalls):
        yield condition.args[0], condition.owner
    for inner in condition.args:
        if hasattr(inner, "is_satisfied"):
            yield from awaited(inner)


def _users(view: View, self: Component, func: Any = None) -> Signal:
    context = view.sim.settings.own
    known = {"scheduler": view.comp.scheduler, "context": context, **self.kwargs}
    known["execution_id"] = context.execution_id
    call = functools.partial(call_with_pruned_args, **known)
    return trace(view.sim, func or self.func, lambda test: truth(call(test, *self.args)))


def _all(view: View, conds: list[Component]) -> Signal:
    outcome: Signal = True
    for condition in conds:
        outcome = view.sim.provided(outcome, functools.partial(view.holds, condition))
    return outcome


def _any(view: View, conds: list[Component]) -> Signal:
    outcome: Signal = False
    for condition in conds:
        test = functools.partial(view.holds, condition)
        outcome = either(outcome, view.sim.provided(negated(outcome), test))
    return outcome


def _n_when(view: View, self: Component, condition: Component, n: int) -> Signal:
    sim, count = view.sim, slots.Satisfactions(self)
    outcome = sim.provided(sim.get(count) < n, lambda: view.holds(condition))
    sim.when(outcome, lambda: sim.increment(count))
    return outcome


def _on_clock(scale: Component, compare: Rule) -> Rule:
    def rule(view: View, n: int, time_scale: Component) -> Signal:
        if time_scale <= max(scale, PASS):
            raise Unsupported(f"PsyNeuLink does not count {scale.name} within {time_scale.name}")
        return compare(view.sim.get(slots.Elapsed(view.comp, scale, time_scale)), n)

    return rule


def _on_runs(compare: Rule) -> Rule:
    return lambda view, n: compare(view.sim.elapsed(view.comp, RUN, LIFE), n)


def _on_calls(compare: Rule) -> Rule:
    return lambda view, dependency, n, time_scale: compare(view.calls(dependency, time_scale), n)


def _on_finished(join: Rule) -> Rule:
    def rule(view: View, dependencies: list[Component]) -> Signal:
        nodes = dependencies or view.comp.scheduler.nodes
        return functools.reduce(join, [is_finished(view.sim, node) for node in nodes])

    return rule


def _all_have_run(view: View, dependencies: list[Component], time_scale: Component) -> Signal:
    nodes = map(view.member, dependencies or view.comp.scheduler.nodes)
    flags = (truth(view.sim.get(slots.HasRun(view.comp, node, time_scale))) for node in nodes)
    return functools.reduce(both, flags, True)


def _every_n_calls(view: View, self: Component, dependency: Component, n: int) -> Signal:
    if self.owner not in view.comp.scheduler.nodes:
        raise Unsupported("`EveryNCalls` needs a node as its owner")
    return view.sim.get(slots.CallsSince(view.comp, view.member(dependency), self.owner)) >= n


def _threshold(
    view: View, self: Component, threshold: float, comparator: str, indices: Any
) -> Signal:
    value = view.sim.lookup(self.dependency, self.parameter)
    for index in [indices] if isinstance(indices, pnl.TimeScale) else indices or ():
        value = value[index]
    value = array(value).item()
    if comparator not in ("==", "!="):
        return pnl.comparison_operators[comparator](value, threshold)
    is_close = truth(np.isclose(value, threshold, rtol=self.rtol, atol=self.atol))
    return is_close if comparator == "==" else negated(is_close)


def _time_interval(view: View, self: Component, repeat: Any, start: Any, end: Any) -> Signal:
    tests, scheduler = [], view.comp.scheduler
    if repeat is not None:
        if scheduler.mode is pnl.SchedulingMode.EXACT_TIME and start is not None:
            origin = start
        else:
            (place,) = (i for i, x in enumerate(scheduler.consideration_queue) if self.owner in x)
            origin = place * view.tick
        tests.append(view.since(origin) % slots.in_ticks(repeat, view.tick) == 0)
    if start is not None:
        tests.append(view.since(start) >= 0 if self.start_inclusive else view.since(start) > 0)
    if end is not None:
        tests.append(view.since(end) <= 0 if self.end_inclusive else view.since(end) < 0)
    return functools.reduce(both, map(truth, tests))


_ORDERS = {"Before": operator.lt, "At": operator.eq, "After": operator.gt}
_UNITS = {"ConsiderationSetExecution": TIME_STEP, "Pass": PASS, "EnvironmentStateUpdate": TRIAL}

_RULES: dict[str | None, Callable[..., Signal]] = {
    None: lambda view, self: _users(view, self),
    "WhileNot": lambda view, self, func: negated(truth(_users(view, self, func))),
    "Always": lambda view: True,
    "Never": lambda view: False,
    "All": _all,
    "Any": _any,
    "Not": lambda view, condition: negated(view.holds(condition)),
    "NWhen": _n_when,
    **{a + b: _on_clock(_UNITS[b], _ORDERS[a]) for a in _ORDERS for b in _UNITS},
    "AfterNConsiderationSetExecutions": _on_clock(TIME_STEP, operator.ge),
    "AfterNPasses": _on_clock(PASS, operator.ge),
    "AfterNEnvironmentStateUpdates": _on_clock(TRIAL, operator.ge),
    "EveryNPasses": _on_clock(PASS, lambda count, n: count % n == 0),
    "AtEnvironmentSequence": _on_runs(operator.eq),
    "AfterEnvironmentSequence": _on_runs(operator.gt),
    "AfterNEnvironmentSequences": _on_runs(operator.ge),
    "BeforeNCalls": _on_calls(operator.lt),
    "AtNCalls": _on_calls(operator.eq),
    "AfterCall": _on_calls(operator.gt),
    "AfterNCalls": _on_calls(operator.ge),
    "AfterNCallsCombined": lambda view, dependencies, n, time_scale: (
        sum(view.calls(node, time_scale) for node in dependencies) >= n
    ),
    "EveryNCalls": _every_n_calls,
    "JustRan": lambda view, dependency: view.sim.get(slots.JustRan(view.comp, dependency)),
    "AllHaveRun": _all_have_run,
    "WhenFinished": lambda view, dependency: is_finished(view.sim, dependency),
    "WhenFinishedAny": _on_finished(either),
    "WhenFinishedAll": _on_finished(both),
    "Threshold": _threshold,
    "TimeInterval": _time_interval,
    "TimeTermination": lambda view, t, inclusive: (
        view.since(t) >= 0 if inclusive else view.since(t) > 0
    ),
}
"""By the names that `graph_scheduler` gives them, where a trial is an environment state update."""
