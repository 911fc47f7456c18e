"""Ops that describe one example. Batching lowers every one of them.

Here a run-time size is a ragged axis: a node that gives this example's length. It is a `size`
placeholder or is computed from those alone, and never depends on a `Scope`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from graphc.ir.graph import fresh_tag
from graphc.ir.leaves import as_dim, placeholder
from graphc.ir.loops import NOTHING
from graphc.ir.node import Node, Op, Type, require

TRAINING = placeholder("step", "training", "bool")
NOISE_KEY = placeholder("data", "noise", "int64")
"""Differs for every seed, example, optimization step and counter. All draws derive from it."""


@dataclass(frozen=True)
class Named(Op):
    """`(x)`: `x`, as the composition's node `name`."""

    name: str

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        return x.type


@dataclass(frozen=True)
class Checked(Op):
    """`(index, limit)`: the index, which must be below the limit, as one from 0.

    With `wrap` it may count from the end. Otherwise a negative index fails the check too. `what`
    names it in the error, as in "the index into `table`".
    """

    what: str
    wrap: bool

    def infer(self, *operands: Node) -> Type:
        index, limit = operands
        require(index.dtype == limit.dtype == "int64" and not limit.shape, "indices are integers")
        return index.type


@dataclass(frozen=True)
class Pool(Op):
    """`(x)`: the sum of `x` over the examples of the minibatch."""

    def infer(self, *operands: Node) -> Type:
        (x,) = operands
        require(not x.free, "the minibatch cannot be pooled inside control flow")
        require(x.dtype != "bool" and all(isinstance(d, int) for d in x.shape), "cannot pool")
        return x.type


@dataclass(frozen=True)
class Scope(Op):
    """The binder of a region. Its value is the row in a scan or fold, the step in a while loop."""

    binder: ClassVar[bool] = True
    tag: int

    def infer(self, *operands: Node) -> Type:
        require(not operands, "a scope has no operands")
        return Type("int64", ())


def new_scope() -> Node:
    return Scope(fresh_tag())()


def _outer_value(scope: Node, x: Node) -> Type:
    require(isinstance(scope.op, Scope) and scope not in x.free, "not a value from outside")
    return x.type


@dataclass(frozen=True)
class Capture(Op):
    """`(scope, x)`: `x`, marked so that what is computed from it stays inside the region."""

    def infer(self, *operands: Node) -> Type:
        return _outer_value(*operands)


def unmarked(node: Node) -> Node:
    """What `node` computes, without the names and captures round it."""
    while isinstance(node.op, Named | Capture):
        node = node.operands[-1]
    return node


@dataclass(frozen=True)
class Carry(Op):
    """`(scope, initial)`: the region's carry number `position`, as this step finds it."""

    position: int

    def infer(self, *operands: Node) -> Type:
        return _outer_value(*operands)


@dataclass(frozen=True)
class Children(Op):
    """`(scope, empty)`: part `position` of the states of this row's `count` children, stacked."""

    position: int
    count: int

    def infer(self, *operands: Node) -> Type:
        dtype, shape = _outer_value(*operands)
        return Type(dtype, (self.count, *shape))


@dataclass(frozen=True)
class Control(Op):
    """A region. `Result` reads its values."""

    region: ClassVar[bool] = True

    def results(self, *operands: Node) -> list[Type]:
        raise NotImplementedError

    def infer(self, *operands: Node) -> Type:
        require(isinstance(operands[0].op, Scope), "a region binds a scope")
        self.results(*operands)
        return NOTHING


def halves(operands: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]


def _carried(scope: Node, operands: Sequence[Node], kind: type[Op] = Carry) -> list[Type]:
    olds, news = halves(operands)
    require(all(isinstance(old.op, kind) and old.operands[0] is scope for old in olds), "no carry")
    types = [old.operands[1].type for old in olds]
    require(types == [new.type for new in news], "a carry keeps its type")
    return types


@dataclass(frozen=True)
class Scan(Control):
    """`(scope, length, *carries, *next_carries, *ys)` -> last carries, then stacked ys.

    The body reads its row of `xs` as `gather(capture(xs), scope)`.
    """

    carries: int
    reverse: bool

    def results(self, *operands: Node) -> list[Type]:
        scope, length, *rest = operands
        stacked = [Type(y.dtype, (as_dim(length), *y.shape)) for y in rest[2 * self.carries :]]
        return _carried(scope, rest[: 2 * self.carries]) + stacked


@dataclass(frozen=True)
class Fold(Control):
    """`(scope, children, *child_states, *states)` -> every row's states.

    Batching checks that each child is an earlier row or -1.
    """

    def results(self, *operands: Node) -> list[Type]:
        scope, children, *rest = operands
        require(children.dtype == "int64" and children.rank == 2, "children are rows of integers")
        require(all(x.shape[:1] == children.shape[1:] for x in halves(rest)[0]), "wrong arity")
        states = _carried(scope, rest, Children)
        return [Type(dtype, (children.shape[0], *shape)) for dtype, shape in states]


@dataclass(frozen=True)
class While(Control):
    """`(scope, start, again, *carries, *next_carries)` -> last carries, then the count of steps.

    `start` says whether to take a first step; `again`, from the body, whether to take another.
    """

    def results(self, *operands: Node) -> list[Type]:
        scope, start, again, *rest = operands
        require(_outer_value(scope, start) == again.type == ("bool", ()), "conditions are scalars")
        return [*_carried(scope, rest), Type("int64", ())]


@dataclass(frozen=True)
class Branch(Control):
    """`(scope, taken, *values)` -> the values where `taken`, else zeros, without computing them."""

    def results(self, *operands: Node) -> list[Type]:
        scope, taken, *values = operands
        require(_outer_value(scope, taken) == ("bool", ()), "the condition is a boolean scalar")
        return [value.type for value in values]


@dataclass(frozen=True)
class InOrder(Control):
    """`(scope, *carries, *next_carries)` -> the carries after a step for each example in turn.

    The initial carries, and so the results, are the same for all examples.
    """

    def results(self, *operands: Node) -> list[Type]:
        return _carried(operands[0], operands[1:])


@dataclass(frozen=True)
class Result(Op):
    """`(region)`: one of its values."""

    position: int

    def infer(self, *operands: Node) -> Type:
        (region,) = operands
        require(isinstance(region.op, Control), "only a region has results")
        assert isinstance(region.op, Control)
        return region.op.results(*region.operands)[self.position]


def results(region: Node) -> list[Node]:
    assert isinstance(region.op, Control)
    return [Result(i)(region) for i in range(len(region.op.results(*region.operands)))]
