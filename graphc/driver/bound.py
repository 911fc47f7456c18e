"""The fast path of brief calls, which cost far less to take than to plan.

A call that is made twice is bound: it keeps its plan, and a session that is tied to arrays of its
own. A later call with the same options is offered to it first. If that is unusual in any way, the
bound call declines with nothing changed, and the general path converts the data or explains it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

import numpy as np

from graphc.driver.runner import Runner
from graphc.ir.program import Block, Column
from graphc.model import Model

ROOM_BYTES = 1 << 19
"""For the rows of an axis whose length varies. To copy more would cost as much as to plan."""
_MOST_CALLS = 16
"""Each has its own copy of the variables."""


class BoundCall(Protocol):
    form: Hashable
    """What tells it from other bound calls with the same options."""

    def take(self, given: Any) -> Any:
        """The call's result for this data, or None to decline."""


class BoundCalls:
    """A composition's bound calls, by their options. A thread takes one out while it uses it."""

    def __init__(self, model: Model) -> None:
        self._model, self._revision = model, model.revision
        self._idle: dict[Hashable, list[BoundCall]] = {}
        """Each list ends with the call that served last."""
        self._seen: set[Hashable] = set()

    def take(self, options: Hashable, given: Any) -> Any:
        """The result of the first bound call that does not decline, or None."""
        if self._revision != self._model.revision:
            return None
        tried = 0
        while True:
            try:
                idle = self._idle[options]
                call = idle.pop()
            except (KeyError, IndexError, TypeError):  # the last for options that cannot be hashed
                return None
            # One that raises is not put back, as its session may be astray.
            if (result := call.take(given)) is not None:
                idle.append(call)
                return result
            idle.insert(0, call)
            if (tried := tried + 1) >= len(idle):
                return None

    def note(self, options: Hashable, form: Hashable, bind: Callable[[], BoundCall | None]) -> None:
        """After a call has taken the general path, `bind` it, unless its form is new."""
        if self._revision != self._model.revision:
            self._idle, self._seen, self._revision = {}, set(), self._model.revision
        if not _is_hashable(options):
            return
        if (options, form) not in self._seen:
            self._seen = {(options, form), *(self._seen if len(self._seen) < _MOST_CALLS else ())}
        elif all(x.form != form for x in list(self._idle.get(options, ()))) and (call := bind()):
            if sum(map(len, list(self._idle.values()))) >= _MOST_CALLS:
                self._idle = {}
            call.form = form
            self._idle.setdefault(options, []).append(call)


def _is_hashable(options: object) -> bool:
    try:
        hash(options)
    except TypeError:
        return False
    return True


class BoundBlock:
    """Arrays for a block of `steps` steps, with `room` for so many rows along each axis.

    Fill `columns`, `bounds` and `scalars`, `take` the steps, and copy out `outputs`.
    """

    def __init__(self, runner: Runner, steps: int, room: Mapping[str, int]) -> None:
        compiled = runner.compiled
        self.bounds = {
            axis: np.array([0] * steps + [rows], np.int64) for axis, rows in room.items()
        }
        self.columns = {
            name: np.zeros((room[x.axis], *x.shape), x.dtype)
            for name, x in compiled.columns.items()
        }
        self.scalars = {name: np.zeros(steps, dtype) for name, dtype in compiled.scalars.items()}
        data = {name: Column(array) for name, array in self.columns.items()}
        block = Block(steps, self.bounds, data, self.scalars)
        self.outputs = compiled.allocate(block)
        self.take = runner.session.bind(block, self.outputs)
