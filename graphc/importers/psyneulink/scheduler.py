"""One trial of a composition, in the order of PsyNeuLink's scheduler.

A trial is passes over a queue of sets of nodes, until its condition for ending holds. Of each set,
the nodes whose conditions hold execute as one time step, and see each other's outputs as they were
before it. Structural conditions have already shaped the queue.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import psyneulink as pnl

from graphc.importers.psyneulink import mechanisms, slots
from graphc.importers.psyneulink.circuit import is_memory, teachers
from graphc.importers.psyneulink.components import Component, Unsupported
from graphc.importers.psyneulink.conditions import View, awaited
from graphc.importers.psyneulink.simulation import Simulation
from graphc.importers.psyneulink.slots import PASS, RUN, SCALES, TIME_STEP, TRIAL, Held
from graphc.importers.psyneulink.traced import Signal, both, either, is_identical, negated


def run_trial(
    sim: Simulation,
    comp: Component,
    data: Mapping[Component, Signal] | None = None,
    endings: Mapping[Component, Component] | None = None,
) -> None:
    """`data` feeds the outermost composition, and `endings` replace its own."""
    outer, sim.comp = sim.comp, comp
    with sim.blaming(comp):
        if not is_memory(comp):
            _Trial(sim, comp, {**comp.termination_processing, **(endings or {})}).run(data)
        elif comp in sim.memories and sim.is_unconditional:
            mechanisms.execute(sim, comp.input_CIM, data)
            sim.memories.pop(comp)()
            mechanisms.execute(sim, comp.output_CIM)
        else:
            raise Unsupported("the scheduling conditions must run it exactly once in every trial")
    sim.comp = outer


class _Trial:
    def __init__(self, sim: Simulation, comp: Component, endings: dict[Any, Component]) -> None:
        self._sim, self._comp, self._endings = sim, comp, endings
        self._scheduler = scheduler = comp.scheduler
        self._queue, self._idle = scheduler.consideration_queue, teachers(comp) | {comp.controller}
        self._timed = scheduler.get_absolute_conditions(endings).values()
        tick = scheduler._get_absolute_consideration_set_execution_unit(endings)
        self._view = View(sim, comp, tick if self._timed else None)
        self._conditions = {node: self._condition(node) for node in sorted(scheduler.nodes)}
        pairs = (pair for condition in self._conditions.values() for pair in awaited(condition))
        self._waits = [slots.CallsSince(comp, *pair) for pair in dict.fromkeys(pairs)]

    def _condition(self, node: Component) -> Component:
        """By default a node waits for each of those that it depends on."""
        if node in self._scheduler.conditions.conditions_basic:
            return self._scheduler.conditions.conditions_basic[node]
        condition = pnl.All(*(pnl.EveryNCalls(x, 1) for x in sorted(self._scheduler.graph[node])))
        condition.owner = node
        return condition

    def run(self, data: Mapping[Component, Signal] | None) -> None:
        sim, comp = self._sim, self._comp
        if comp is sim.circuit.comp:
            sim.increment(slots.RunsBegun(comp), lambda: np.where(self._begins_run(), 1, 0))
        self._restart_executions(TRIAL)
        for node in comp.nodes:
            if isinstance(node, pnl.Mechanism) and sim.base(node, "has_initializers"):
                is_due = self._holds(node, node.reset_stateful_function_when, "for resetting")
                sim.when(is_due, functools.partial(mechanisms.reset, sim, node))
        mechanisms.execute(sim, comp.input_CIM, data)
        if comp.is_nested:
            mechanisms.execute(sim, comp.parameter_CIM)
        if comp.controller is not None and comp.controller_time_scale == RUN:
            sim.when(self._begins_run(), lambda: self._control(pnl.BEFORE, RUN))
        self._control(pnl.BEFORE, TRIAL)
        self._control(pnl.BEFORE, PASS)
        self._start_scheduler()
        sim.loop(comp, self._goes_on, self._pass)
        self._control(pnl.AFTER, PASS)
        mechanisms.execute(sim, comp.output_CIM)
        self._control(pnl.AFTER, TRIAL)
        sim.set(slots.Passes(comp), sim.entry(slots.Elapsed(comp, PASS, TRIAL)))
        self._advance(TRIAL)

    def _begins_run(self) -> Signal:
        return self._sim.get(slots.Elapsed(self._comp, TRIAL, RUN)) == 0

    def _start_scheduler(self) -> None:
        sim = self._sim
        for slot in self._waits:
            sim.set(slot, 0)
        self._restart_calls(TRIAL)
        sim.set(slots.IsNewPass(self._comp), False)
        if self._timed:
            tick = self._view.tick
            now = slots.AbsoluteTime(self._comp, tick)
            points = (
                [slots.in_ticks(t, tick) for t in x.absolute_fixed_points] for x in self._timed
            )
            sim.set(now, np.maximum(sim.get(now), min(min(x, default=0) for x in points)))

    def _holds(self, component: Component, condition: Component, role: str) -> Signal:
        with self._sim.blaming(component, f"in its condition {role}, "):
            return self._view.holds(condition)
        return True

    def _goes_on(self) -> Signal:
        return negated(self._holds(self._comp, self._endings[TRIAL], "for ending a trial"))

    def _pass(self) -> None:
        self._restart_calls(PASS)
        has_chosen = self._consider_from(0)
        self._sim.when(not self._timed and negated(has_chosen), lambda: self._step({}))
        self._sim.set(slots.IsNewPass(self._comp), True)
        self._advance(PASS)

    def _consider_from(self, start: int, *, is_checked: bool = False) -> Signal:
        """The rest of a pass, which may end with the trial before any set. Returns if any ran."""
        has_chosen: Signal = False
        for place in range(start, len(self._queue)):
            goes_on = (is_checked and place == start) or self._sim.decided(self._goes_on())
            if goes_on is not True:
                rest = functools.partial(self._consider_from, place, is_checked=True)
                return either(has_chosen, self._sim.provided(goes_on, rest))
            has_chosen = either(has_chosen, self._consider(self._queue[place]))
        return has_chosen

    def _consider(self, nodes: set[Component]) -> Signal:
        """Chooses among a set until that changes nothing, and executes those. Returns if any."""
        sim, chosen = self._sim, dict.fromkeys(nodes, False)
        settled: dict[Component, Signal] = {}
        has_changed: Signal = True
        for _ in nodes:
            may_change, has_changed = has_changed, False
            for node in nodes:
                test = functools.partial(self._holds, node, self._conditions[node], "for running")
                if chosen[node] is True or may_change is False:
                    continue
                if settled.get(node) is not None and is_identical(settled[node], sim.peek(test)):
                    continue
                is_chosen = sim.provided(both(may_change, negated(chosen[node])), test)
                sim.when(is_chosen, functools.partial(self._count, node))
                chosen[node], has_changed = (
                    either(chosen[node], is_chosen),
                    either(has_changed, is_chosen),
                )
                if chosen[node] is not True:
                    settled[node] = sim.peek(test)
        is_any = functools.reduce(either, [chosen[node] for node in sorted(nodes)])
        sim.when(bool(self._timed) or is_any, lambda: self._step(chosen))
        return is_any

    def _count(self, node: Component) -> None:
        sim = self._sim
        for scale in SCALES:
            sim.increment(slots.Calls(self._comp, node, scale))
            sim.set(slots.HasRun(self._comp, node, scale), True)
        for slot in self._waits:
            if slot.owner is node:
                sim.set(slot, 0)
            if slot.node is node:
                sim.increment(slot)

    def _step(self, chosen: Mapping[Component, Signal]) -> None:
        sim = self._sim
        for node in self._conditions:
            sim.set(slots.JustRan(self._comp, node), chosen.get(node, False))
        is_new = slots.IsNewPass(self._comp)
        sim.when(sim.get(is_new), self._turn_pass)
        sim.set(is_new, False)
        self._control(pnl.BEFORE, TIME_STEP)
        fresh = {}
        for node in sorted(chosen.keys() - self._idle, key=self._order):
            before = {x: sim.entry(x) for x in (Held(port, "value") for port in node.output_ports)}
            sim.when(chosen[node], functools.partial(self._execute, node))
            for slot, entry in before.items():
                fresh[slot] = sim.entry(slot)
                sim.set(slot, entry)
        for slot, entry in fresh.items():
            sim.set(slot, entry)
        self._control(pnl.AFTER, TIME_STEP)
        self._advance(TIME_STEP)

    def _order(self, node: Component) -> tuple[int, str]:
        is_exact = self._scheduler.mode is pnl.SchedulingMode.EXACT_TIME
        return self._scheduler.consideration_queue_indices[node] if is_exact else 0, node.name

    def _execute(self, node: Component) -> None:
        self._sim.set(slots.Executions(node, TIME_STEP), 0)
        if isinstance(node, pnl.Composition):
            run_trial(self._sim, node)
        else:
            mechanisms.execute(self._sim, node)

    def _turn_pass(self) -> None:
        self._restart_executions(PASS)
        self._control(pnl.AFTER, PASS)
        self._control(pnl.BEFORE, PASS)

    def _control(self, order: str, scale: Component) -> None:
        comp = self._comp
        is_enabled = comp.controller is not None and comp.enable_controller
        if is_enabled and (comp.controller_mode, comp.controller_time_scale) == (order, scale):
            is_due = self._holds(comp.controller, comp.controller_condition, "for running")
            self._sim.when(is_due, lambda: mechanisms.execute(self._sim, comp.controller))

    def _advance(self, scale: Component) -> None:
        for within in SCALES:
            if within > scale:
                self._sim.increment(slots.Elapsed(self._comp, scale, within))
            elif within < scale:
                self._sim.set(slots.Elapsed(self._comp, within, scale), 0)
        if scale == TIME_STEP and self._timed:
            self._sim.increment(slots.AbsoluteTime(self._comp, self._view.tick))

    def _restart_calls(self, scale: Component) -> None:
        for node in self._conditions:
            for within in SCALES[: SCALES.index(scale) + 1]:
                self._sim.set(slots.Calls(self._comp, node, within), 0)
                self._sim.set(slots.HasRun(self._comp, node, within), False)

    def _restart_executions(self, scale: Component) -> None:
        for node in self._comp.nodes:
            for within in SCALES[: SCALES.index(scale) + 1]:
                self._sim.set(slots.Executions(node, within), 0)
