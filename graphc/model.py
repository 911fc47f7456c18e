"""A composition's graph and weights as plain data: what the front end gives the driver."""

from __future__ import annotations

import copy
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from graphc.errors import InputError
from graphc.ir.example import Pool
from graphc.ir.graph import substitute, walk
from graphc.ir.node import Array, Node
from graphc.tables import Columns

Draw: TypeAlias = Callable[["np.random.Generator"], Any]


class Bounds(NamedTuple):
    """The values that a weight may take. Each array has its dtype, and broadcasts to its shape."""

    low: Array | None
    high: Array | None

    def dense(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Both in the weight's shape, and infinite where there is no bound."""
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return np.broadcast_to(low, shape), np.broadcast_to(high, shape)

    def require(self, name: str, array: Array) -> None:
        """Raise unless the weight called `name` may hold `array`."""
        low, high = self.dense(array.shape)
        for place in map(tuple, np.argwhere(~((low <= array) & (array <= high)))[:1].tolist()):
            where = f" at {list(place)}" if place else ""
            raise InputError(
                f"{name!r} cannot be {array[place]!s}{where}, which is outside its bounds of "
                f"{low[place]!s} to {high[place]!s}. Clip the values first, or widen the bounds."
            )


class Variable:
    """A weight or a state. Compositions that share it hold the same object."""

    _versions: ClassVar = itertools.count(1)
    latest: ClassVar[int] = 0
    """Changes whenever any variable does, so that a hot path can skip checking each one."""
    lock: ClassVar = threading.RLock()
    """Held to assign or to read several variables, so that no thread sees half of a step."""
    _fetch: Callable[[], None] | None

    def __init__(
        self,
        array: Array,
        *,
        trainable: bool = False,
        resets: bool = False,
        is_transient: bool = False,
        bounds: Bounds | None = None,
    ) -> None:
        self.trainable, self.bounds = trainable, bounds
        self.initial = array if resets else None
        """What `reset_state` restores, if it touches this variable."""
        self.is_transient = is_transient
        """Whether it is a state that lasts only for one call of `run` or `learn`."""
        self.assign(array)

    @property
    def array(self) -> Array:
        if fetch := self._fetch:
            fetch()
        return self._array

    def assign(self, array: Array) -> None:
        """Take over `array`. Arrays are replaced, never changed in place."""
        self._array, self._fetch = array, None
        self.version = Variable.latest = next(Variable._versions)

    def defer(self, fetch: Callable[[], None]) -> None:
        """A backend holds a newer array, which `fetch` will assign if anyone reads this one."""
        self._fetch = fetch
        self.version = Variable.latest = next(Variable._versions)

    def end_call(self) -> None:
        """A call that may have changed it is over."""
        if self.is_transient and self.initial is not None:
            self.assign(self.initial)

    def __getstate__(self) -> dict[str, Any]:
        fixed = {"trainable": self.trainable, "initial": self.initial, "bounds": self.bounds}
        return {"array": self.array, "is_transient": self.is_transient, **fixed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.trainable, self.initial = state["trainable"], state["initial"]
        self.bounds, self.is_transient = state.get("bounds"), state.get("is_transient", False)
        self.assign(state["array"])


@contextmanager
def at_one_step(variables: Iterable[Variable]) -> Iterator[None]:
    """Inside, these variables, their moments and their counters stand at one finished step."""
    with Variable.lock:
        for variable in variables:
            if variable._fetch:
                variable._fetch()
        yield


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(
        before=Variable.lock.acquire,
        after_in_parent=Variable.lock.release,
        after_in_child=Variable.lock.release,
    )


class Origin:
    """How a weight was first drawn, which tells twins from weights that are meant to be equal."""

    def __init__(self, weight: Variable, name: str, draw: Draw | None, is_seeded: bool) -> None:
        self.weight, self._name, self._draw = weight, name, draw
        self.is_seeded = is_seeded
        """Whether the user gave the seed."""
        self.is_seen = self.is_copy = False
        self._note()

    def _note(self) -> None:
        array, self._version = self.weight.array, self.weight.version
        sample = array.flat[:: max(1, array.size // 64)]
        self._is_random = bool(sample.any())
        self.signature: Hashable = self._name, array.shape, sample.tobytes()
        """Equal for weights that the same seed gave to layers of the same name."""

    @property
    def is_intact(self) -> bool:
        """Whether the weight holds random numbers that nothing has loaded or learned over."""
        return self._is_random and self._version == self.weight.version

    @property
    def may_be_redrawn(self) -> bool:
        return self._draw is not None and not (self.is_seeded or self.is_seen)

    def redraw(self, rng: np.random.Generator) -> None:
        assert self._draw is not None
        array = np.array(self._draw(rng), self.weight.array.dtype, order="C")
        if self.weight.bounds:
            self.weight.bounds.require(self._name, array)
        self.weight.assign(array)
        self._note()

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        twin = copy.copy(self)
        twin.weight, twin.is_copy = copy.deepcopy(self.weight, memo), True
        twin._version = twin.weight.version if self.is_intact else -1
        return twin


@dataclass
class Position:
    """The counters that key noise and shuffling. A selection shares its parent's."""

    epochs: int = 0
    """Epochs learned so far, for `learn`."""
    runs: int = 0
    """Calls of `run` and `run_one` so far."""


@dataclass(eq=False)
class Header:
    """The column names that `learn` first saw, if any. Models that share weights share it."""

    columns: Columns = ()


@dataclass(frozen=True)
class Update:
    """New values for some states.

    With a `scope`, the update runs for each example in order after a minibatch's last optimization
    step: `results` read `Carry(i)(scope, states[i])` as the state so far. Without one, it runs once
    after every optimization step, as batch norm's statistics do, and `results` depend on examples
    only through `Pool`.
    """

    states: tuple[Node, ...]
    results: tuple[Node, ...]
    scope: Node | None

    def with_results(self, rewritten: Callable[[Node], Node]) -> Update:
        return Update(self.states, tuple(map(rewritten, self.results)), self.scope)

    def pools(self) -> list[Node]:
        """The sums over the minibatch that the results read directly."""
        reached = walk(self.results, lambda x: () if isinstance(x.op, Pool) else x.operands)
        return [node for node in reached if isinstance(node.op, Pool)]


@dataclass(eq=False)
class Model:
    """Everything is in the per-example IR. Dicts keep the order of composing."""

    dtype: Literal["float32", "float64"]
    seed: int
    inputs: dict[str, Node] = field(default_factory=dict)
    """`data` placeholders, each called `input:<name>`."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """`Named` nodes."""
    variables: dict[str, Variable] = field(default_factory=dict)
    """By the name of their `variable` placeholder, which is their key in `state_dict`."""
    updates: list[Update] = field(default_factory=list)
    revision: int = 0
    """Grows with every change to the graph or to the list of outputs."""
    draws: int = 0
    """Random ops composed so far. Each one's number keys its noise."""
    position: Position = field(default_factory=Position)
    is_seeded: bool = True
    """False if `seed` is only the default."""
    origins: dict[Variable, Origin] = field(default_factory=dict)
    """Of the weights that layers drew."""
    frozen: dict[Variable, None] = field(default_factory=dict)
    """The variables of frozen nested compositions, which may still learn in other models."""
    headers: dict[str, list[Header]] = field(default_factory=dict)
    """By input or node: its own, then those of the nested compositions that read or give it."""

    @property
    def epochs(self) -> int:
        return self.position.epochs

    @epochs.setter
    def epochs(self, count: int) -> None:
        self.position.epochs = count

    @property
    def runs(self) -> int:
        return self.position.runs

    @runs.setter
    def runs(self, count: int) -> None:
        self.position.runs = count

    def arrays(self) -> dict[str, Array]:
        """The weights and states of one finished step, by name. They must not be changed."""
        with Variable.lock:
            return {name: variable.array for name, variable in self.variables.items()}

    def learns(self, variable: Variable) -> bool:
        """Whether it is a weight that this model's gradients may change."""
        return variable.trainable and variable not in self.frozen

    def headers_of(self, name: str) -> list[Header]:
        return self.headers.setdefault(name, [Header()])

    def columns(self, name: str) -> list[Columns]:
        """The different column names that an input or a node was learned with."""
        return list(dict.fromkeys(x.columns for x in self.headers.get(name, ()) if x.columns))

    def name_columns(self, seen: Mapping[str, Columns]) -> None:
        """Names that a header already has stay."""
        for name, columns in seen.items():
            for header in self.headers_of(name):
                header.columns = header.columns or columns

    def reveal(self) -> None:
        """The weights or their results are about to be read, so none may be drawn again."""
        for origin in self.origins.values():
            origin.is_seen = True

    def variable_names(self) -> dict[Variable, list[str]]:
        """A tied weight has several. The graph reads it by the first."""
        names: dict[Variable, list[str]] = {}
        for name, variable in self.variables.items():
            names.setdefault(variable, []).append(name)
        return names

    def count_run(self) -> int:
        """The counter of a call, which takes it first so that threads draw different noise."""
        position = self.position
        counter = position.runs
        position.runs = counter + 1
        return counter

    def uncount_run(self, counter: int) -> None:
        """A call that fails gives its counter back, unless another has come since."""
        if self.runs == counter + 1:
            self.runs = counter

    def replace(self, replacements: Mapping[Node, Node]) -> None:
        """Substitute in every node and update."""
        roots = [*self.nodes.values(), *(x for update in self.updates for x in update.results)]
        new = dict(zip(roots, substitute(roots, replacements), strict=True))
        self.nodes = {name: new[node] for name, node in self.nodes.items()}
        self.updates = [update.with_results(new.__getitem__) for update in self.updates]

    def upstream(self, roots: Iterable[Node]) -> tuple[list[Update], set[Node]]:
        """The updates that bear on `roots`, even through other updates, and every node in use."""
        used = set(walk(roots))
        kept: set[Update] = set()

        def applies(update: Update) -> bool:
            # Of a batch norm that is called twice, only a call in use counts.
            is_in_use = update.scope is not None or used.issuperset(update.pools())
            return is_in_use and not used.isdisjoint(update.states)

        while new := [update for update in self.updates if update not in kept and applies(update)]:
            kept.update(new)
            used.update(walk(x for update in new for x in (*update.states, *update.results)))
        return [update for update in self.updates if update in kept], used
