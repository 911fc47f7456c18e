"""Which call may change a variable. Compositions share variables, so this is kept by variable."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from graphc.errors import GraphcError
from graphc.interrupts import WeakKeys
from graphc.model import Variable

_learners: dict[Variable, object] = {}
_turns: WeakKeys[Variable, threading.RLock] = WeakKeys()


def claim(learner: object, variables: Mapping[str, Variable]) -> None:
    """For a call of `learn`, which is refused if another has them. `give_up` must follow."""
    for name, variable in variables.items():
        if _learners.setdefault(variable, learner) is not learner:
            raise GraphcError(
                f"another call of `learn` is already changing {name!r}. Wait for it to end, "
                "or learn on a copy.deepcopy of the composition."
            )


def give_up(learner: object, variables: Iterable[Variable]) -> None:
    for variable in variables:
        if _learners.get(variable) is learner:
            del _learners[variable]


@contextmanager
def in_turn(states: Iterable[Variable]) -> Iterator[None]:
    """For a call of `run`, which waits, so that threads lose none of each other's updates."""
    with ExitStack() as stack:
        for state in sorted(states, key=id):
            stack.enter_context(_turns.setdefault(state, threading.RLock()))
        yield


def _forget() -> None:
    """The threads that held claims do not exist in a forked child."""
    _learners.clear()
    _turns.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
