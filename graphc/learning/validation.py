"""The loss on held-out data, early stopping, and the weights of the best epoch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphc.driver.objective.ratios import Figures, are_pooled, figures
from graphc.driver.query import query_for
from graphc.driver.running import example_losses, run_size
from graphc.errors import DivergenceError, InputError
from graphc.interrupts import finishing
from graphc.ir.node import Array
from graphc.learning.divergence import bad_data, unmasked
from graphc.learning.options import LearnOptions
from graphc.learning.task import Task
from graphc.model import Model, Variable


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
                lambda: task.traced(loss, wanted),
            )
            query = query_for(cache, (), self._objective, update_state=task.options.update_state)
            self._query, self._data = query, task.check(query, pair, "in it")
            task.check_statistics(query, self._data, run_size(query, None))
        except InputError as error:
            raise InputError(f"in `validation`: {error}") from None

    def figures(self, variables: Mapping[str, Variable], taken: int, when: str) -> Figures:
        """The loss and the metrics after `taken` steps. An error says `when` it was not finite."""
        task = self._task
        if task.may_change:
            self._read()
        variables = {**variables, **self._objective.variables}
        backend, scalars = task.options.backend, self._objective.scalars(taken)
        query, data = self._query, self._data
        losses, sums = example_losses(task.cache, query, data, backend, variables, scalars)
        for i in np.flatnonzero(~np.isfinite(losses))[:1]:
            cause = bad_data(data, np.array([i]), 0, unmasked(query, data))
            problem = f"the validation loss of example {i} is {losses[i]} {when}."
            raise DivergenceError(f"{problem} {cause}".strip())
        if not self._has_targets(sums):
            raise self._no_targets()
        return figures(query.ratios, sums[np.newaxis], losses.mean(dtype=np.float64, keepdims=True))

    def _has_targets(self, sums: Array) -> Array:
        """Whether any counts. A mean over nothing is 0, which would pass for the best of losses."""
        objective = self._objective
        if not (objective.targets and are_pooled(objective.terms)):
            return np.ones(sums.shape[:-1], bool)
        return np.asarray(sums[..., 1 : 2 * len(objective.targets) : 2].any(axis=-1))

    def _no_targets(self) -> InputError:
        names = " or ".join(repr(name) for name, _ in self._objective.targets)
        return InputError(
            f"in `validation`: no target of {names} counts, so there is no loss to score. Each is "
            "left out by `ignore_nan`, `ignore_index` or a class's `weight` of 0, or has no rows. "
            "Hold out examples whose targets count."
        )


class EarlyStopping:
    """For a composition, or for all members at once, whose losses are then an array."""

    def __init__(self, options: LearnOptions) -> None:
        self._patience, self._min_delta = options.patience, options.min_delta
        self._best: Any = math.inf
        self._stale_epochs: Any = 0

    def stops_after(self, loss: float | Array) -> Any:
        """Whether learning should end after an epoch with this loss."""
        if self._patience is None:
            return False
        is_stale = ~np.less(loss, self._best - self._min_delta)
        self._best = np.where(is_stale, self._best, loss)[()]
        self._stale_epochs = (self._stale_epochs + 1) * is_stale
        return is_stale & (self._stale_epochs >= self._patience)


class BestEpoch:
    """The least loss of any epoch, and a way to the variables with which that epoch ended."""

    def __init__(self) -> None:
        self.loss = math.inf
        self.arrays: Callable[[], Mapping[str, Array]] = dict

    def restore(self, model: Model) -> None:
        arrays = self.arrays()

        def assign() -> None:
            with Variable.lock:
                for name in arrays.keys() & model.variables:
                    model.variables[name].assign(arrays[name])
                    model.variables[name].end_call()

        finishing(assign)
