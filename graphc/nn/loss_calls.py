"""Which of the named losses a loss function calls. That tells a metric how to read the targets."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from graphc.value import Value

SomeLoss = TypeVar("SomeLoss", bound=Callable[..., Value])


class LossCall(NamedTuple):
    name: str
    output: object
    options: Mapping[str, Any]


_CALLS: ContextVar[list[LossCall]] = ContextVar("calls of losses")


def recorded(loss: SomeLoss) -> SomeLoss:
    """The same loss, whose calls `recording` sees."""

    @functools.wraps(loss)
    def call(output: Value, target: Value, **options: Any) -> Value:
        _CALLS.get([]).append(LossCall(loss.__name__, output, options))
        return loss(output, target, **options)

    return cast(SomeLoss, call)


@contextlib.contextmanager
def recording() -> Iterator[list[LossCall]]:
    """A list that gains each call of a named loss that is made inside."""
    token = _CALLS.set([])
    try:
        yield _CALLS.get()
    finally:
        _CALLS.reset(token)
