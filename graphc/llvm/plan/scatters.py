"""Keeps a float32 table accurate when one step adds very many rows to it, as to an embedding's.

Each row of such a table is one running total, which a million equal terms would leave 1% off. So a
step with many lookups adds them in a float64 copy, of which it touches only the rows looked up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from graphc.ir.elementwise import cast, where
from graphc.ir.leaves import constant
from graphc.ir.node import Node
from graphc.llvm.plan.formulas import AXES, Load, buffer_of, loads, times
from graphc.llvm.plan.statements import Kernel, Statement, Store, expected_points

_MANY = 4096
"""Lookups. So many equal terms are off by 4e-5 in float32. Float64 takes twice as long."""


def widen_scatters(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        if isinstance(statement, Kernel) and any(map(_adds_to_table, statement.stores)):
            yield from _by_lookups(statement)
        else:
            yield statement


def _adds_to_table(store: Store) -> bool:
    is_table = store.place.dtype == "float32" and not buffer_of(store.place).rows
    return is_table and store.collides and store.combine == "sum"


def _by_lookups(kernel: Kernel) -> list[Kernel]:
    """The kernel for few lookups and those for many. If the run decides, one side gets no rows."""
    indices = loads(x.place.operands[0] for x in kernel.stores if _adds_to_table(x))
    axes = {axis for index in indices for axis in index.free}
    spans = {n: span for n, span in enumerate(kernel.domain) if AXES[n] in axes}
    if all(x.is_bounded for x in spans.values()) and expected_points(spans.values()) <= _MANY:
        return [kernel]
    varying = next((n for n, span in spans.items() if isinstance(span.stop, Node)), None)
    if varying is None:
        return _in_float64(kernel)

    def only_if(condition: Node) -> Kernel:
        domain, span = list(kernel.domain), spans[varying]
        domain[varying] = span._replace(stop=where(condition, span.stop, 0))
        return replace(kernel, domain=tuple(domain))

    lookups = reduce(times, (span.stop for span in spans.values()), constant(1, "int64"))
    return [only_if(lookups <= _MANY), *_in_float64(only_if(lookups > _MANY))]


def _in_float64(kernel: Kernel) -> list[Kernel]:
    copy_in, stores, copy_out = [], list(kernel.stores), []
    for number, store in enumerate(kernel.stores):
        if _adds_to_table(store):
            table = buffer_of(store.place)
            wide = Load(replace(table, name=f"wide_{table.name}", dtype="float64"))
            place = wide(*store.place.operands)
            copy_in.append(Store(place, cast(store.place, "float64"), collides=True))
            stores[number] = store._replace(place=place, value=cast(store.value, "float64"))
            copy_out.append(Store(store.place, cast(place, "float32"), collides=True))
    before, after = (Kernel(kernel.domain, (), copies) for copies in (copy_in, copy_out))
    return [before, replace(kernel, stores=stores), after]
