"""A composition's graph and weights as plain data: what the front end gives the driver."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from graphc.ir.node import Array, Node


class Variable:
    """A weight or a state. Compositions that share it hold the same object."""

    _versions: ClassVar = itertools.count(1)
    latest: ClassVar[int] = 0
    """Changes whenever any variable does, so that a hot path can skip checking each one."""

    def __init__(self, array: Array, *, trainable: bool = False, resets: bool = False) -> None:
        self.trainable = trainable
        self.initial = array if resets else None
        """What `reset_state` restores, if it touches this variable."""
        self.assign(array)

    def assign(self, array: Array) -> None:
        """Take over `array`. Arrays are replaced, never changed in place."""
        self.array = array
        self.version = Variable.latest = next(Variable._versions)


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
    epochs: int = 0
    """Epochs learned so far: the counter that keys shuffling and noise in `learn`."""
    runs: int = 0
    """Calls of `run` and `run_one` so far: the counter that keys their noise."""
