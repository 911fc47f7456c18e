"""What one call of `learn` minimises, and on which data."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphc.data.dataset import Dataset, Examples
from graphc.data.reading import Pair, read_pair
from graphc.driver.cache import ModelCache
from graphc.driver.objective import Loss, Objective, trace_objective
from graphc.driver.objective.metrics import narrowed
from graphc.driver.objective.penalties import Minimize
from graphc.driver.objective.ratios import same_layout
from graphc.driver.query import Query, computable, query_for
from graphc.driver.tuning import tuned_size
from graphc.errors import InputError
from graphc.learning.guards import Guarded
from graphc.learning.options import LearnOptions
from graphc.learning.streams import Stream, is_stream
from graphc.tables import Columns


class Task:
    """A traced loss and its `data`, which may come from a `stream` if `targets` is None.

    Callbacks may change the graph, the loss and the caller's data, so all three can be read again.
    """

    def __init__(
        self,
        cache: ModelCache,
        outputs: Callable[[], Sequence[str]],
        inputs: Any,
        targets: Any,
        loss: Loss,
        minimize: Minimize,
        options: LearnOptions,
    ) -> None:
        self.cache, self.loss, self.minimize, self.options = cache, loss, minimize, options
        self._given, self._outputs, self._bare_targets = (inputs, targets), outputs, outputs()
        self.new_columns: dict[str, Columns] = {}
        """The column names that the model is to keep once it has taken a step."""
        has_stream = is_stream(cache.model, inputs, targets, minimize)
        self.stream = Stream(inputs, options) if has_stream else None
        self.may_change = bool(options.callbacks or (self.stream and not self.stream.is_list))
        """Whether the user's code runs between steps."""
        self._guarded = self.guarded()
        if self.stream:
            hint = "Without `targets`, `learn` takes an iterable of such pairs."
            self._pair = self.read(self.stream.peek(), "each minibatch", hint)
            self._trace()
            size, minibatches = max(2, self.data.count), operator.length_hint(inputs)
            self.stream.look_ahead(self.minibatch, cache.model, self.query.statistics)
        else:
            self._pair = self.read(self._given, "the data")
            self._trace()
            size = options.minibatch_size
            minibatches = -(-self.data.count // size)
            self.check_statistics(self.query, self.data, size)
        steps = options.epochs * minibatches * options.repeats
        self.size = tuned_size(cache, self.query, options.backend, size, steps)
        """The minibatch size to compile for."""

    def guarded(self) -> Guarded[Objective]:
        """Keeps an objective until the user's code changes what it was traced from."""
        return Guarded(
            (self.loss, self.minimize, self.options.metrics) if self.may_change else None
        )

    def read(self, pair: Any, what: str, hint: str = "") -> Pair:
        require_pair(pair, what, hint)
        return self._read(pair[0], pair[1])

    def _read(self, inputs: Any, targets: Any) -> Pair:
        return read_pair(self.cache.model, inputs, targets, self._bare_targets, self.new_columns)

    def check(self, query: Query, pair: Pair, where: str) -> Dataset:
        """The data of a pair that was read. An error says `where` there are no examples."""
        data = query.schema.check(*pair)
        if not data.count:
            raise InputError(f"there are no examples {where}.")
        return data

    def check_statistics(self, query: Query, data: Dataset, size: int) -> None:
        query.check_statistics(self.cache.model, data, size)

    def minibatch(self, pair: Any) -> Dataset:
        """The data of one of the stream's items."""
        self._pair = self.read(pair, "it")
        return self.check(self.query, self._pair, "in it")

    def _trace(self) -> None:
        """Make the query from the graph as it stands, and check the latest pair against it."""
        cache, options, given = self.cache, self.options, self._pair[0]
        self.objective = self._objective()
        retained: Sequence[str] = ()
        synced: Sequence[str] = ()
        if options.retain["outputs"]:
            retained = computable(cache, (*self.objective.names, *self._outputs()), given)
        if options.sync.get("values"):
            synced = computable(cache, tuple(cache.model.nodes), given)
        self.query = query_for(
            cache,
            dict.fromkeys([*retained, *synced]),
            self.objective,
            training=True,
            update_state=options.update_state,
            repeated=options.repeats > 1,
        )
        self.retained = [field for field in self.query.results if field.name in retained]
        self.synced = [field for field in self.query.results if field.name in synced]
        self._revision = cache.model.revision
        self.data = self.check(self.query, self._pair, "to learn from")

    def _objective(self) -> Objective:
        return self._guarded.get(
            self.cache.model.revision, lambda: self.traced(self.loss, self._pair[1])
        )

    def traced(self, loss: Loss, targets: Mapping[str, Examples]) -> Objective:
        """`targets` may be those of validation, which can leave some out."""
        reduction, metrics = self.options.reduction, self.options.metrics
        if metrics and targets.keys() < self._pair[1].keys():
            metrics = narrowed(metrics, sorted(self._pair[1]), targets)
        return trace_objective(self.cache, loss, targets, self.minimize, reduction, metrics)

    def catch_up(self, *, rereads: bool) -> bool:
        """Follow changes to the graph and the loss, and with `rereads` to the data.

        It is true if there is new `data`, which of a stream is its latest minibatch.
        """
        if not self.may_change:
            return False
        before, self.objective = self.objective, self._objective()
        if self.objective is not before:
            _require_same_metrics(before, self.objective)
        is_same_graph = self._revision == self.cache.model.revision or not self.options.callbacks
        is_same_loss = self.objective is before or self.objective == before
        if is_same_graph and is_same_loss and not rereads:
            return False
        if self.stream:
            self._trace()
        else:
            self._reread()
        return True

    def _reread(self) -> None:
        count, names = self.data.count, list(self._pair[1])
        self._pair = self.read(self._given, "the data")
        self._trace()
        if (self.data.count, list(self._pair[1])) != (count, names):
            raise InputError(
                f"the data changed during `learn`, from {count} examples of the targets {names} "
                f"to {self.data.count} of {list(self._pair[1])}. Only its values may change. For "
                "other data, call `learn` again."
            )


def _require_same_metrics(before: Objective, now: Objective) -> None:
    """A history has a number for each metric in each epoch."""
    if not same_layout(before.metrics, now.metrics):
        old, new = ([x.metric for x in objective.metrics] for objective in (before, now))
        raise InputError(
            f"`metrics` changed during `learn`, from {old} to {new}. Only their functions may "
            "change. For other metrics, call `learn` again."
        )


def require_pair(pair: Any, what: str, hint: str) -> None:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        problem = f"{what} must be a pair (inputs, targets), not {type(pair).__name__}."
        raise InputError(f"{problem} {hint}".strip())
