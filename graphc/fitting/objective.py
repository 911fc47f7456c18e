"""Every group's objective with its derivatives, as the programs of a population.

A node is evaluated as `run` evaluates it, but in float64: a quasi-Newton method lives on small
differences. Each start is a member, and reads its group's data.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from graphc import ops
from graphc.arguments import unknown
from graphc.composing.builder import variable_node
from graphc.driver.backends import Backend
from graphc.driver.batched import LOSS, BatchedQuery, batched
from graphc.driver.gradients import GRADIENT, gradient_program
from graphc.driver.query import Graph, NamedNodes, Query, shared_query
from graphc.driver.running import RunOptions
from graphc.errors import InputError
from graphc.fitting.missing import for_gradients, for_hessians, without_traces
from graphc.fitting.weights import Weights
from graphc.ir import arrays
from graphc.ir.example import TRAINING
from graphc.ir.graph import substitute
from graphc.ir.leaves import constant, placeholder
from graphc.ir.node import Array, Node
from graphc.ir.program import Gradient, Output, Program, placeholders
from graphc.model import Model
from graphc.passes.autodiff import Rule, own_rule, pull_back
from graphc.populations import running
from graphc.populations.data import MemberData
from graphc.populations.members import Members, Memory, Stacks, repeated
from graphc.tracing.trees import leaves
from graphc.value import Value, node_in

LogPrior = Callable[[Mapping[str, Value]], Any]

_SHARE, _DIRECTION = "<share of the prior>", "<direction of>"
_MOST_DIRECTION_BYTES = 1 << 24


class Likelihood(NamedTuple):
    """For one example: the minimised node, the sum of its elements, and how many are not 0."""

    inputs: NamedNodes
    terms: Node
    total: Node
    observations: Node

    @classmethod
    def of(cls, model: Model, name: Any) -> Likelihood:
        if not isinstance(name, str):
            raise InputError(
                f"`minimize` in `fit` is the name of one node, not {name!r}. To minimise several, "
                "make a node of their sum."
            )
        if name not in model.nodes:
            raise unknown("node in `minimize`", name, model.nodes)
        value = ops.astype(Value(model.nodes[name], model), float)
        sums = ops.sum(value), ops.sum(value != 0)
        return cls(tuple(model.inputs.items()), *(x._node for x in (value, *sums)))

    def query(self, trainable: tuple[str, ...] = (), loss: Node | None = None) -> Query:
        """Of the `loss` if there is one, and otherwise of the two sums."""
        results = ("total", self.total), ("observations", self.observations)
        is_training = loss is not None  # which only tells the working set of a gradient
        own = () if is_training else results
        graph = Graph(
            "float64", is_training, trainable, self.inputs, (), own, loss, (), (), order=2
        )
        roots = substitute(graph.roots, {TRAINING: constant(False, "bool")})
        return shared_query(graph.with_roots(roots))


class _Parameters(dict[str, Value]):
    """It lists each weight that is fitted once, and knows the others and tied names too."""

    def __init__(self, model: Model) -> None:
        self._known: dict[str, Value] = {}
        for variable, names in model.variable_names().items():
            value = Value(variable_node(names[0], variable), model)
            self._known |= dict.fromkeys(names, value)
            if model.learns(variable):
                self[names[0]] = value

    def __missing__(self, name: str) -> Value:
        if name not in self._known:
            raise unknown("parameter in `log_prior`", name, self._known)
        return self._known[name]


def traced_prior(model: Model, log_prior: LogPrior | None) -> Node | None:
    """The sum of the elements that the user's function returns."""
    if log_prior is None:
        return None
    if not callable(log_prior):
        raise InputError(
            f"`log_prior` must be a function of a dict of the parameters, not {log_prior!r}."
        )
    draws = model.draws
    try:
        if not (terms := leaves(result := log_prior(_Parameters(model)))):
            raise InputError(f"`log_prior` returned {result!r}. Return the log-density.")
        total = node_in(reduce(add, (ops.sum(ops.astype(x, float)) for x in terms)), model)
    finally:
        model.draws = draws
    if placeholders([total], "data") or placeholders([total], "size"):
        raise InputError(
            "`log_prior` reads an input or noise, but counts once for a whole group. Compute it "
            "from the parameters alone, and put what depends on data into the minimised node."
        )
    return total


class Objectives:
    """Call it for objectives and gradients. Member `i` belongs to the group `i // restarts`.

    `values` are those of the model's variables. The weights that no gradient reaches keep them.
    """

    def __init__(
        self,
        model: Model,
        values: Mapping[str, Array],
        terms: tuple[Likelihood, Node | None],
        data: MemberData,
        *,
        groups: int,
        restarts: int,
        seed: int,
        backend: Backend,
    ) -> None:
        (self._likelihood, self._prior), self.groups, self.restarts = terms, groups, restarts
        self._data, self._seed, self._backend = data, seed, backend
        self._trainable = tuple(name for name, x in model.variables.items() if model.learns(x))
        self._query = self._query_of(self._likelihood)
        names = batched(self._query, 1, differentiable=True).parameters
        if not any(values[name].size for name in names):
            raise InputError(
                "there is nothing to fit: the minimised node has no gradient by any trainable "
                "weight. Compute it from a `net.parameter`, and not only through comparisons, "
                "integers or `gx.stop_gradient`."
            )
        self.weights = Weights({name: model.variables[name] for name in names}, values)
        fixed = {x: y.astype(np.float64) if y.dtype.kind == "f" else y for x, y in values.items()}
        self._fixed = {name: x[np.newaxis] for name, x in fixed.items()}
        self._gradients = self._derivatives(restarts, gradient_program, "")
        self._masks = False
        """Whether a masked value has made a derivative NaN, so that slower programs are needed."""

    def _query_of(self, likelihood: Likelihood) -> Query:
        loss = likelihood.total
        if self._prior is not None:  # each example bears its share
            loss -= self._prior * placeholder("variable", _SHARE, "float")
        return likelihood.query(self._trainable, loss)

    @property
    def degrees_of_freedom(self) -> int:
        """The weights that the node reads, and that their bounds leave free."""
        read = placeholders([self._likelihood.total], "variable")
        is_free = self.weights.split((self.weights.low < self.weights.high)[np.newaxis])
        return sum(int(x.sum()) for name, x in is_free.items() if name in read)

    def _members(self, size: int, variables: Mapping[str, Array]) -> Members:
        """All draw the same noise, and in every call."""
        seeds, start = repeated(np.uint64(self._seed), size), repeated(np.int64(0), size)
        position = Stacks[str](seed=seeds, epochs=start, runs=start)
        return Members(Stacks(variables), Stacks(), position, Memory())

    def _derivatives(
        self, copies: int, program: Callable[[BatchedQuery, str], Program], *prefixes: str
    ) -> Callable[..., dict[str, Array]]:
        """The program for `copies` members a group, who each have a vector for each prefix."""
        owners = np.arange(self.groups * copies) // copies
        shares = 1 / self._data.counts
        variables = self._fixed | {_SHARE: shares[owners] if len(shares) > 1 else shares}
        for name, shape in self.weights.shapes.items():
            variables |= {prefix + name: np.zeros((len(owners), *shape)) for prefix in prefixes}
        members = self._members(len(owners), {})
        work = running.Differentiation(
            self._query, members, variables, self._data, self._backend, "sum", owners, program
        )

        def call(chosen: Array, *vectors: Array) -> dict[str, Array]:
            for prefix, rows in zip(prefixes, vectors, strict=True):
                for name, x in self.weights.split(rows).items():
                    variables[prefix + name][chosen] = x
            return work(variables, chosen, {}, strict=False)

        return call

    def __call__(self, members: Array, weights: Array) -> tuple[Array, Array]:
        found = self._gradients(members, weights)
        objective, gradient = found[LOSS], self.weights.joined(found, GRADIENT)
        if self._masks:
            return objective, without_traces(gradient)
        if not np.isnan(gradient[np.isfinite(objective)]).any():
            return objective, gradient
        self._start_masking()
        return self(members, weights)

    def _start_masking(self) -> None:
        self._masks = True
        self._gradients = self._derivatives(self.restarts, _masking_gradient_program, "")
        vars(self).pop("_products", None)

    @cached_property
    def _products(self) -> tuple[int, Callable[..., dict[str, Array]]]:
        """How many rows of each group's Hessian a call gives, and that call."""
        size = len(self.weights)
        rows = min(size, max(1, _MOST_DIRECTION_BYTES // (8 * size * self.groups)))
        program = _masking_hessian_program if self._masks else _hessian_program
        return rows, self._derivatives(rows, program, "", _DIRECTION)

    def hessians(self, groups: Array, weights: Array) -> Array:
        """Exact. Each row is a member, which multiplies its group's Hessian by a unit vector."""
        size, (most, products) = len(self.weights), self._products
        hessians = np.empty((len(groups), size, size))
        for first in range(0, size, most):
            count = min(most, size - first)
            members = (most * groups[:, None] + np.arange(count)).ravel()
            directions = np.tile(np.eye(count, size, first), (len(groups), 1))
            found = products(members, np.repeat(weights, count, axis=0), directions)
            rows = self.weights.joined(found, GRADIENT)
            hessians[:, first : first + count] = rows.reshape(len(groups), count, size)
        if self._masks or not np.isnan(hessians).any():
            return hessians
        self._start_masking()
        return self.hessians(groups, weights)

    def sums(self, weights: Array) -> list[Array]:
        """By group: the node's total, without the prior, and the count of its elements but 0.

        Only this raises for a failed check, such as of an index. Elsewhere that gives NaN.
        """
        results = self._run(self._likelihood, weights)
        with np.errstate(all="ignore"):
            return [np.array([own.sum() for own in x]) for x in results]

    def terms(self, weights: Array) -> Any:
        """The node itself, by group and then by example."""
        return self._run(self._likelihood._replace(total=self._likelihood.terms), weights)[0]

    def _run(self, likelihood: Likelihood, weights: Array) -> list[Any]:
        members = self._members(self.groups, self._fixed | self.weights.split(weights))
        ran = running.run(likelihood.query(), members, self._data, self._backend, RunOptions())
        return list(ran.results.values())


def _slopes(y: Node, step: BatchedQuery, rule: Rule) -> dict[str, Node]:
    found = pull_back([(y, arrays.full((), 1, y.dtype))], list(step.parameters.values()), rule)
    return dict(zip(step.parameters, found, strict=True))


def _along_direction(step: BatchedQuery, reduction: str, rule: Rule) -> Node:
    """The loss's slope along a direction."""
    terms = (
        arrays.reduce(slope * placeholder("variable", _DIRECTION + name, *slope.type), "sum")
        for name, slope in _slopes(step.loss(reduction), step, rule).items()
    )
    return reduce(add, terms)


def _outputs(slopes: Mapping[str, Node]) -> dict[str, Output]:
    return {GRADIENT + name: Output(x) for name, x in slopes.items()}


def _hessian_program(step: BatchedQuery, reduction: str) -> Program:
    along = _along_direction(step, reduction, own_rule)
    return step.program(_outputs({x: Gradient()(along, y) for x, y in step.parameters.items()}), {})


def _masking_gradient_program(step: BatchedQuery, reduction: str) -> Program:
    loss = step.loss(reduction)
    return step.program(_outputs(_slopes(loss, step, for_gradients)) | {LOSS: Output(loss)}, {})


def _masking_hessian_program(step: BatchedQuery, reduction: str) -> Program:
    along = _along_direction(step, reduction, for_hessians)
    return step.program(_outputs(_slopes(along, step, for_hessians)), {})
