"""Tells cheaply when a call needs the same plan as an earlier one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from graphc.ir.node import Array
from graphc.learning.labels import is_unlabelled
from graphc.learning.options import ExecutionMode, LearningScale
from graphc.ragged import Ragged

_SCALARS = frozenset({type(None), bool, int, float, str, ExecutionMode, LearningScale})


class Sightings:
    """Recent forms, so that a call that is made only once pays for no preparation."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._seen: set[Hashable] = set()

    def is_repeat(self, form: Hashable) -> bool:
        if form in self._seen:
            return True
        self._seen = {form, *self._seen} if len(self._seen) < self._capacity else {form}
        return False


def call_form(inputs: Any, targets: Any, *options: Any) -> Hashable | None:
    """Of `learn`: equal for the same options on as many examples of one rank. None if in doubt."""
    kinds = tuple(map(type, options))
    settings = (kinds, options) if _SCALARS.issuperset(kinds) else _settings_form(options)
    data = _data_form((inputs, targets))
    return None if settings is None or data is None else (settings, data)


def _settings_form(options: Iterable[Any]) -> Hashable | None:
    form: list[object] = []
    for option in options:
        kind = type(option)
        if kind in _SCALARS:
            form += kind, option
        elif kind is dict and (inner := _settings_form(option.values())) is not None:
            form += tuple(option), inner
        else:
            return None
    return tuple(form)


def _data_form(arguments: Iterable[Any]) -> Hashable | None:
    form: list[object] = []
    for data in arguments:
        kind = type(data)
        if kind is np.ndarray and not data.dtype.hasobject:
            form += data.dtype, data.shape[:1], data.ndim, data.flags.contiguous
        elif kind is Ragged and is_unlabelled(data, data.values.ndim + 1):
            form += kind, len(data), data.values.ndim
        elif kind is list and set(map(type, data)) == {np.ndarray} and _shows_rank(data[0]):
            form += kind, len(data), data[0].ndim
        elif kind is dict and (inner := _data_form(data.values())) is not None:
            form += tuple(data), inner
        else:
            return None
    return tuple(form)


def _shows_rank(example: Array) -> bool:
    return example.size > 0 and not example.dtype.hasobject
