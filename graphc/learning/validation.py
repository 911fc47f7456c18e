"""The loss on held-out data, and early stopping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.driver.objective import trace_objective
from graphc.driver.query import query_for
from graphc.driver.running import example_losses, run_size
from graphc.errors import DivergenceError, InputError
from graphc.learning.divergence import bad_data
from graphc.learning.task import Task
from graphc.model import Variable


class Validation:
    """A task's loss on the `pair` of inputs and targets, which is checked at once."""

    def __init__(self, task: Task, pair: Any) -> None:
        self._task, self._pair = task, pair
        self._guarded = task.guarded()
        self._read()

    def _read(self) -> None:
        task, cache, loss = self._task, self._task.cache, self._task.loss
        try:
            _, wanted = pair = task.read(self._pair, "it")
            if not wanted:
                loss = "mse"
            elif isinstance(loss, Mapping):
                loss = {name: fn for name, fn in loss.items() if name in wanted}
            self._objective = self._guarded.get(
                (cache.model.revision, *wanted),
                lambda: trace_objective(cache, loss, wanted, task.minimize),
            )
            query = query_for(cache, (), self._objective, update_state=task.options.update_state)
            self._query, self._data = query, task.check(query, pair, "in it")
            task.check_statistics(query, self._data, run_size(query, None))
        except InputError as error:
            raise InputError(f"in `validation`: {error}") from None

    def loss(self, variables: Mapping[str, Variable], taken: int, when: str) -> float:
        """The examples' mean after `taken` steps. An error says `when` it was not finite."""
        task = self._task
        if task.may_change:
            self._read()
        variables = {**variables, **self._objective.variables}
        backend, scalars = task.options.backend, self._objective.scalars(taken)
        losses = example_losses(task.cache, self._query, self._data, backend, variables, scalars)
        for i in np.flatnonzero(~np.isfinite(losses))[:1]:
            cause = bad_data(self._data, np.array([i]), 0)
            problem = f"the validation loss of example {i} is {losses[i]} {when}."
            raise DivergenceError(f"{problem} {cause}".strip())
        return float(losses.mean(dtype=np.float64))


class EarlyStopping:
    def __init__(self, patience: int | None, min_delta: float) -> None:
        self._patience, self._min_delta = patience, min_delta
        self._best, self._stale_epochs = math.inf, 0

    def stops_after(self, loss: float | None) -> bool:
        """Whether learning should end after an epoch with this loss."""
        if self._patience is None or loss is None:
            return False
        if loss < self._best - self._min_delta:
            self._best, self._stale_epochs = loss, 0
            return False
        self._stale_epochs += 1
        return self._stale_epochs >= self._patience
