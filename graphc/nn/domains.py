"""The values that losses are defined on, and the check that a graph makes of them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from graphc.ir.elementwise import cast, eq, is_a, where
from graphc.ir.example import Checked
from graphc.ir.leaves import constant
from graphc.ir.node import Node
from graphc.tracing.scopes import captured
from graphc.value import Value, apply

_ROUNDING = 1e-3
"""How far a probability may lie outside its range: one step of float16."""
_UNIT = -_ROUNDING, 1 + _ROUNDING


class Domain(NamedTuple):
    """A rule for one argument of a loss. NaN is left to show in the loss, and to be named there."""

    rule: str
    """It names the check in a graph, and so in a file."""
    remedy: str
    bounds: tuple[float, float] | None
    """The least and the greatest value. Without them, the rule is that numbers are whole."""

    def checked(self, x: Value) -> Value:
        """`x`, in a graph that fails for an example in which it breaks the rule."""

        def build(node: Node, excluded: Node) -> Node:
            # A flag, as an index into one element, is in range only if it is false.
            flag = captured(cast(excluded, "int64"), even_constant=True)
            return where(eq(Checked(self.rule, False)(flag, constant(1, "int64")), 0), node, 0)

        if self.bounds is None:
            return apply(build, x, x % 1 > 0)
        return apply(build, x, (x < self.bounds[0]) | (x > self.bounds[1]))


def subjects(nodes: Iterable[Node]) -> dict[Node, Node]:
    """For each check among `nodes` that `Domain.checked` made, the value that it checks."""
    choices = (x.operands for x in nodes if is_a(x, "where") and is_a(x.operands[0], "eq"))
    return {test.operands[0]: x for test, x, _ in choices if domain_of(test.operands[0].op)}


def domain_of(check: object) -> Domain | None:
    return _BY_RULE.get(check.what) if isinstance(check, Checked) else None


BINARY_TARGETS = Domain(
    "the target of `binary_cross_entropy` must lie between 0 and 1",
    "Code two classes as 0 and 1; for more, use `cross_entropy`",
    _UNIT,
)
BINARY_OUTPUTS = Domain(
    "the output given to `binary_cross_entropy` must lie between 0 and 1",
    "It takes probabilities, so pass logits through `gx.sigmoid`",
    _UNIT,
)
PROBABILITIES = Domain(
    "a target in the shape of the output holds the classes' probabilities, between 0 and 1",
    "Class indices have no axis for the classes. For other weights, write the loss out, as in "
    "`-gx.sum(weights * gx.log_softmax(logits))`",
    _UNIT,
)
COUNTS = Domain(
    "the target of `poisson_nll` cannot be negative",
    "Give the counts themselves, not centred and not as logarithms",
    (-_ROUNDING, math.inf),
)
CLASS_INDICES = Domain(
    "a class label must be a whole number",
    "Give the index of each class, or probabilities in the shape of the output",
    None,
)
TWO_CLASSES = Domain(
    "the 'accuracy' of one output needs a target between 0 and 1",
    "For another coding, write the metric out, as in `lambda y, t: gx.mean((y > 0) == (t > 0))`",
    _UNIT,
)
_BY_RULE = {
    x.rule: x
    for x in (BINARY_TARGETS, BINARY_OUTPUTS, PROBABILITIES, COUNTS, CLASS_INDICES, TWO_CLASSES)
}
