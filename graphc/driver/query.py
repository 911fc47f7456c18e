"""The part of a model that one call needs, for one example.

A query holds no weights, so all compositions with the same graph share it and its programs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from graphc.data.checks import find_checks
from graphc.data.dataset import Dataset
from graphc.data.schema import Schema, field_of, required_inputs
from graphc.data.screening import screened
from graphc.data.statistics import find_statistics
from graphc.data.working_set import WorkingSet
from graphc.driver.cache import Cache, ModelCache
from graphc.driver.objective import Objective
from graphc.driver.objective.ratios import Ratio
from graphc.driver.updates import next_states
from graphc.ir.example import Scope
from graphc.ir.graph import substitute, walk
from graphc.ir.leaves import Constant, Placeholder, axis_size, constant
from graphc.ir.node import Node
from graphc.model import Model
from graphc.passes import specialize

NamedNodes: TypeAlias = tuple[tuple[str, Node], ...]

QUERIES = Cache(32)
"""By `Graph`. They outlive their compositions, as a loop over seeds drops each before the next."""
_MOST_CONSTANT_BYTES = 1 << 22
"""A graph with more is not kept for others, since that would hold on to the user's memory."""


class Graph(NamedTuple):
    """All that decides a query. Nodes are interned, so equal graphs compare equal at once."""

    dtype: Literal["float32", "float64"]
    training: bool
    trainable: tuple[str, ...]
    inputs: NamedNodes
    targets: NamedNodes
    results: NamedNodes
    loss: Node | None
    states: tuple[tuple[Node, Node], ...]
    """Each state that a step changes, with its new value."""
    bounds: tuple[tuple[str, tuple[Node | None, ...]], ...]
    """In training, the lowest and the highest value of each weight that has either."""
    ratios: tuple[Ratio, ...] = ()
    order: int = 1
    """Of the highest derivative that will be taken of the loss, if there is one."""

    @property
    def roots(self) -> list[Node]:
        pairs = (*self.targets, *self.results, *self.states)
        sums = (node for ratio in self.ratios for node in (ratio.total, ratio.weight))
        return [*filter(None, [self.loss]), *(node for _, node in pairs), *sums]

    def with_roots(self, roots: Sequence[Node]) -> Graph:
        new = dict(zip(self.roots, roots, strict=True))
        return self._replace(
            targets=tuple((name, new[node]) for name, node in self.targets),
            results=tuple((name, new[node]) for name, node in self.results),
            loss=self.loss and new[self.loss],
            states=tuple((state, new[node]) for state, node in self.states),
            ratios=tuple(Ratio(x.metric, new[x.total], new[x.weight]) for x in self.ratios),
        )


class Query:
    """A graph in its precision and phase: `results`, perhaps a `loss`, and the next `states`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # A length such as that of `x[1:]` becomes an axis of its own, measured on the host.
        derived = {
            node.shape[0]: f"<{name}>"
            for name, node in (*graph.results, *graph.targets)
            if node.shape and isinstance(node.shape[0], Node)
            if not isinstance(node.shape[0].op, Placeholder)
        }
        lengths = specialize(list(derived), graph.dtype, graph.training)
        self._axes = {length: axis_size(axis) for length, axis in derived.items()}
        roots, screens = screened(self.specialized(graph.roots))
        new, dtype = graph.with_roots(roots), graph.dtype

        self.loss, self.ratios = new.loss, new.ratios
        self.results = {field_of("node", name, x, dtype): x for name, x in new.results}
        states = self.specialized([state for state, _ in new.states])
        self.states = {state: x for state, (_, x) in zip(states, new.states, strict=True)}
        by_axis = dict(zip(derived.values(), lengths, strict=True))
        self.schema = Schema(dtype, dict(new.inputs), dict(new.targets), roots, by_axis, screens)
        self.checks = find_checks(roots)
        """Those that are left to the steps."""
        self.working_set = WorkingSet(roots, training=graph.training)
        self.statistics = find_statistics(roots, graph.training)
        """Without any, no example's results depend on the rest of its minibatch."""
        self.programs = Cache(32)
        """What has been batched and compiled from it."""

    @property
    def is_divisible(self) -> bool:
        """Whether a minibatch's mean loss is a weighted mean of those of its parts."""
        return not self.statistics and sum(x.metric is None for x in self.ratios) < 2

    def check_statistics(self, model: Model, data: Dataset, size: int) -> None:
        """Raise if minibatches of `size` are too small for one of the batch norms."""
        for statistics in self.statistics if data.count else ():
            statistics.check(model, data, size)

    def specialized(self, roots: Sequence[Node]) -> list[Node]:
        """Nodes of the graph, in this query's precision, phase and axes."""
        graph, roots = self.graph, substitute(roots, self._axes)
        return specialize(roots, graph.dtype, graph.training, graph.order if graph.loss else 0)


def query_for(
    cache: ModelCache,
    names: Iterable[str],
    objective: Objective | None = None,
    *,
    training: bool = False,
    update_state: bool = False,
    repeated: bool = False,
) -> Query:
    """With an objective, `names` are only watched: they do not decide which states are updated.

    With `repeated`, a minibatch takes several steps.
    """
    update_state = bool(update_state and cache.model.updates)
    arguments = tuple(names), objective, training, update_state, repeated and update_state
    return cache.get((Query, arguments), lambda: shared_query(_graph(cache.model, *arguments)))


def _graph(
    model: Model,
    names: Sequence[str],
    objective: Objective | None,
    training: bool,
    update_state: bool,
    repeated: bool,
) -> Graph:
    model.reveal()
    results = {name: model.nodes.get(name) or model.inputs[name] for name in names}
    states: dict[Node, Node] = {}
    if update_state:
        asked = [objective.loss] if objective else list(results.values())
        validates = objective is not None and not training
        states = next_states(model, asked, training=training, repeated=repeated, dropped=validates)
    return Graph(
        model.dtype,
        training,
        tuple(name for name, variable in model.variables.items() if variable.trainable),
        tuple(model.inputs.items()),
        objective.targets if objective else (),
        tuple(results.items()),
        objective.loss if objective else None,
        tuple(states.items()),
        tuple(
            (name, tuple(None if x is None else constant(x, model.dtype) for x in variable.bounds))
            for name, variable in model.variables.items()
            if training and variable.bounds
        ),
        objective.ratios if objective else (),
    )


def shared_query(graph: Graph) -> Query:
    """The query that all compositions with this graph use."""
    nodes = walk(graph.roots)
    if sum(x.op.array.nbytes for x in nodes if isinstance(x.op, Constant)) > _MOST_CONSTANT_BYTES:
        return Query(graph)
    graph = graph.with_roots(with_numbered_scopes(graph.roots, nodes))
    return QUERIES.get(graph, lambda: Query(graph))


def with_numbered_scopes(roots: Sequence[Node], nodes: Sequence[Node] = ()) -> Sequence[Node]:
    """Each tracing makes new binders. These are numbered afresh, below any that a pass may add.

    `nodes` saves a walk from the roots, for a caller that has made one.
    """
    scopes = [node for node in nodes or walk(roots) if isinstance(node.op, Scope)]
    renamed = {scope: Scope(~number)() for number, scope in enumerate(scopes)}
    return substitute(roots, renamed) if renamed else roots


def computable(cache: ModelCache, names: tuple[str, ...], given: Collection[str]) -> list[str]:
    """Those of the nodes `names` that need only the `given` inputs."""
    model = cache.model

    def is_computable(name: str) -> bool:
        required = required_inputs(model.inputs, [model.nodes[name]])
        return all(any(x in given for x in choices) for choices in required)

    key = computable, names, *given
    return cache.get(key, lambda: list(filter(is_computable, dict.fromkeys(names))))
