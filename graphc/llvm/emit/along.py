"""Running sums and sorts. Each sees its operand as rows, and works on each segment of them."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.llvm.emit.builder import KINDS, Count, Function, Local, Value
from graphc.llvm.plan.statements import Lines

_COLUMNS_AT_ONCE = 8
_HIGHEST = 2**63 - 1


def _segments(
    fn: Function, lines: Lines, positions: Value, count: Value
) -> Iterator[tuple[Value, Value]]:
    """Use with `for`: the first row of each segment, and its length."""
    rows, cursor = count * lines.rows, Local(fn.constant(0, "i64"))
    with fn.repeat() as go_on_if:
        start = cursor.get()
        go_on_if(start < rows)
        cursor.set(start + (lines.length or 1))
        if lines.length is None:
            with fn.repeat() as is_inside:
                row = cursor.get()
                position = positions.at(row.at_most(rows - 1), "i64").load("i64")
                is_inside((row < rows) & position.ne(0))
                cursor.set(row + 1)
        yield start, cursor.get() - start


def cumsum(
    fn: Function, lines: Lines, x: Value, positions: Value, sums: Value, count: Value
) -> None:
    kind = KINDS[lines.dtype]
    wide = "i64" if kind == "i64" else "double"
    rest = lines.columns % _COLUMNS_AT_ONCE

    def add_up(start: Value, length: Value, column: Count, width: int) -> None:
        total = Local(fn.constant(0, wide, width))
        for step in fn.range(0, length):
            place = (
                start + (length - 1 - step if lines.reverse else step)
            ) * lines.columns + column
            total.set(total.get() + x.at(place, kind).load(kind, width, width).to(wide))
            sums.at(place, kind).store(total.get().to(kind))

    for start, length in _segments(fn, lines, positions, count):
        for column in fn.range(0, lines.columns - rest, _COLUMNS_AT_ONCE):
            add_up(start, length, column, _COLUMNS_AT_ONCE)
        for column in fn.range(lines.columns - rest, lines.columns):
            add_up(start, length, column, 1)


def _key(x: Value, reverse: bool) -> Value:
    """An integer that sorts as `x` is to. Both zeros have one, and so have all NaNs."""
    if x.is_float:
        bits = (x.to("double") + 0.0).bitcast("i64")
        x = x.ne(x).select(_HIGHEST, bits ^ ((bits >> 63) & _HIGHEST))
    return ~x if reverse else x


def _pair(pairs: Value, number: Count) -> Value:
    """The address of a key, which its position follows."""
    return pairs.at(number * 2, "i64")


def _merge(
    fn: Function, source: Value, target: Value, start: Count, middle: Value, stop: Value
) -> None:
    """It has no branch on the keys, which would be guessed wrong half of the time."""
    left, right = Local(fn.constant(start, "i64")), Local(middle)
    for place in fn.range(start, stop):
        i, j = left.get(), right.get()
        is_less = _pair(source, j.at_most(stop - 1)).load("i64") < _pair(source, i).load("i64")
        from_right = (i >= middle) | ((j < stop) & is_less)
        _pair(target, place).store(_pair(source, from_right.select(j, i)).load("i64", 2, 2))
        left.set(i + (~from_right).to("i64"))
        right.set(j + from_right.to("i64"))


def argsort(
    fn: Function, lines: Lines, x: Value, positions: Value, order: Value, spare: Value, count: Value
) -> None:
    """A merge sort of pairs, back and forth between the halves of `spare`."""
    kind = KINDS[lines.dtype]
    for start, length in _segments(fn, lines, positions, count):
        for column in fn.range(0, lines.columns):
            first = start * lines.columns + column
            for i in fn.range(0, length):
                key = _key(x.at(first + i * lines.columns, kind).load(kind), lines.reverse)
                _pair(spare, i).store(fn.pack([key, fn.constant(i, "i64")], 2))
            half, sorted_rows = Local(fn.constant(0, "i64")), Local(fn.constant(1, "i64"))
            with fn.repeat() as go_on_if:
                run = sorted_rows.get()
                go_on_if(run < length)
                source, target = _pair(spare, half.get()), _pair(spare, length - half.get())
                for i in fn.range(0, length, run * 2):
                    middle, stop = ((run * n + i).at_most(length) for n in (1, 2))
                    _merge(fn, source, target, i, middle, stop)
                half.set(length - half.get())
                sorted_rows.set(run * 2)
            for i in fn.range(0, length):
                position = _pair(spare, half.get() + i).at(1, "i64").load("i64")
                order.at(first + i * lines.columns, "i64").store(position)
