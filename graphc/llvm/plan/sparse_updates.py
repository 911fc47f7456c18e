"""Keeps a step on a large table, such as an embedding, to the rows that it looked up.

Such a gradient is zeros with a few rows added in, and plain SGD changes no other row. So only those
are cleared beforehand, and only those are updated. The bits are those of the whole update.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import reduce
from operator import mul

from graphc.ir.arrays import filled_with
from graphc.ir.elementwise import is_a
from graphc.ir.graph import substitute
from graphc.ir.leaves import constant
from graphc.ir.loops import terms
from graphc.ir.node import Dim, Node
from graphc.ir.program import Fma
from graphc.llvm.plan.formulas import Buffer, Load, buffer_of, loads
from graphc.llvm.plan.statements import Kernel, Statement, Store, expected_points, needs

_SPARSENESS = 8
"""The rows that a table needs for each lookup. It is high, as ragged lengths are only guessed."""


def update_touched_rows(
    computing: list[Statement], committing: list[Statement]
) -> tuple[list[Statement], list[Statement]]:
    """The statements before the halt and after it."""
    changed = {buffer for statement in committing for buffer in statement.writes}
    for update in [statement for statement in committing if isinstance(statement, Kernel)]:
        if not (gradients := _gradients(update)):
            continue
        users = [x for x in computing + committing if gradients.keys() & {*needs(x), *x.writes}]
        scatters = [x for x in users if isinstance(x, Kernel) and _adds_rows(x, gradients, changed)]
        others = [x for x in users if x is not update and x not in scatters and not _clears(x)]
        touched = sum(expected_points(x.domain) for x in scatters)
        if scatters and not others and _SPARSENESS * touched <= expected_points(update.domain):
            zeros = [Store(place, constant(0, place.dtype)) for place in gradients.values()]
            computing = [x for x in computing if x not in users]
            computing += [*(_on_rows_of(x, zeros) for x in scatters), *scatters]
            # A row that comes again finds that its gradient has been spent.
            steps = [_on_rows_of(x, update.stores + zeros) for x in scatters]
            at = committing.index(update)
            committing = [*committing[:at], *steps, *committing[at + 1 :]]
    return computing, committing


def _gradients(update: Kernel) -> dict[Buffer, Node]:
    """The loads `a`, `b`... of an update that is just `weight - rate * (a + b + ...)`."""
    (place, value, combine, _), *more = update.stores
    value = _unclipped(value, place)
    if more or combine or value.op != Fma() or value.operands[2] is not place:
        return {}
    addends = terms(value.operands[1])
    are_alike = all(_lies_like(addend, place) for addend in addends)
    return {buffer_of(x): x for x in addends} if are_alike and not value.operands[0].free else {}


def _unclipped(value: Node, weight: Node) -> Node:
    """The `new` of `where(new == weight, weight, ...)`, which moves only what `new` does."""
    if not is_a(value, "where"):
        return value
    test, kept, rest = value.operands
    (apart_from_offset,) = substitute([rest], {weight.operands[0]: constant(0, "int64")})
    is_guard = is_a(test, "eq") and test.operands[1] is kept is weight
    return test.operands[0] if is_guard and not apart_from_offset.free else value


def _lies_like(formula: Node, place: Node) -> bool:
    """The gradient of a `concat` has the offsets of its first part, but more rows."""
    is_at_offset = isinstance(formula.op, Load) and formula.operands == place.operands
    return is_at_offset and _size(formula) == _size(place)


def _size(load: Node) -> Dim:
    return reduce(mul, buffer_of(load).shape, 1)


def _clears(statement: Statement) -> bool:
    stores = statement.stores if isinstance(statement, Kernel) else []
    return [filled_with(store.value) for store in stores] == [0]


def _adds_rows(kernel: Kernel, gradients: Container[Buffer], changed: set[Buffer]) -> bool:
    """Whether it only adds to a gradient, by indices that the step's updates leave unchanged."""
    (place, _, combine, collides), *more = kernel.stores
    if more or combine != "sum" or any(buffer_of(load) in gradients for load in kernel.loads):
        return False
    return collides and changed.isdisjoint(map(buffer_of, loads(place.operands)))


def _on_rows_of(scatter: Kernel, stores: Sequence[Store]) -> Kernel:
    """Stores that were for a whole table, made only where the scatter adds."""
    offset = {stores[0].place.operands[0]: scatter.stores[0].place.operands[0]}
    moved = [substitute([store.place, store.value], offset) for store in stores]
    return Kernel(scatter.domain, (), [Store(at, value, collides=True) for at, value in moved])
