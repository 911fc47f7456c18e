"""Keeps Ctrl-C and `fork` out of llvmlite, where they free memory twice or leave its lock held.

Only the main thread runs signal handlers, so it hands the work to another, and may stop waiting.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_turn = threading.RLock()
_WAKING_SECONDS = 0.1
"""Not every system ends a wait when a signal comes."""


def off_main_thread(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def work() -> None:
            try:
                with _turn:
                    outcomes.put((function(*arguments, **keywords), None))
            except BaseException as error:
                outcomes.put((None, error))

        if threading.get_ident() != threading.main_thread().ident or not _started(work):
            work()
        while True:
            with suppress(queue.Empty):
                outcome: tuple[T, BaseException | None] = outcomes.get(timeout=_WAKING_SECONDS)
                break
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    return call


def _started(work: Callable[[], None]) -> bool:
    """Not by `threading.Thread`, which can itself be left stuck by a Ctrl-C."""
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError:  # the interpreter is ending, or the system has no thread to give
        return False
    return True


@atexit.register
def _wait_for_abandoned_work() -> None:
    with _turn:
        pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release
    )
