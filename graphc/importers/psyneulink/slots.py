"""Everything that running a composition may change, and where each stands before the next run."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
import psyneulink as pnl

from graphc.importers.psyneulink.components import Component, Settings, Unsupported, holder
from graphc.importers.psyneulink.traced import array

TIME_STEP, PASS, TRIAL, RUN, LIFE = SCALES = sorted(pnl.TimeScale)
SCALE_NAMES = dict(zip(SCALES, ("time_step", "pass", "trial", "run", "life"), strict=True))


def _numbers(x: Any) -> Any:
    """Numbers as floats, and anything else as it is."""
    if isinstance(x, bool | enum.Enum) or not isinstance(
        x, int | float | list | np.ndarray | np.number | np.void
    ):
        return x
    try:
        numbers = array(x)
    except Unsupported:
        return x.item() if isinstance(x, np.ndarray) and not x.ndim else x
    is_flag = isinstance(numbers, np.ndarray) and numbers.dtype == bool and not numbers.ndim
    return bool(numbers) if is_flag else numbers.astype(float)


@dataclass(frozen=True)
class Held:
    """A parameter of any component, such as a port's `value`."""

    part: Component
    name: str

    def __str__(self) -> str:
        port = f"[{self.part.name}]" if isinstance(self.part, pnl.Port) else ""
        return f"{holder(self.part).name}{port}.{self.name}"

    def first(self, settings: Settings) -> Any:
        return _numbers(settings.get(self.part, self.name))


@dataclass(frozen=True)
class Previous:
    """A mechanism's value before its latest one."""

    mechanism: Component

    def __str__(self) -> str:
        return f"{self.mechanism.name}.value.previous"

    def first(self, settings: Settings) -> Any:
        context = settings.context(self.mechanism, "value")
        previous = self.mechanism.parameters.value.get_previous(context, fallback_value=None)
        return _numbers(settings.get(self.mechanism, "value") if previous is None else previous)


@dataclass(frozen=True)
class Executions:
    """A mechanism's own count, to which each round of executing until finished adds."""

    mechanism: Component
    within: Component

    def __str__(self) -> str:
        return f"{self.mechanism.name}.num_executions.{SCALE_NAMES[self.within]}"

    def first(self, settings: Settings) -> Any:
        if self.within <= RUN and self.mechanism in settings.comp.nodes:
            return 0
        return settings.get(self.mechanism, "num_executions")[self.within]


@dataclass(frozen=True)
class Elapsed:
    """The units of one time scale that a scheduler has completed in the present one of another."""

    comp: Component
    scale: Component
    within: Component

    def __str__(self) -> str:
        return f"{self.comp.name}.{SCALE_NAMES[self.scale]} in {SCALE_NAMES[self.within]}"

    def first(self, settings: Settings) -> Any:
        clock = self.comp.scheduler.clocks.get(settings.own.execution_id)
        if clock is None or self.within <= TRIAL:
            return 0
        return clock.get_total_times_relative(self.scale, self.within)


@dataclass(frozen=True)
class RunsBegun:
    """Unlike the runs that have ended, a trial can count these."""

    comp: Component

    def __str__(self) -> str:
        return f"{self.comp.name}.runs"

    def first(self, settings: Settings) -> Any:
        return Elapsed(self.comp, RUN, LIFE).first(settings)


@dataclass(frozen=True)
class AbsoluteTime:
    """In units of `tick`, the length of a time step."""

    comp: Component
    tick: Any

    def __str__(self) -> str:
        return f"{self.comp.name}.time"

    def first(self, settings: Settings) -> Any:
        clock = self.comp.scheduler.clocks.get(settings.own.execution_id)
        return 0 if clock is None else in_ticks(clock.time.absolute, self.tick)


def in_ticks(time: Any, tick: Any) -> float:
    return round(float(time.to(tick.u).m) / float(tick.m), 6)


@dataclass(frozen=True)
class Calls:
    """How often a scheduler has chosen a node."""

    comp: Component
    node: Component
    within: Component

    def __str__(self) -> str:
        return f"{self.node.name}.calls in {SCALE_NAMES[self.within]}"

    def first(self, settings: Settings) -> Any:
        counts = self.comp.scheduler.counts_total.get(settings.own.execution_id)
        if counts is None or (self.within <= RUN and self.comp is settings.comp):
            return 0
        return counts[self.within][self.node]


@dataclass(frozen=True)
class HasRun(Calls):
    """Unlike the count, it is known throughout a trial whose length the data decides."""

    def __str__(self) -> str:
        return f"{self.node.name}.has_run in {SCALE_NAMES[self.within]}"

    def first(self, settings: Settings) -> Any:
        return bool(super().first(settings))


def starts_with_each_run(slot: Any, comp: Component) -> bool:
    """Whether `comp.run` restarts this count. Within nested compositions it restarts none."""
    match slot:
        case Elapsed() | Calls():
            return bool(slot.within == RUN and slot.comp is comp)
        case Executions():
            return bool(slot.within == RUN and slot.mechanism in comp.nodes)
    return False


@dataclass(frozen=True)
class CallsSince:
    """How often a node has been chosen in this trial since another, `owner`, last was."""

    comp: Component
    node: Component
    owner: Component

    def first(self, settings: Settings) -> Any:
        return 0


@dataclass(frozen=True)
class JustRan:
    comp: Component
    node: Component

    def __str__(self) -> str:
        return f"{self.node.name}.just_ran"

    def first(self, settings: Settings) -> Any:
        steps = self.comp.scheduler.execution_list.get(settings.own.execution_id)
        return bool(steps) and self.node in steps[-1]


@dataclass(frozen=True)
class IsNewPass:
    """Whether a pass has ended since the last time step."""

    comp: Component

    def first(self, settings: Settings) -> Any:
        return False


@dataclass(frozen=True)
class Passes:
    """How many passes the latest trial took."""

    comp: Component

    def first(self, settings: Settings) -> Any:
        return 0


@dataclass(frozen=True)
class Satisfactions:
    """How often an `NWhen` has held."""

    condition: Component

    def __str__(self) -> str:
        return "NWhen.satisfactions"

    def first(self, settings: Settings) -> Any:
        return self.condition.satisfactions.get(settings.own.execution_id, 0)
