"""The methods of a composition that run it and teach it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from graphc.arguments import Names, as_names, checked_seed, unknown, whole
from graphc.attributes import Strict
from graphc.data.dataset import Results
from graphc.data.reading import by_name, read_example, read_inputs, read_pair
from graphc.driver import running
from graphc.driver.backends import ExecutionMode, checked_backend
from graphc.driver.batched import batched
from graphc.driver.bound import BoundCalls
from graphc.driver.bound_run import bind_run
from graphc.driver.cache import ModelCache
from graphc.driver.explanation import explain
from graphc.driver.gradients import gradients, learned
from graphc.driver.jacobian import jacobians
from graphc.driver.objective import Loss, is_named, trace_objective
from graphc.driver.objective.metrics import Metrics
from graphc.driver.objective.penalties import Minimize
from graphc.driver.query import query_for
from graphc.driver.tuning import tuned_size
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.learning.bound_learn import bind_learn, count_of
from graphc.learning.history import History
from graphc.learning.learner import Slots
from graphc.learning.optimizers import SGD, Optimizer, checked_optimizer
from graphc.learning.optimizers.descent import descent_of
from graphc.learning.options import (
    RETAINED,
    SYNCED,
    Callback,
    Scales,
    checked_options,
    checked_reduction,
    scales,
)
from graphc.learning.step import StepOptions, learning_program
from graphc.learning.task import Task
from graphc.learning.training import Training
from graphc.learning.validation import Validation
from graphc.model import Model
from graphc.ragged import Ragged

if TYPE_CHECKING:  # it loads on first use
    from graphc.learning.profiling import Profile

Mode: TypeAlias = ExecutionMode | str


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
        self._values: Results = {}
        self._cache, self._bound = ModelCache(model), BoundCalls(model)

    @property
    def outputs(self) -> list[str]:
        raise NotImplementedError

    @property
    def optimizer(self) -> Optimizer:
        """What `learn` goes on with: the one that it used last. A callback may replace it."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._optimizer = checked_optimizer(optimizer)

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
        seed: int | None = None,
        repeats: int | None = None,
        update_state: bool = True,
        progress: bool | None = None,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> Results:
        """Compute `outputs` for every example: a dict of arrays, or of `Ragged`, by node.

        Without a `minibatch_size`, minibatches are as large as fit well, or 1 where state changes.
        `batched_results` gives a list by minibatch for each node. A `seed` pins the noise.
        `repeats` runs the data that many times, each with its own noise and from the present state,
        which stays as it is; results then have a leading axis, or are a list if they are ragged.
        """
        if outputs is not None:
            outputs = as_names(outputs)
        size = None if minibatch_size is None else whole("minibatch_size", minibatch_size, 1)
        key = outputs, not update_state, execution_mode, device, size
        is_plain = not (batched_results or progress) and seed is None and repeats is None
        results: Results | None = self._bound.take(key, inputs) if is_plain else None
        if results is not None:
            return results

        cache, backend = self._cache, checked_backend(execution_mode, device)
        query = query_for(cache, self._names(outputs), update_state=update_state)
        data = query.schema.check(read_inputs(self._model, inputs), {})
        tuned = size and tuned_size(cache, query, backend, size, data.count // size)
        compiled = running.compile_run(query, tuned, backend)
        options = running.RunOptions(size, batched_results, progress, *checked_noise(seed, repeats))
        results = running.run(cache, query, compiled, data, options)
        if is_plain:
            bind = partial(bind_run, cache, query, compiled, data, running.run_size(query, size))
            self._bound.note(key, frozenset(data.columns), bind)
        return results

    def run_one(
        self,
        example: Any,
        *,
        outputs: Names = None,
        seed: int | None = None,
        repeats: int | None = None,
        update_state: bool = True,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> dict[str, Array]:
        """`run` for one example, with no axis of examples in or out."""
        if outputs is not None:
            outputs = as_names(outputs)
        key = outputs, update_state, execution_mode, device
        if seed is None and repeats is None:
            results: Results | None = self._bound.take(key, example)
            if results is not None:
                return results
        return self._run_one(key, example, seed, repeats)

    def _run_one(self, key: tuple[Any, ...], example: Any, seed: Any, repeats: Any) -> Results:
        """The general path, kept apart since a call pays for each local variable of its method."""
        outputs, update_state, execution_mode, device = key
        cache, backend = self._cache, checked_backend(execution_mode, device)
        query = query_for(cache, self._names(outputs), update_state=update_state)
        given = read_example(self._model, example)
        try:
            data = query.schema.check({name: x[np.newaxis] for name, x in given.items()}, {}, 1)
        except InputError as error:
            if all(x.ndim == self._model.inputs[name].rank for name, x in given.items()):
                raise
            raise InputError(f"{error} (`run_one` adds the axis of examples itself.)") from None
        size = 1 if repeats is None else None  # repeats may share a step
        compiled = running.compile_run(query, size, backend)
        options = running.RunOptions(size, False, False, *checked_noise(seed, repeats))
        results = running.run(cache, query, compiled, data, options)
        if seed is None and repeats is None:
            bind = partial(bind_run, cache, query, compiled, data, None)
            self._bound.note(key, frozenset(given), bind)
        return {name: only_example(x, repeats is not None) for name, x in results.items()}

    def gradients(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        loss: Loss = "mse",
        minimize: Minimize = None,
        reduction: str = "mean",
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> tuple[float, dict[str, Array]]:
        """The loss of all the examples as one minibatch, and its gradient by trainable parameter.

        Nothing changes. A parameter that the loss does not depend on has a gradient of zeros.
        """
        backend, reduction = checked_backend(execution_mode, device), checked_reduction(reduction)
        given, wanted = read_pair(self._model, inputs, targets, self._default_names())
        objective = trace_objective(self._cache, loss, wanted, minimize, reduction)
        query = query_for(self._cache, (), objective, training=True)
        data = query.schema.check(given, wanted)
        taken = self._optimizer._count(self._model, learned(query)) if objective.weights else 0
        return gradients(self._cache, query, objective, data, backend, reduction, taken)

    def jacobian(
        self,
        inputs: Any,
        node: str,
        wrt: Names,
        *,
        minibatch_size: int | None = None,
        seed: int | None = None,
        execution_mode: Mode = "llvm",
        device: Any = None,
    ) -> Any:
        """Each example's derivative of `node` by the input, node or parameter that `wrt` names.

        It is an array `(examples, *node.shape, *wrt.shape)`: a `Ragged` if only the first of those
        axes is ragged, and a list by example if another is. Several names give a dict.
        The values are those that the next `run` would compute, and nothing changes.
        """
        backend, names = checked_backend(execution_mode, device), as_names(wrt)
        size = None if minibatch_size is None else whole("minibatch_size", minibatch_size, 1)
        options = running.RunOptions(size, False, False, *checked_noise(seed, None))
        found = jacobians(self._cache, inputs, node, names, backend, options)
        return found[wrt] if isinstance(wrt, str) else found

    def learn(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        loss: Loss = "mse",
        minimize: Minimize = None,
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
        restore_best: bool = False,
        metrics: Metrics = None,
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
        target. `minimize` names a node whose elements join the loss, or is a dict of such nodes'
        weights, each a number or a function of the step. With it, `targets` may be left out.

        `metrics` is "accuracy", or a dict of functions like a loss, whose means the history keeps.
        With `restore_best`, learning ends with the weights and state of the epoch whose loss, or
        validation loss, was least.

        `retain` says what the history keeps, `sync` when the backend's work is copied to the
        composition, and `callbacks` when Python is called: each is a dict of scales. However
        learning ends, the composition holds the weights of the last finished step.
        """
        # A brief call that is made again is bound, under a key that must hold every option.
        numbers = epochs, minibatch_size, optimizations_per_minibatch, max_grad_norm, min_delta
        count = count_of(inputs if targets is None else targets)
        key = (
            (id(self._optimizer), count, numbers, tuple(map(type, numbers)), patience),
            (_frozen(loss), _frozen(sync), _frozen(retain), validation is None, not callbacks),
            (reduction, shuffle, batched_results, update_state, progress),
            (distributed, execution_mode, device, _frozen(minimize), restore_best, not metrics),
        )
        goes_on = optimizer is None or optimizer is self._optimizer
        if goes_on:
            history: History | None = self._bound.take(key, (inputs, targets))
            if history is not None:
                return history

        options = checked_options(locals(), self._sync, self._retain)
        chosen = self._optimizer if optimizer is None else checked_optimizer(optimizer)
        task = Task(self._cache, self._default_names, inputs, targets, loss, minimize, options)
        held_out = None if validation is None else Validation(task, validation)
        training = Training(self, task, chosen, held_out)
        history = training.run()
        if goes_on and options.may_be_bound and is_named(loss) and not held_out:
            learner, outputs = training.learner, self._default_names()
            bind = partial(bind_learn, self._cache, learner, outputs, training.only_block)
            self._bound.note(key, (learner.compiled, learner.descent.structure), bind)
        return history

    def profile(self, inputs: Any, targets: Any = None, **options: Any) -> Profile:
        """A table of a step's measured time by layer and node. Nothing changes.

        With `targets` or an option that only `learn` takes, it is a step of `learn`, with the
        gradient and the optimizer's update. Otherwise it is one of `run`.
        """
        from graphc.learning import profiling

        if targets is None and options.keys() <= inspect.signature(self.run).parameters.keys():
            given = _arguments(Runnable.run, options)
            size = given["minibatch_size"]
            size = None if size is None else whole("minibatch_size", size, 1)
            names = self._names(given["outputs"])
            query = query_for(self._cache, names, update_state=given["update_state"])
            data = query.schema.check(read_inputs(self._model, inputs), {})
            backend = checked_backend(given["execution_mode"], given["device"])
            return profiling.profile_run(self._cache, query, data, size, backend)
        given = _arguments(Runnable.learn, options)
        if given["distributed"]:
            raise InputError("`profile` times one process. Leave out `distributed`.")
        checked = checked_options(given, self._sync, self._retain)
        loss, minimize = given["loss"], given["minimize"]
        task = Task(self._cache, self._default_names, inputs, targets, loss, minimize, checked)
        optimizer = checked_optimizer(given["optimizer"] or self._optimizer)
        return profiling.profile_learning(task, optimizer._mapped())

    def explain(
        self,
        stage: str = "ir",
        *,
        outputs: Names = None,
        minibatch_size: int | None = None,
        loss: Loss | None = None,
        minimize: Minimize = None,
        optimizer: Optimizer | None = None,
    ) -> str:
        """The text of what computes `outputs`; with a `loss` or an `optimizer`, what learns them.

        With `minimize` alone, it is the step that learns from those nodes without targets.
        The stages are "graph" (one example), "batched", "ir" (differentiated and simplified), and
        the LLVM mode's "schedule", "llvm" and "assembly".
        """
        size = None if minibatch_size is None else whole("minibatch_size", minibatch_size, 1)
        names = self._names(outputs)
        if loss is None and minimize is None and optimizer is None:
            query = query_for(self._cache, names, update_state=True)
            step = batched(query, running.run_size(query, size), differentiable=False)
            return explain(query, running.running_program(step), stage)
        if loss is None and minimize is not None and outputs is None:
            names = ()
        targets = dict.fromkeys(loss if isinstance(loss, Mapping) else names)
        targets = by_name(targets, "target", self._model.nodes, ())
        objective = trace_objective(self._cache, loss or "mse", targets, minimize)
        query = query_for(self._cache, (), objective, training=True, update_state=True)
        step = batched(query, size or 1, differentiable=True)
        chosen = self._optimizer if optimizer is None else checked_optimizer(optimizer)
        model = self._model
        descent = descent_of(chosen, model, step.parameters, Slots(chosen, model, step.parameters))
        return explain(query, learning_program(step, descent, StepOptions()), stage)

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


def _arguments(method: Callable[..., object], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a method, with the defaults of those that are not given."""
    parameters = inspect.signature(method).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY}
    for name in options.keys() - defaults.keys():
        raise unknown(f"option of `{method.__name__}`", name, defaults)
    return {**defaults, **options}


def checked_noise(seed: Any, repeats: Any) -> tuple[int | None, int | None]:
    return (
        None if seed is None else checked_seed(seed),
        None if repeats is None else whole("repeats", repeats, 1),
    )


def only_example(result: Any, is_repeated: bool) -> Array:
    """What `run` gives for one example, without the axis of examples."""
    if isinstance(result, list):
        return np.stack([each.values for each in result])
    if isinstance(result, Ragged):
        return result.values
    only: Array = result[:, 0, ...] if is_repeated else result[0, ...]
    return only


def _frozen(option: Any) -> Any:
    """A dict as something that can be part of a key."""
    return (dict, *option.items()) if type(option) is dict else option
