"""Brief calls of `learn`, kept ready to be made again on other data of the same form.

Online learning makes thousands of them, and to check and plan one takes longer than its steps.
"""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

import numpy as np

from graphc.learning.compiled import BLOCK_SECONDS
from graphc.learning.history import History
from graphc.learning.options import ExecutionMode, LearningScale
from graphc.learning.training import Training

_SCALARS = frozenset({type(None), bool, int, float, str, ExecutionMode, LearningScale})
_CAPACITY = 8


def call_form(*arguments: Any) -> Hashable | None:
    """Equal for calls that differ only in what their arrays hold. None if that cannot be told."""
    form: list[object] = []
    for argument in arguments:
        kind = type(argument)
        if kind in _SCALARS:
            form += kind, argument
        elif kind is np.ndarray and not argument.dtype.hasobject:
            form += argument.dtype, argument.shape, argument.strides
        elif kind is dict and (inner := call_form(*argument.values())):
            form += tuple(argument), inner
        else:
            return None
    return tuple(form)


class Rehearsed:
    """They all use one optimizer. A thread takes a call out while it makes it."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, Training] = {}

    def keep(self, form: Hashable | None, training: Training) -> None:
        if form is not None and training.is_repeatable:
            if len(self._calls) >= _CAPACITY:
                self._calls = {}
            training.forget_data()
            self._calls[form] = training

    def repeat(self, form: Hashable | None, inputs: Any, targets: Any) -> History | None:
        """None unless a call of this form is ready."""
        training = self._calls.pop(form, None)
        if training is None or not training.is_current:
            return None
        began = time.perf_counter()
        history = training.repeat(inputs, targets)
        if time.perf_counter() - began < 2 * BLOCK_SECONDS:
            training.forget_data()
            self._calls[form] = training
        return history
