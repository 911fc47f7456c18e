"""The index computations that are sequential by nature. Each takes its buffers, then its sizes."""

from __future__ import annotations

from collections.abc import Callable

from graphc.llvm.emit.along import argsort, cumsum
from graphc.llvm.emit.builder import Count, Function, Local, Number, Value


def _get(array: Value, index: Count) -> Value:
    return array.at(index, "i64").load("i64")


def _set(array: Value, index: Count, value: Number) -> None:
    array.at(index, "i64").store(array.fn.constant(value, "i64"))


def _offsets(fn: Function, lengths: Value, offsets: Value, count: Value) -> None:
    total = Local(fn.constant(0, "i64"))
    for i in fn.range(0, count):
        _set(offsets, i, total.get())
        total.set(total.get() + _get(lengths, i))
    _set(offsets, count, total.get())


def _owners(fn: Function, offsets: Value, owners: Value, edges: Value) -> None:
    for segment in fn.range(0, edges - 1):
        for row in fn.range(_get(offsets, segment), _get(offsets, segment + 1)):
            _set(owners, row, segment)


def _ranks(
    fn: Function,
    keys: Value,
    bounds: Value,
    ranks: Value,
    cursors: Value,
    count: Value,
    edges: Value,
) -> None:
    for key in fn.range(0, edges):
        _set(cursors, key, _get(bounds, key))
    for row in fn.range(0, count):
        key = _get(keys, row)
        rank = _get(cursors, key)
        _set(ranks, row, rank)
        _set(cursors, key, rank + 1)


def _inverse(fn: Function, permutation: Value, inverse: Value, count: Value) -> None:
    for row in fn.range(0, count):
        _set(inverse, _get(permutation, row), row)


def _depths(fn: Function, children: Value, depths: Value, count: Value, arity: Value) -> None:
    for row in fn.range(0, count):
        depth = Local(fn.constant(0, "i64"))
        for k in fn.range(0, arity):
            child = _get(children, row * arity + k)
            with fn.when(child >= 0):
                depth.set(depth.get().at_least(_get(depths, child) + 1))
        _set(depths, row, depth.get())


def _compact(fn: Function, keep: Value, live: Value, remaining: Value) -> None:
    kept = Local(fn.constant(0, "i64"))
    for i in fn.range(0, _get(remaining, 0)):
        _set(live, kept.get(), _get(live, i))
        kept.set(kept.get() + keep.at(i).load("i1").to("i64"))
    _set(remaining, 0, kept.get())


ROUTINES: dict[str, Callable[..., None]] = {
    "offsets": _offsets,
    "owners": _owners,
    "ranks": _ranks,
    "inverse": _inverse,
    "depths": _depths,
    "compact": _compact,
    "cumsum": cumsum,
    "argsort": argsort,
}
