"""`restore_best`: the weights and state with which each member's best epoch ended."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.interrupts import finishing
from graphc.ir.node import Array
from graphc.model import Variable
from graphc.populations.members import Members


class BestEpochs:
    def __init__(self, members: Members) -> None:
        self._members, self.losses = members, np.full(len(members), np.inf)
        self._arrays: dict[str, Array] = {}

    def keep(self, chosen: Array, losses: Array, arrays: Mapping[str, Array]) -> None:
        """The `chosen` members have ended their best epochs so far, with these variables."""
        self.losses[chosen], stacks = losses, self._members.variables
        for name in arrays.keys() & stacks:
            if name not in self._arrays:
                self._arrays[name] = np.array(stacks[name], order="C")
            self._arrays[name][chosen] = arrays[name]

    def restore(self, is_wanted: Array) -> None:
        chosen = np.flatnonzero(is_wanted & (self.losses < np.inf))

        def assign() -> None:
            with Variable.lock:
                for name, array in self._arrays.items():
                    self._members.variables.put(name, chosen, array[chosen])

        finishing(assign)
