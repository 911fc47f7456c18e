"""Arithmetic on small matrices in memory, whose columns are counted now and rows at run time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphc.llvm.emit.builder import Count, Function, Local, Value
from graphc.llvm.emit.shuffles import power_of_two, transposed
from graphc.llvm.plan.attention import AttentionTiles

_RUN = 4
"""Columns that are transposed together."""


class Matrix(NamedTuple):
    start: Value
    kind: str
    columns: int
    row_step: int
    column_step: int = 1

    def at(self, row: Count, column: Count) -> Value:
        return self.start.at(row * self.row_step, self.kind).at(
            column * self.column_step, self.kind
        )

    def below(self, row: Count) -> Matrix:
        return self._replace(start=self.at(row, 0))

    @property
    def flipped(self) -> Matrix:
        """The transpose, to be read by element."""
        return self._replace(row_step=self.column_step, column_step=self.row_step)

    def element(self, row: Count, column: Count) -> Value:
        return self.at(row, column).load(self.kind)

    def run(self, row: Count, column: Count, count: int) -> Value:
        """Adjacent elements, and zeros to fill the vector."""
        return self.at(row, column).load(self.kind, count, power_of_two(count))

    def row(self, row: Count) -> Value:
        return self.run(row, 0, self.columns)

    def set_row(self, row: Count, vector: Value) -> None:
        self.at(row, 0).store(vector)

    def column(self, rows: Sequence[Count], column: int) -> Value:
        return self.start.fn.pack([self.element(row, column) for row in rows], len(rows))


class Matrices:
    """Writes the loops. Its vectors have a lane for each query of a tile."""

    def __init__(self, fn: Function, kind: str, tiles: AttentionTiles) -> None:
        self.fn, self.kind, self.tiles, self.width = fn, kind, tiles, tiles.queries

    def scratch(self, rows: int) -> Matrix:
        """With one vector a row."""
        return Matrix(
            self.fn.stack(self.kind, rows * self.width), self.kind, self.width, self.width
        )

    def _panels(self, columns: int, width: int) -> Iterator[tuple[Count, int]]:
        """Use with `for`: the first column and the count of each strip."""
        rest = columns % width
        for column in self.fn.range(0, columns - rest, width):
            yield column, width
        if rest:
            yield columns - rest, rest

    def transposed(self, x: Matrix, rows: Sequence[Count]) -> Matrix:
        """A copy with a lane for each of these rows."""
        copy = self.scratch(x.columns)
        for column, count in self._panels(x.columns, _RUN):
            runs = [x.at(row, column).load(x.kind, count, _RUN) for row in rows]
            for i, vector in enumerate(transposed(runs)[:count]):
                copy.set_row(column + i, vector)
        return copy

    def clear(self, x: Matrix, rows: Count) -> None:
        for row in self.fn.range(0, rows):
            for column, count in self._panels(x.columns, self.width):
                x.at(row, column).store(self.fn.constant(0, x.kind, count))

    def scale(self, x: Matrix, rows: Count, factors: Value) -> None:
        """Each row by its lane of `factors`."""
        spilled = self.scratch(1)
        spilled.set_row(0, factors)
        for row in self.fn.range(0, rows):
            for column, count in self._panels(x.columns, self.width):
                x.at(row, column).store(x.run(row, column, count) * spilled.element(0, row), count)

    def product(
        self, out: Matrix, rows: Value, a: Matrix, b: Matrix, depth: Count, *, add: bool = True
    ) -> None:
        """`out += a @ b`. A tile that passes the last row repeats it, and stores the same again."""
        fn = self.fn
        for column, count in self._panels(out.columns, self.width):
            width = power_of_two(count)
            height = self.tiles.rows(width)
            for top in fn.range(0, rows, height):
                tile = [(rows - 1).at_most(top + i) for i in range(height)]
                totals = [Local(fn.constant(0, self.kind, width)) for _ in tile]
                factors = [a.below(row) for row in tile]
                for step in fn.range(0, depth):
                    vector = b.run(step, column, count)
                    for factor, total in zip(factors, totals, strict=True):
                        total.set(vector.fma(factor.element(0, step), total.get()))
                sums = [
                    total.get() + out.run(row, column, count) if add else total.get()
                    for row, total in zip(tile, totals, strict=True)
                ]
                for row, vector in zip(tile, sums, strict=True):
                    out.at(row, column).store(vector, count)
