"""A call of `learn`, taken apart so that each of its steps can be examined alone."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from graphc.composition import Composition
from graphc.data.dataset import Examples
from graphc.data.reading import read_pair
from graphc.data.sampler import Sampler, Steps
from graphc.driver.backends import ExecutionMode, checked_backend
from graphc.driver.gradients import differentiate, learned, loss_and_gradients
from graphc.driver.objective import trace_objective
from graphc.driver.query import computable, query_for
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.learning.history import Event
from graphc.learning.optimizers import checked_optimizer
from graphc.learning.optimizers.state import OptimizerState
from graphc.learning.options import checked_callbacks
from graphc.learning.recording import block_examples
from graphc.learning.streams import is_stream
from graphc.ragged import Ragged
from graphc.tables import Columns

STEP = "optimization_step"


class Probe(NamedTuple):
    """What one step computes before its update."""

    loss: float
    gradients: Mapping[str, Array]
    nodes: Callable[[], Mapping[str, Array]]
    """The rows of each node. They are computed only to explain a difference."""


class Course:
    """Learning on a copy of `net` and of its optimizer."""

    def __init__(
        self, net: Composition, inputs: Any, targets: Any, options: Mapping[str, Any]
    ) -> None:
        self.net = copy.deepcopy(net)
        self._inputs, self._targets = inputs, targets
        self.options = dict(options)
        optimizer = checked_optimizer(self.options.pop("optimizer", None) or net.optimizer)
        self._originals = net, optimizer
        self.net.optimizer = OptimizerState.of(optimizer, net._model).restored(self.net._model)
        self._device = self.options.pop("device", None)
        self._first_epoch = net._model.epochs
        model, cache, minimize = self.net._model, self.net._cache, options.get("minimize")
        self._is_stream = is_stream(model, inputs, targets, minimize)
        pairs = inputs if self._is_stream else [(inputs, targets)]
        columns: dict[str, Columns] = {}
        read = [read_pair(model, x, y, net.outputs, columns) for x, y in pairs]
        loss, reduction = options.get("loss", "mse"), options.get("reduction", "mean")
        self.objective = trace_objective(cache, loss, read[0][1], minimize, reduction)
        self.query = query_for(cache, (), self.objective, training=True)
        self._given = list(read[0][0])
        self._read = read

    @property
    def taken(self) -> int:
        """The count of the copied optimizer's steps."""
        return self.net.optimizer._count(self.net._model, learned(self.query))

    def learn(
        self, mode: ExecutionMode, after_step: Callable[[Event], None] | None = None
    ) -> Array:
        """Every step's loss."""
        callbacks = checked_callbacks(self.options.get("callbacks"))
        sync = dict(self.options.get("sync") or {})
        if after_step is not None:
            both = [fn for fn in (callbacks.get(STEP), after_step) if fn is not None]
            callbacks[STEP] = lambda event: [fn(event) for fn in both]
            sync["parameters"] = STEP
        retain = {**(self.options.get("retain") or {}), "losses": STEP}
        options = {"progress": False, **self.options, **self._where(mode)}
        options |= {"callbacks": callbacks, "sync": sync, "retain": retain}
        before = self._fingerprints()
        self.history = self.net.learn(self._inputs, self._targets, **options)
        for part, fingerprint in self._fingerprints().items():
            if callbacks and fingerprint != before[part]:
                raise InputError(
                    f"a callback changed the {part}, which has no effect on the copies that "
                    "`assert_equivalent` trains. Check each phase in a call of its own."
                )
        return self.history.losses

    @property
    def metrics(self) -> dict[str, Array]:
        """After `learn`, those of training and of validation."""
        held_out = {f"validation_{name}": x for name, x in self.history.validation_metrics.items()}
        return self.history.metrics | held_out

    @property
    def best(self) -> int | None:
        """After `learn` with `restore_best`, how many of its steps the weights have taken."""
        history, epochs = self.history, self.options.get("epochs", 1)
        watched = (
            history.validation_losses if self.options.get("validation") else history.epoch_losses
        )
        if not (self.options.get("restore_best") and len(watched)):
            return None
        return (int(watched.argmin()) + 1) * (sum(1 for _ in self.steps()) // int(epochs))

    def _fingerprints(self) -> dict[str, object]:
        """Of what the user's callbacks can reach, which are the originals."""
        net, optimizer = self._originals
        return {
            "optimizer": (net.optimizer, repr(optimizer._arguments())),
            "weights or state": [variable.version for variable in net._model.variables.values()],
            "graph": net._model.revision,
        }

    def steps(self) -> Iterator[Steps]:
        """The steps that `learn` takes, one at a time, unless it stops early."""
        options, query = self.options, self.query
        datasets = [query.schema.check(*pair) for pair in self._read]
        for epoch in range(options.get("epochs", 1)):
            first = 0
            for data in datasets:
                sampler = Sampler(
                    data,
                    data.count if self._is_stream else options.get("minibatch_size", 1),
                    self.net.seed,
                    self._first_epoch + epoch,
                    repeats=options.get("optimizations_per_minibatch", 1),
                    shuffle=options.get("shuffle", False),
                    first_example=first,
                )
                yield from (sampler.steps(i, i + 1) for i in range(sampler.length))
                first += data.count

    def probe(self, mode: ExecutionMode, step: Steps) -> Probe:
        """From the weights that the copy has now."""
        cache, where = self.net._cache, checked_backend(**self._where(mode))
        arguments = self.objective, [step], where, self.options.get("reduction", "mean"), self.taken

        def nodes() -> dict[str, Array]:
            names = computable(cache, tuple(self.net.nodes), self._given)
            query = query_for(cache, names, self.objective, training=True)
            query.schema.measure_axes(step.sampler.data)
            (outputs,) = differentiate(cache, query, *arguments)
            return {x.name: rows(block_examples(x, step, outputs)) for x in query.results}

        (outputs,) = differentiate(cache, self.query, *arguments)
        return Probe(*loss_and_gradients(cache.model, outputs), nodes)

    def _where(self, mode: ExecutionMode) -> dict[str, Any]:
        return {"execution_mode": mode, "device": self._device if mode._uses_torch else None}


def rows(examples: Examples) -> Array:
    return examples.values if isinstance(examples, Ragged) else examples
