"""The ops of derivatives inside a model. Like those of `example.py`, they describe one example."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir.example import Carry, Control, results
from graphc.ir.node import Node, Op, Type, is_float, require


@dataclass(frozen=True)
class Derivative(Op):
    """`(y, *xs)`: the Jacobian of `y` with respect to `xs[position]`, wherever `y` reads that node.

    The carries of the loops that it stands in are held as the step finds them.
    """

    position: int

    def infer(self, *operands: Node) -> Type:
        y, *xs = operands
        require(all(is_float(x.dtype) for x in operands), "derivatives are of floats, by floats")
        require(self.position < len(xs), "a derivative lacks its variable")
        return Type(xs[self.position].dtype, y.shape + xs[self.position].shape)


@dataclass(frozen=True)
class Alias(Control):
    """`(scope, x)` -> `x`, as a node that no equal computation shares. It has no body."""

    def results(self, *operands: Node) -> list[Type]:
        scope, x = operands
        require(scope not in x.free, "an alias has no body")
        return [x.type]


def alias(x: Node, scope: Node) -> Node:
    return results(Alias()(scope, x))[0]


@dataclass(frozen=True)
class Perturbed(Control):
    """`(scope, y, *perturbations)` -> the gradient of the scalar `y` by each perturbation.

    A perturbation is a `Carry` of zeros, which the body adds to a value.
    """

    def results(self, *operands: Node) -> list[Type]:
        scope, y, *perturbations = operands
        require(is_float(y.dtype) and not y.shape, "a gradient is of a float scalar")
        require(all(isinstance(x.op, Carry) and scope in x.free for x in perturbations), "no carry")
        return [x.type for x in perturbations]
