"""The protocol by which many members, each with its own variables and data, run one program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from graphc.ir.node import Array
from graphc.ir.program import Column


def picked(arrays: Mapping[str, Array], members: Array) -> dict[str, Array]:
    """The rows of some members. An array of one row stands for all, and stays as it is."""
    return {name: x[members] if len(x) > 1 else x for name, x in arrays.items()}


class Blocks(NamedTuple):
    """Some passes of consecutive steps for each member: a `Block` for every member and pass.

    The arrays' first two axes are members and passes. Except in `steps`, either may have length 1,
    and then stands for all. So data that is shared, or read in every pass, is held once.
    """

    steps: Array
    """`(members, passes)`: how many of its block's steps a member takes. It may be none."""
    bounds: Mapping[str, Array]
    """For `EXAMPLES` and each ragged axis, `(members, passes, longest + 1)` int64 offsets from 0
    that cut a block's rows into steps. A block that is shorter repeats its last offset."""
    data: Mapping[str, Column]
    """By `data` placeholder: the rows of all blocks."""
    starts: Mapping[str, Array]
    """By `data` placeholder, `(members, passes)`: where in its column a block's rows begin."""
    scalars: Mapping[str, Array]
    """By `step` placeholder, `(members, passes, longest)`. The last axis too may have length 1."""

    @property
    def longest(self) -> int:
        """The steps of the longest block."""
        return int(next(iter(self.bounds.values())).shape[-1]) - 1

    def of(self, members: Array) -> Blocks:
        """Those of some of the members."""
        parts = self.bounds, self.starts, self.scalars
        bounds, starts, scalars = (picked(arrays, members) for arrays in parts)
        return Blocks(self.steps[members], bounds, self.data, starts, scalars)

    def up_to(self, totals: Array) -> Blocks:
        """The same, except that each member stops when it has taken its total of steps."""
        earlier = self.steps.cumsum(axis=1) - self.steps
        return self._replace(steps=np.clip(totals[:, None] - earlier, 0, self.steps))

    def output_offsets(self, axis: str) -> Array:
        """Cuts the rows of an output along `axis` into blocks: by member, and then by pass."""
        rows = np.broadcast_to(self.bounds[axis][..., -1], self.steps.shape)
        return np.concatenate([np.zeros(1, np.int64), np.cumsum(rows)])


class Outcome(NamedTuple):
    """What members have done. The outputs of steps that were not taken hold anything."""

    completed: Array
    """By member: the steps applied, in all passes. A step that halts is a member's last. It gives
    its outputs, and is not counted."""
    variables: dict[str, Array]
    """New arrays for those that the program updates, with members on axis 0."""
    outputs: dict[str, Array]
    """`(members, passes, longest, ...)`, or rows that `Blocks.output_offsets` cuts."""


class Ensemble(Protocol):
    """A compiled program for many members. It keeps nothing of theirs, and threads may share it.

    It is compiled for a number of members, and takes up to that many. It is also compiled for the
    names of the placeholders that *vary*, of any role. The others, and so the bounds of an axis
    whose size does not vary, are given once for all members. An updated variable always varies.
    """

    def run(self, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        """Take each member's steps, starting from `variables`, which have members on axis 0.

        No argument is changed, so nothing has happened if it raises, as on Ctrl-C or with
        `MemoryError`. No member's results depend on the other members.
        """
