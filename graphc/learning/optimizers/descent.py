"""An optimizer as it applies to some of a model's weights, for a composition or a population."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from graphc import schedules
from graphc.errors import InputError
from graphc.ir.graph import substitute
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import constant, placeholder
from graphc.ir.node import Array, Node, Type
from graphc.ir.program import placeholders
from graphc.learning.optimizers import rules
from graphc.learning.optimizers.base import Coefficients, Optimizer
from graphc.marks import Each, map_each
from graphc.model import Model


class Memory(Protocol):
    """What an optimizer remembers, by parameter. For a population, members lie on axis 0."""

    def steps(self, parameter: str) -> int | Array: ...

    def moment(self, parameter: str, kind: str) -> Array | None: ...


class Group(NamedTuple):
    """Parameters that share their coefficients: they have one rate, decay and count of steps."""

    rate_key: str | None
    decay_key: str | None
    parameters: list[str]


def moment_name(parameter: str, kind: str) -> str:
    return f"<{kind} of {parameter}>"


def _coefficient_name(group: int, coefficient: str) -> str:
    return f"{coefficient} {group}"


class Descent:
    """For an optimizer with a formula in the IR. `members` is the size of a population."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: Model,
        weights: Mapping[str, Node],
        memory: Memory,
        members: int | None,
    ) -> None:
        self.optimizer, self._dtype, self._weights = optimizer, model.dtype, weights
        self._memory, self._members = memory, members
        found: dict[Hashable, Group] = {}
        aliases, decay_keys = model.variable_names(), optimizer._decay_keys()
        is_uniform = not (optimizer.rates or decay_keys)
        for name in weights:
            keys = (None, None) if is_uniform else optimizer._keys(aliases[model.variables[name]])
            steps = memory.steps(name)
            key = keys, steps.tobytes() if isinstance(steps, np.ndarray) else steps
            (found.get(key) or found.setdefault(key, Group(*keys, []))).parameters.append(name)
        self.groups = list(found.values())
        self._formula = self._present_formula()
        self.structure = self._formula, decay_keys, *optimizer.rates

    def _present_formula(self) -> Hashable:
        return self.optimizer._formula()

    @property
    def key(self) -> Hashable:
        """Equal for two descents exactly when their steps are the same program."""
        return self._formula, *((x.decay_key, *x.parameters) for x in self.groups)

    @property
    def is_current(self) -> bool:
        """False once someone has changed the optimizer in a way that needs another program."""
        optimizer = self.optimizer
        return self.structure == (
            self._present_formula(),
            optimizer._decay_keys(),
            *optimizer.rates,
        )

    def step(self, gradients: Mapping[str, Node]) -> dict[Node, Node]:
        """The new weights and moments, by their placeholders."""
        new, everyone = {}, None if self._members is None else np.arange(self._members)
        for number, group in enumerate(self.groups):
            optimizer = _of_members(self.optimizer._narrowed(group.decay_key), everyone)
            coefficient = partial(self._coefficient, optimizer._constants(), number)
            for name in group.parameters:
                weight, moment = self._weights[name], partial(self._moment, name)
                new[weight], moments = optimizer._step(weight, gradients[name], moment, coefficient)
                new |= {moment(kind): value for kind, value in moments.items()}
        return new

    def _moment(self, parameter: str, kind: str) -> Node:
        return placeholder("variable", moment_name(parameter, kind), *self._weights[parameter].type)

    def _coefficient(self, constants: Coefficients, group: int, kind: str) -> Node:
        if self._members is None and kind in self.optimizer._member_factors:
            return constant(1, self._dtype)
        if isinstance(number := constants.get(kind), float | int):
            return constant(number, self._dtype)
        return placeholder("step", _coefficient_name(group, kind), self._dtype)

    def scalars(
        self, taken: Sequence[Any], most: Any, steps: int, members: Array | None = None
    ) -> Coefficients:
        """The coefficients of `steps` steps that follow those which each group has `taken`.

        Schedules count on from the `most` of these. For some `members` of a population, all are
        arrays that broadcast to `(members, passes, steps)`.
        """
        scalars: Coefficients = {}
        for number, group in enumerate(self.groups):
            rate = self.optimizer._rate(group.rate_key)
            if type(rate) is not float:
                rate = self.rate(group, schedules.counts_after(most, steps), members)
            for kind, value in self._coefficients(number, rate, taken[number], steps, members):
                scalars[_coefficient_name(number, kind)] = value
        return scalars

    def rate(self, group: Group, counts: schedules.Counts, members: Array | None = None) -> Any:
        key = group.rate_key
        label = f"the schedule in `{'lr' if key is None else f'rates[{key!r}]'}`"
        rate = map_each(self.optimizer._rate(key), partial(_rows, members))
        return schedules.values(rate, counts, label, least=0)

    def _coefficients(
        self, group: int, rate: Any, taken: Any, steps: int, members: Array | None
    ) -> Collection[tuple[str, Any]]:
        optimizer = self.optimizer._narrowed(self.groups[group].decay_key)
        if members is None:
            return optimizer._coefficients(rate, taken, steps).items()
        optimizer = _of_members(optimizer, members)
        return (optimizer._constants() | optimizer._coefficients(rate, taken, steps)).items()

    def moments(self, updated: Collection[str]) -> dict[str, tuple[str, str]]:
        """The parameter and the kind of each of a step's `updated` variables that is a moment."""
        found = {moment_name(*key): key for key in self._moments()}
        return {name: key for name, key in found.items() if name in updated}

    def _moments(self) -> Iterator[tuple[str, str]]:
        return ((name, kind) for name in self._weights for kind in self.optimizer._moments)

    def ready(self, parameter: str, kind: str, weights: Array) -> Array:
        """The moment that the next step is to find, which is the remembered one if that serves."""
        known = self._memory.moment(parameter, kind)
        if known is None:
            return np.broadcast_to(np.zeros((), weights.dtype), weights.shape)
        return self._fitting(parameter, kind, known, self._weights[parameter].type)

    def _fitting(self, parameter: str, kind: str, known: Array, like: Type) -> Array:
        shape = known.shape[self._members is not None :]
        if known.dtype != like.dtype or shape != like.shape:
            raise InputError(
                f"the optimizer's {kind!r} for {parameter!r} is {known.dtype} of shape {shape}, "
                f"but its step needs {like.dtype} of shape {like.shape}. Pass a new optimizer."
            )
        return known


class TracedDescent(Descent):
    """For an optimizer that has `init` and `update`."""

    _formula: tuple[tuple[str, rules.Rule, tuple[str, ...]], ...]

    def _present_formula(self) -> Hashable:
        """Each parameter, with its rule, and the moments that follow its count of steps."""
        optimizer = self.optimizer
        self._traces = traces = optimizer._kept_traces()
        found: list[Hashable] = []
        for _, key, parameters in self.groups:
            for name in parameters:
                shape: Any = self._weights[name].shape
                if (known := traces.get((key, self._dtype, shape))) is None:
                    rule = rules.trace_rule(optimizer._narrowed(key), self._dtype, shape)
                    traces[key, self._dtype, shape] = known = rule, list(rule.counters())
                    optimizer._keep_traces(traces)
                counters = [kind for kind, first in known[1] if self._counts(name, kind, first)]
                found.append((name, known[0], tuple(counters)))
        return tuple(found)

    def _counts(self, parameter: str, kind: str, first: float) -> bool:
        known, steps = self._memory.moment(parameter, kind), self._memory.steps(parameter)
        if known is not None and not known.ndim and type(steps) is int:  # asked before each block
            return not steps or known.item() == first + steps
        if known is None or known.shape != np.shape(steps):
            return not np.any(steps)
        return bool(((known == first + steps) | (steps == 0)).all())

    @cached_property
    def _rules(self) -> dict[str, rules.Rule]:
        return {name: rule for name, rule, _ in self._formula}

    @cached_property
    def _split(self) -> list[tuple[dict[str, list[Node]], rules.HostProgram]]:
        """For each group, what the step computes for each parameter, and what the host does."""

        def split(group: Group) -> tuple[dict[str, list[Node]], rules.HostProgram]:
            names: dict[Node, str] = {}
            own = (x for x in self._formula if x[0] in group.parameters)
            new = {name: rules.hoisted(rule, counters, names) for name, rule, counters in own}
            return new, rules.HostProgram(names)

        traces, key = self._traces, self.key
        if key not in traces:
            traces[key] = list(map(split, self.groups))
        return list(traces[key])

    def step(self, gradients: Mapping[str, Node]) -> dict[Node, Node]:
        new: dict[Node, Node] = {}
        for number, (by_parameter, _) in enumerate(self._split):
            for name, nodes in by_parameter.items():
                roots, kinds = rules.lowered(nodes, self._dtype), self._rules[name].kinds
                own = {rules.WEIGHT: self._weights[name]} | {
                    kind: placeholder("variable", moment_name(name, kind), *x.type)
                    for kind, x in zip(kinds, roots[1:], strict=True)
                }
                given = own | {rules.GRADIENT: gradients[name]}
                replaced = {x: given[key] for key, x in placeholders(roots, "variable").items()}
                for key, x in placeholders(roots, "step").items():
                    replaced[x] = placeholder("step", _coefficient_name(number, key), x.dtype)
                new.update(zip(own.values(), substitute(roots, replaced), strict=True))
        return new

    def _coefficients(
        self, group: int, rate: Any, taken: Any, steps: int, members: Array | None
    ) -> Collection[tuple[str, Any]]:
        given = {rules.RATE: np.asarray(rate)} | self._marks(self.groups[group], members)
        return self._split[group][1](schedules.counts_after(taken, steps), given).items()

    def _marks(self, group: Group, members: Array | None) -> dict[str, Array]:
        found: list[Each] = []
        if members is not None:
            self.optimizer._narrowed(group.decay_key)._marked(found.append)
        return {rules.mark_name(i): _rows(members, x) for i, x in enumerate(found)}

    def _moments(self) -> Iterator[tuple[str, str]]:
        return ((name, kind) for name, rule in self._rules.items() for kind in rule.kinds)

    def ready(self, parameter: str, kind: str, weights: Array) -> Array:
        """`init` sees a weight as it is before its first step."""
        rule, known = self._rules[parameter], self._memory.moment(parameter, kind)
        first, is_new = (
            rule.first[rule.kinds.index(kind)],
            np.equal(self._memory.steps(parameter), 0),
        )
        if known is not None and not is_new.all():
            dtype = self._dtype if first.dtype == "float" else first.dtype
            self._fitting(parameter, kind, known, Type(dtype, first.shape))
            if not is_new.any():
                return known
        fresh = self._initial(parameter, rules.lowered([first], self._dtype)[0], weights)
        if known is None or is_new.all():
            return fresh
        return np.where(is_new.reshape(-1, *[1] * first.rank), fresh, known)

    def _initial(self, parameter: str, first: Node, weights: Array) -> Array:
        size, group = self._members or 1, next(x for x in self.groups if parameter in x.parameters)
        members = None if self._members is None else np.arange(size)
        given = self._marks(group, members)
        read = placeholders([first], "variable") | placeholders([first], "step")
        if rules.RATE in read:
            given[rules.RATE] = self.rate(group, np.zeros((1, 1, 1), np.int64), members)
        given = {name: np.broadcast_to(np.ravel(x), size) for name, x in given.items()}
        given[rules.WEIGHT] = weights[np.newaxis] if members is None else weights
        evaluate = Interpreter([first])
        found = [
            evaluate({x: np.asarray(given[name][i], x.dtype) for name, x in read.items()})[0]
            for i in range(size if read else 1)
        ]
        stack = np.broadcast_to(np.array(found, first.dtype), (size, *found[0].shape))
        return stack[0, ...] if members is None else stack


def descent_of(
    optimizer: Optimizer,
    model: Model,
    weights: Mapping[str, Node],
    memory: Memory,
    members: int | None = None,
) -> Descent:
    kind = TracedDescent if optimizer._is_traced else Descent
    return kind(optimizer, model, weights, memory, members)


def _rows(members: Array | None, mark: Each) -> Array:
    rows: Array = mark.values[members, None, None]
    return rows


def _of_members(optimizer: Optimizer, members: Array | None) -> Optimizer:
    """With an array of shape `(members, 1, 1)` for each `gx.each` among its settings."""
    return optimizer if members is None else optimizer._marked(partial(_rows, members))
