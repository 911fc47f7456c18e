"""The methods of a composition that run it and teach it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from types import NoneType
from typing import Any, ClassVar, TypeAlias

import numpy as np

from graphc.arguments import Names, amount, as_names, unknown, whole
from graphc.attributes import Strict
from graphc.coercion import as_array
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.learning import evaluation, explanation
from graphc.learning.cache import Cache
from graphc.learning.call_forms import call_form
from graphc.learning.data import by_name
from graphc.learning.evaluation import compile_run, run_size
from graphc.learning.history import History, Results
from graphc.learning.labels import Labels
from graphc.learning.learner import group_parameters
from graphc.learning.lessons import Lesson
from graphc.learning.objective import Loss, trace_objective
from graphc.learning.optimizers import SGD, Optimizer, checked_optimizer
from graphc.learning.options import (
    RETAINED,
    SYNCED,
    Callback,
    ExecutionMode,
    LearnOptions,
    Scales,
    backend,
    checked_callbacks,
    checked_reduction,
    scales,
)
from graphc.learning.prepared import PreparedCalls, prepare_few, prepare_one
from graphc.learning.programs import Forward
from graphc.learning.query import query_for, read_inputs, read_pair
from graphc.learning.rehearsed import Rehearsals
from graphc.learning.team import ALONE
from graphc.learning.training import Training
from graphc.learning.tuning import tuned_size
from graphc.model import Model
from graphc.ragged import Ragged

Mode: TypeAlias = ExecutionMode | str

_RETAINED_BY_DEFAULT = {"losses": "minibatch", "outputs": None, "targets": None}


class Runnable(Strict):
    """The base of `Composition`.

    Data is a dict by name, or bare where there is one name, with examples on axis 0.
    `execution_mode` is "llvm", "torch", "torch-eager" or "numpy"; `device` is for the torch modes.
    """

    _remedies: ClassVar = {
        **dict.fromkeys(["lr", "learning_rate"], "Set `net.optimizer.lr`."),
        **dict.fromkeys(["seed", "dtype"], "Pass it to `Composition`."),
        **dict.fromkeys(
            ["loss", "epochs", "minibatch_size", "execution_mode", "device", "sync", "retain"],
            "Pass it to `learn`.",
        ),
    }

    def __init__(self, model: Model, *, sync: Scales | None, retain: Scales | None) -> None:
        self._model = model
        self._sync = scales("sync", sync, SYNCED)
        self._retain = scales("retain", retain, RETAINED)
        self._optimizer: Optimizer = SGD(0.001)
        self._rehearsals = Rehearsals()
        self._values: Results = {}
        self._cache = Cache(model)
        self._prepared_runs, self._prepared_examples = PreparedCalls(), PreparedCalls()

    @property
    def outputs(self) -> list[str]:
        raise NotImplementedError

    @property
    def optimizer(self) -> Optimizer:
        """What `learn` goes on with: the one that it used last. A callback may replace it."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if optimizer is not self._optimizer:
            self._optimizer, self._rehearsals = checked_optimizer(optimizer), Rehearsals()

    @property
    def values(self) -> Results:
        """The inputs and nodes of the latest minibatch that `sync["values"]` copied, by name."""
        return dict(self._values)

    def run(
        self,
        inputs: Any,
        *,
        outputs: Names = None,
        minibatch_size: int | None = None,
        batched_results: bool = False,
        update_state: bool = True,
        progress: bool | None = None,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> Results:
        """Compute `outputs` for every example: a dict of arrays, or of `Ragged`, by node.

        Without a `minibatch_size`, minibatches are as large as fit well, or 1 where state changes.
        `batched_results` gives a list by minibatch for each node.
        """
        if outputs is not None:
            outputs = as_names(outputs)
        options = outputs, minibatch_size, update_state, execution_mode, device
        is_plain = not (batched_results or progress) and type(minibatch_size) in (int, NoneType)
        if is_plain and (results := self._prepared_runs.run(options, inputs)) is not None:
            return results

        where = backend(execution_mode, device)
        size = None if minibatch_size is None else whole("minibatch_size", minibatch_size, 1)
        query = query_for(self._cache, self._names(outputs), update_state=update_state)
        data = query.dataset(read_inputs(self._model, inputs), {})
        tuned = size and tuned_size(self._cache, query, where, size, data.count // size)
        compiled = compile_run(self._cache, query, run_size(query, tuned), where)
        results = evaluation.run(
            compiled, query, data, size, batched_results=batched_results, progress=progress
        )
        if is_plain:
            options = outputs, minibatch_size, bool(update_state), execution_mode, device
            prepare = partial(prepare_few, query, compiled, data, run_size(query, size))
            self._prepared_runs.note(options, inputs, self._model.revision, prepare)
        return results

    def run_one(
        self,
        example: Any,
        *,
        outputs: Names = None,
        update_state: bool = True,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> dict[str, Array]:
        """`run` for one example, with no axis of examples in or out."""
        if outputs is not None:
            outputs = as_names(outputs)
        options = outputs, update_state, execution_mode, device
        results = self._prepared_examples.run(options, example)
        return self._run_one_in_full(example, *options) if results is None else results

    def _run_one_in_full(
        self,
        example: Any,
        outputs: tuple[str, ...] | None,
        update_state: bool,
        execution_mode: Mode,
        device: Any,
    ) -> dict[str, Array]:
        model, cache, where = self._model, self._cache, backend(execution_mode, device)
        query = query_for(cache, self._names(outputs), update_state=update_state)
        given = by_name(example, "input", model.inputs, model.inputs)
        labels = Labels(model)
        given = {name: labels.removed(name, x, has_examples=False) for name, x in given.items()}
        inputs = {name: as_array(x, f"input {name!r}")[np.newaxis] for name, x in given.items()}
        try:
            data = query.dataset(inputs, {}, 1)
        except InputError as error:
            raise InputError(f"{error} (`run_one` adds the axis of examples itself.)") from None
        compiled = compile_run(cache, query, 1, where)
        results = evaluation.run(compiled, query, data, 1)
        options = outputs, bool(update_state), execution_mode, device
        prepare = partial(prepare_one, query, compiled, data)
        self._prepared_examples.note(options, example, model.revision, prepare)
        return {n: x.values if isinstance(x, Ragged) else x[0, ...] for n, x in results.items()}

    def gradients(
        self,
        inputs: Any,
        targets: Any,
        *,
        loss: Loss = "mse",
        reduction: str = "mean",
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> tuple[float, dict[str, Array]]:
        """The loss of all the examples as one minibatch, and its gradient by trainable parameter.

        Nothing changes. A parameter that the loss does not depend on has a gradient of zeros.
        """
        where, reduction = backend(execution_mode, device), checked_reduction(reduction)
        given, wanted = read_pair(self._model, inputs, targets, self._default_names())
        objective = trace_objective(self._cache, loss, wanted)
        query = query_for(self._cache, (), objective, training=True)
        data = query.dataset(given, wanted)
        return evaluation.gradients(self._cache, query, objective, data, where, reduction)

    def learn(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        loss: Loss = "mse",
        reduction: str = "mean",
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        minibatch_size: int = 1,
        optimizations_per_minibatch: int = 1,
        shuffle: bool = False,
        max_grad_norm: float | None = None,
        validation: tuple[Any, Any] | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        sync: Scales | None = None,
        retain: Scales | None = None,
        batched_results: bool = False,
        callbacks: Mapping[str, Callback] | None = None,
        update_state: bool = True,
        progress: bool | None = None,
        distributed: bool = False,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> History:
        """Learn `targets`, or learn from an iterable of `(inputs, targets)` minibatches.

        `loss` is a name, a function of one example's output and target, or a dict of these by
        target. `retain` says what the history keeps, `sync` when the backend's work is copied to
        the composition, and `callbacks` when Python is called: each is a dict of scales. However
        learning ends, the composition holds the weights of the last finished step.
        """
        form = call_form(
            inputs,
            targets,
            *(loss, reduction, epochs, minibatch_size, shuffle, max_grad_norm),
            *(optimizations_per_minibatch, patience, min_delta, sync, retain, batched_results),
            *(validation, callbacks, update_state, progress, distributed, execution_mode, device),
        )
        is_same = optimizer is None or optimizer is self._optimizer
        if is_same and (history := self._rehearsals.repeat(form, inputs, targets)):
            return history

        where, team = backend(execution_mode, device), ALONE
        if distributed:
            from graphc.learning.distributed import join

            where, team = join(where)
        if max_grad_norm is not None and max_grad_norm != math.inf:
            max_grad_norm = amount("max_grad_norm", max_grad_norm)
        options = LearnOptions(
            backend=where,
            reduction=checked_reduction(reduction),
            epochs=whole("epochs", epochs, 0),
            minibatch_size=whole("minibatch_size", minibatch_size, 1),
            repeats=whole("optimizations_per_minibatch", optimizations_per_minibatch, 1),
            shuffle=bool(shuffle),
            max_grad_norm=max_grad_norm,
            patience=None if patience is None else whole("patience", patience, 0),
            min_delta=amount("min_delta", min_delta),
            sync=self._sync | scales("sync", sync, SYNCED),
            retain=_RETAINED_BY_DEFAULT | self._retain | scales("retain", retain, RETAINED),
            batched_results=bool(batched_results),
            callbacks=checked_callbacks(callbacks),
            update_state=bool(update_state),
            progress=progress if team.leads else False,
            team=team,
        )
        if options.min_delta and patience is None:
            raise InputError(
                "`min_delta` stops nothing unless `patience` is given. Give both, or neither."
            )
        chosen = self._optimizer if optimizer is None else checked_optimizer(optimizer)
        lesson = Lesson(
            self._cache, self._default_names, inputs, targets, loss, validation, options
        )
        training = Training(self._cache, lesson, chosen, options, self._values)
        history = training.run(self)
        if chosen is self._optimizer:
            self._rehearsals.note(form, training.learner, training.whole)
        return history

    def explain(
        self,
        stage: str = "ir",
        *,
        outputs: Names = None,
        minibatch_size: int | None = None,
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
    ) -> str:
        """The text of what computes `outputs`; with a `loss` or an `optimizer`, what learns them.

        The stages are "graph" (one example), "batched", "ir" (differentiated and simplified), and
        the LLVM mode's "schedule", "llvm" and "assembly".
        """
        size = None if minibatch_size is None else whole("minibatch_size", minibatch_size, 1)
        names = self._names(outputs)
        if loss is None and optimizer is None:
            query = query_for(self._cache, names, update_state=True)
            plan = Forward(query, run_size(query, size), differentiable=False).running()
        else:
            targets = dict.fromkeys(loss if isinstance(loss, Mapping) else names)
            targets = by_name(targets, "target", self._model.nodes, ())
            objective = trace_objective(self._cache, loss or "mse", targets)
            query = query_for(self._cache, (), objective, training=True, update_state=True)
            forward = Forward(query, size or 1, differentiable=True)
            chosen = self._optimizer if optimizer is None else checked_optimizer(optimizer)
            parameters = {name: self._model.variables[name] for name in forward.parameters}
            groups, _ = group_parameters(chosen, self._model, parameters)
            plan = forward.learning("mean", chosen, groups, clipped=False, trial_losses=False)
        return explanation.explain(query, plan.program, stage)

    def to_torch(self) -> Any:
        """The batched `torch.nn.Module`, with a copy of the weights."""
        from graphc.torch.module import to_torch

        return to_torch(self._model, list(self._names(None)))

    def _default_names(self) -> tuple[str, ...]:
        return self._cache.get("outputs", lambda: tuple(self.outputs))

    def _names(self, outputs: Names) -> tuple[str, ...]:
        model = self._model
        if outputs is None:
            names = self._default_names()
        else:
            names = as_names(outputs)
            for name in names:
                if not isinstance(name, str) or not (name in model.nodes or name in model.inputs):
                    raise unknown("node", name, model.nodes)
        if not names:
            raise InputError("there are no outputs. Name a value with `net.node(name, value)`.")
        return names
