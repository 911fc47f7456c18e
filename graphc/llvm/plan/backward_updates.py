"""Makes a weight's update while the backward product passes over it.

A step that learns from one example does little with each weight but move it, and goes through a
layer three times: forward, backward and to update it. Where the update is one outer product, as
that of plain SGD is, the last two can be one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from graphc.ir.elementwise import is_a
from graphc.ir.graph import substitute
from graphc.ir.node import Node
from graphc.ir.program import Fma
from graphc.llvm.plan.formulas import AXES, REDUCED_AXES, Buffer, buffer_of
from graphc.llvm.plan.statements import Footprint, Kernel, Statement, Store, needs


def fuse_into_backward(
    computing: list[Statement], committing: list[Statement], kept: Iterable[Buffer]
) -> tuple[list[Statement], list[Statement]]:
    """The statements before the halt and after it. A product that takes an update goes after."""
    before, waiting = _split(computing, kept)
    after = _with_updates_joined(waiting + committing)
    any_joined = any(
        isinstance(statement, Kernel) and statement.inner_stores for statement in after
    )
    return (before, after) if any_joined else (computing, committing)


def _split(
    statements: Sequence[Statement], kept: Iterable[Buffer]
) -> tuple[list[Statement], list[Statement]]:
    """Those that must run before any variable changes, and the kernels that can wait.

    The first give the `kept` buffers, or may run out of arena and have the step taken again.
    """
    before: list[Statement] = []
    after: list[Statement] = []
    footprint = Footprint(kept)
    for statement in reversed(statements):
        is_fixed = isinstance(statement, Kernel) and not any(b.rows for b in statement.writes)
        if is_fixed and not footprint.clashes_with(statement):
            after.append(statement)
        else:
            before.append(statement)
            footprint.add(statement)
    return before[::-1], after[::-1]


def _with_updates_joined(statements: Sequence[Statement]) -> list[Statement]:
    """An update is offered to the last kernel that reads what it overwrites."""
    result: list[Statement] = []
    last_read: dict[Buffer, int] = {}
    last_written: dict[Buffer, int] = {}
    for statement in statements:
        reader = max((last_read.get(buffer, -1) for buffer in statement.writes), default=-1)
        is_ready = all(last_written.get(buffer, -1) < reader for buffer in needs(statement))
        if reader >= 0 and is_ready and (joined := _joined(result[reader], statement)):
            result[reader] = joined
        else:
            reader = len(result)
            result.append(statement)
        last_read |= {b: max(last_read.get(b, -1), reader) for b in needs(statement)}
        last_written |= dict.fromkeys(statement.writes, reader)
    return result


def _joined(product: Statement, update: Statement) -> Kernel | None:
    """If the product visits each weight just once, and the update's axes can be renamed to its."""
    if not isinstance(product, Kernel) or not isinstance(update, Kernel):
        return None
    if len(product.domain) != 1 or len(product.reduced) != 1 or product.inner_stores:
        return None
    if update.reduced or len(update.stores) != 1 or update.stores[0].combine:
        return None
    (store,) = update.stores
    spans = {AXES[0]: product.domain[0], REDUCED_AXES[0]: product.reduced[0]}
    weights = [load for load in product.loads if buffer_of(load) in update.writes]
    for axes in list(spans), list(reversed(spans)):
        if update.domain == tuple(spans[axis] for axis in axes):
            renamed = dict(zip(AXES, axes, strict=False))
            place, value = substitute([store.place, store.value], renamed)
            if weights == [place] and (fused := _rank_one_step(place, value)):
                return replace(product, inner_stores=[Store(place, fused)])
    return None


def _rank_one_step(weight: Node, value: Node) -> Node | None:
    """`rate * (a * b) + weight` as `(rate * a) * b + weight`: one multiply-add for each weight.

    A longer update would wait for its arithmetic, and so gain nothing from the shared pass.
    """
    if value.op != Fma() or value.operands[2] is not weight or not is_a(value.operands[1], "mul"):
        return None
    rate, outer, _ = value.operands
    steady, varying = sorted(outer.operands, key=lambda factor: REDUCED_AXES[0] in factor.free)
    is_outer = not rate.free and steady.free == {AXES[0]} and varying.free == {REDUCED_AXES[0]}
    return Fma()(rate * steady, varying, weight) if is_outer else None
