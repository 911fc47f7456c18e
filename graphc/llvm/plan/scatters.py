"""Keeps a float32 table accurate when one step adds very many rows to it, as to an embedding's.

Each row of such a table is one running total, which a million equal terms would leave 1% off. So a
step with many lookups adds them in a float64 copy, of which it touches only the rows looked up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from graphc.ir.arrays import fixed_size
from graphc.ir.elementwise import cast, where
from graphc.ir.leaves import constant
from graphc.ir.node import Node
from graphc.ir.rows import MANY_TERMS
from graphc.llvm.plan.formulas import AXES, Load, axes_for, buffer_of, loads, times
from graphc.llvm.plan.statements import Kernel, Range, Statement, Store, expected_points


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
    if all(x.is_bounded for x in spans.values()) and expected_points(spans.values()) <= MANY_TERMS:
        return [kernel]
    varying = next((n for n, span in spans.items() if isinstance(span.stop, Node)), None)
    if varying is None:
        return _in_float64(kernel, expected_points(spans.values()))

    def only_if(condition: Node) -> Kernel:
        domain, span = list(kernel.domain), spans[varying]
        domain[varying] = span._replace(stop=where(condition, span.stop, 0))
        return replace(kernel, domain=tuple(domain))

    lookups = reduce(times, (span.stop for span in spans.values()), constant(1, "int64"))
    return [only_if(lookups <= MANY_TERMS), *_in_float64(only_if(lookups > MANY_TERMS))]


def _in_float64(kernel: Kernel, least_lookups: int = 0) -> list[Kernel]:
    """Tables with fewer rows than are looked up, as a graph's vertices are, are copied whole."""
    tables = [buffer_of(store.place) for store in kernel.stores if _adds_to_table(store)]
    shape = tables[0].shape
    is_whole = all(x.shape == shape for x in tables) and fixed_size(shape[:1]) < least_lookups
    copy_in, stores, copy_out = [], list(kernel.stores), []
    for number, store in enumerate(kernel.stores):
        if _adds_to_table(store):
            table = buffer_of(store.place)
            wide = Load(replace(table, name=f"wide_{table.name}", dtype="float64"))
            stores[number] = store._replace(
                place=wide(*store.place.operands), value=cast(store.value, "float64")
            )
            narrow = table[axes_for(shape)] if is_whole else store.place
            place = wide(*narrow.operands)
            copy_in.append(Store(place, cast(narrow, "float64"), collides=not is_whole))
            copy_out.append(Store(narrow, cast(place, "float32"), collides=not is_whole))
    whole = tuple(Range(0, size, fixed_size([size])) for size in shape if size != 1)
    before, after = (
        Kernel(whole if is_whole else kernel.domain, (), x) for x in (copy_in, copy_out)
    )
    return [before, replace(kernel, stores=stores), after]
