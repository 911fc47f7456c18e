"""Keeps Ctrl-C from being lost.

Python runs a signal's handler in whatever Python code comes next. If that is a finalizer or a weak
reference's callback, the `KeyboardInterrupt` is printed and dropped. So graphc has no such code of
its own, and guards its calls of libraries that do.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Raises, at its end, any `KeyboardInterrupt` that a finalizer dropped. Imports run some."""
    if threading.current_thread() is not threading.main_thread():  # which alone handles signals
        yield
        return
    dropped: list[sys.UnraisableHookArgs] = []
    report = sys.unraisablehook
    try:
        sys.unraisablehook = dropped.append
        yield
    finally:
        sys.unraisablehook = report
        for event in dropped:
            if isinstance(event.exc_value, KeyboardInterrupt):
                raise event.exc_value
            report(event)


def finishing(work: Callable[[], object]) -> None:
    """Do what must not be left half done, and may be begun again. Ctrl-C comes out afterwards."""
    try:
        work()
    except KeyboardInterrupt:
        work()
        raise


def ensuring(work: Callable[[], V], cleanup: Callable[[], object]) -> V:
    """`try: work() finally: cleanup()`, where Ctrl-C cannot leave the cleanup half done.

    `finishing` in a `finally` would not do, since Ctrl-C may strike as it is called.
    """
    try:
        return work()
    finally:
        try:
            cleanup()
        except KeyboardInterrupt:
            cleanup()
            raise


class WeakKeys(Generic[K, V]):
    """A few methods of `weakref.WeakKeyDictionary`, with a callback that is not Python code.

    Keys go by identity, since a user's class may define equality, as a dataclass does.
    """

    def __init__(self) -> None:
        self._values: dict[int, tuple[weakref.ref[K], V]] = {}

    def __contains__(self, key: K) -> bool:
        return id(key) in self._values

    def __getitem__(self, key: K) -> V:
        return self._values[id(key)][1]

    def setdefault(self, key: K, value: V) -> V:
        forget = partial(self._values.pop, id(key))
        return self._values.setdefault(id(key), (weakref.ref(key, forget), value))[1]

    def clear(self) -> None:
        self._values.clear()
