"""Finds the op in which a step's first NaN or infinity arose, forward or in the gradient.

The step is taken again in the interpreter, with a probe on every edge between floats. A value that
is not finite may be harmless, as behind a `where`, so only those on a path to the harm count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphc.data.checks import SELECTIONS, Faults
from graphc.driver.backends import Backend, ExecutionMode
from graphc.driver.compiled import Compiled
from graphc.driver.team import ALONE
from graphc.ir import example
from graphc.ir.arrays import reduce
from graphc.ir.derivatives import Perturbed
from graphc.ir.elementwise import is_a
from graphc.ir.graph import walk
from graphc.ir.leaves import EXAMPLES, Constant, Placeholder, axis_size, constant
from graphc.ir.node import Array, Node, Op, Type, is_float
from graphc.ir.program import Gradient, Output, Program, placeholders
from graphc.learning.journal import Failure, Snapshot
from graphc.learning.learner import Learner
from graphc.passes import Batcher
from graphc.passes.frames import Batched, Frame, ragged

_MOST_SIGHTINGS = 300_000
"""The interpreter is slow, so a very long loop is followed only this far."""
_PLUMBING = example.Control | example.Result | example.Carry | example.Children


class Sighting(NamedTuple):
    """When an edge first carried a number that is not finite."""

    time: int
    number: float
    example: int | None
    """Its place in the minibatch, unless the value is the same for all."""


class Culprit(NamedTuple):
    node: Node
    """The op that made the number, or else the leaf that held it."""
    user: Node
    """The first op that computed with it, which is `node` unless that is a leaf."""
    in_derivative: bool
    number: float
    example: int | None


class _TooLong(Exception):
    pass


class _Log:
    def __init__(self) -> None:
        self._time = 0
        self.values: dict[Node, Sighting] = {}
        self.slopes: dict[tuple[Node, Node], Sighting] = {}
        """By an op and one of its operands."""

    def sight(self, array: Array, owners: Array) -> Sighting | None:
        self._time += 1
        if self._time > _MOST_SIGHTINGS:
            raise _TooLong
        bad = ~np.isfinite(array)
        if not bad.any():
            return None
        place = np.unravel_index(np.argmax(bad + 2 * np.isnan(array)), array.shape)
        return Sighting(self._time, array[place], int(owners[place[0]]) if owners.ndim else None)


@dataclass(frozen=True)
class _Probe(Op):
    """`(x, owners)`: `x`, on its way from `operand` to `user`, or as a cotangent on its way back.

    `owners` has the example of each row, or is a scalar where the rows are no examples'.
    """

    log: _Log
    user: Node
    operand: Node
    backward: bool = False

    def infer(self, *operands: Node) -> Type:
        return operands[0].type

    def evaluate(self, *operands: Array) -> Array:
        if sighting := self.log.sight(*operands):
            if not self.backward:
                self.log.values.setdefault(self.operand, sighting)
            elif self.user is not self.operand:
                self.log.slopes.setdefault((self.user, self.operand), sighting)
        return operands[0]

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node:
        return _Probe(self.log, self.user, self.operand, True)(cotangent, node.operands[1])


class _ProbingBatcher(Batcher):
    def __init__(self, log: _Log, examples: int) -> None:
        super().__init__(1 if examples == 1 else axis_size(EXAMPLES), differentiable=True)
        self._log = log
        self._lower_plainly, self._frame.lower = self._frame.lower, self._lower

    def _lower(self, frame: Frame, node: Node) -> Batched | list[Batched]:
        floats = [] if isinstance(node.op, _PLUMBING) else filter(_is_float, node.operands)
        plain = {operand: frame[operand] for operand in floats}
        frame.values.update({x: self._probed(value, node, x) for x, value in plain.items()})
        lowered = self._lower_plainly(frame, node)
        frame.values.update(plain)
        if isinstance(lowered, Batched) and _is_float(node):  # only a region may read it
            return self._probed(lowered, node, node)
        return lowered

    def _probed(self, value: Batched, user: Node, operand: Node) -> Batched:
        examples, owners = self._frame.space, constant(0, "int64")
        if value.space is not None and examples.size != 1:
            owners = value.space.extend(ragged(value.shape)).rows_in(examples)
        return value._replace(node=_Probe(self._log, user, operand)(value.node, owners))


def find_culprit(
    learner: Learner, failure: Failure, before: Snapshot, spoiled: Collection[str]
) -> Culprit | None:
    """For a step whose loss is not finite, or which left the `spoiled` weights so.

    It is None if neither the loss nor its gradients are to blame.
    """
    loss, log = learner.query.loss, _Log()
    assert loss is not None
    weights = [x for name, x in placeholders([loss], "variable").items() if name in spoiled]
    total = reduce(_ProbingBatcher(log, len(failure.step.indices)).rows(loss), "sum")
    roots = [total, *(Gradient()(total, weight) for weight in weights)]
    program = Program({str(i): Output(root) for i, root in enumerate(roots)})
    compiled = Compiled(program, Backend(ExecutionMode.NUMPY), Faults([], []))
    scalars = {name: values[0] for name, values in failure.block.scalars.items()}
    block = compiled.block(failure.step, scalars)
    if learner.options.team == ALONE:  # the journal has the data as it was
        block = block._replace(data={**block.data, **failure.block.data})
    session = compiled.executable.start()
    session.write({name: x.array for name, x in learner.variables.items()} | dict(before.arrays))
    with suppress(_TooLong, MemoryError):
        session.run(block, compiled.allocate(block))
    graph = _Graph(loss)
    if loss in log.values:
        return graph.forward_culprit([loss], loss, log)
    return graph.backward_culprit(weights, log)


def _is_float(node: Node) -> bool:
    return is_float(node.dtype)


def _only_holds(node: Node) -> bool:
    """Whether it holds or moves numbers, and computes none."""
    is_leaf = isinstance(node.op, Placeholder | Constant)
    return is_leaf or isinstance(node.op, SELECTIONS | _PLUMBING) or is_a(node, "stop_gradient")


class _Graph:
    """Which nodes feed which, round loops too."""

    def __init__(self, root: Node) -> None:
        nodes = walk([root])
        regions = {node.operands[0]: node for node in nodes if node.op.region}
        self._sources = {node: list(node.operands) for node in nodes}
        self._users = defaultdict(list)
        for node in nodes:
            if isinstance(node.op, example.Carry | example.Children):
                self._sources[node].append(regions[node.operands[0]])
            for source in self._sources[node]:
                self._users[source].append(node)

    def forward_culprit(self, start: Iterable[Node], end: Node, log: _Log) -> Culprit | None:
        """The earliest of the values that are not finite and lead to `start`, which `end` reads."""
        seen = log.values
        harmful = reached = self._upstream(start, seen.__contains__)
        # An infinity is often meant, as in a mask. So find the first NaN, and then what made it.
        if nans := [node for node in reached if np.isnan(seen[node].number)]:
            first = min(nans, key=seen.__getitem__)
            reached = self._upstream([first], seen.__contains__)
        node = min(reached, key=seen.__getitem__)
        if isinstance(node.op, example.Result) and isinstance(node.operands[0].op, Perturbed):
            scope = node.operands[0].operands[0]
            slopes = [(x, user) for (user, _), x in log.slopes.items() if scope in user.free]
            for sighting, user in slopes[:1]:  # they are in the order of time
                return Culprit(user, user, True, *sighting[1:])
        met = walk([node], lambda x: self._users[x] if _only_holds(x) else ())
        users = [x for x in set(met).intersection(harmful) if not _only_holds(x)]
        user = min(users, key=seen.__getitem__, default=end)
        return Culprit(node, user, False, *seen[node][1:])

    def backward_culprit(self, weights: list[Node], log: _Log) -> Culprit | None:
        """The earliest of the slopes that are not finite and lead to `weights`, or its cause."""

        def carries_harm(operand: Node) -> list[Node]:
            users = self._users[operand]
            return [x for x in users if (x, operand) in log.slopes or isinstance(x.op, _PLUMBING)]

        reached = set(walk(weights, carries_harm))
        edges = [edge for edge in log.slopes if edge[1] in reached]
        if not edges:
            return None
        edge = min(edges, key=log.slopes.__getitem__)
        user = edge[0]
        if causes := [node for node in (user, *user.operands) if node in log.values]:
            return self.forward_culprit(causes, user, log)
        return Culprit(user, user, True, *log.slopes[edge][1:])

    def _upstream(self, start: Iterable[Node], is_bad: Callable[[Node], bool]) -> list[Node]:
        def sources(node: Node) -> list[Node]:
            is_plumbing = isinstance(node.op, _PLUMBING)
            return [x for x in self._sources[node] if is_bad(x) or is_plumbing or x.op.region]

        return list(filter(is_bad, walk(start, sources)))
