"""Emits the passes of fused attention, which hold only one tile of scores at a time.

A tile has a row for each of some keys, and a lane for each of a block of queries, so the softmax
never sums across lanes. Forward, each query keeps its highest score so far and its total, and
rescales its result when the highest rises. Backward, the weights are computed again from those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from graphc.ir.arrays import fixed_size
from graphc.ir.elementwise import Cast
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant
from graphc.ir.node import Node
from graphc.llvm.emit.builder import KINDS, Count, Function, Local, Module, Value
from graphc.llvm.emit.elementwise import EMITTERS, cast
from graphc.llvm.emit.matrices import Matrices, Matrix
from graphc.llvm.emit.vector_math import exp_of_negative
from graphc.llvm.plan.attention import Attend
from graphc.llvm.plan.formulas import Buffer

_ROW_MULTIPLE = 4
"""Products are quickest on a multiple of so many rows."""


class _Segment(NamedTuple):
    top: Value
    queries: Value
    left: Value
    keys: Value


def _segments(table: Value, count: Count) -> Iterator[_Segment]:
    """Use with `for`."""
    for row in table.fn.range(0, count):
        yield _Segment(*(table.at(row * 4 + i, "i64").load("i64") for i in range(4)))


def attention_cycles(statement: Attend, table: Value, count: Count) -> Value:
    total = Local(table.fn.constant(0, "double"))
    for segment in _segments(table, count):
        total.set(total.get() + (segment.queries * segment.keys).to("double"))
    return (total.get() * statement.pair_cycles).to("i64")


def attention_function(module: Module, statement: Attend) -> str:
    """It takes the buffers, the count of segments, and a span of units.

    There is a unit for each head of each query, and one more. Only one thread adds to a row, and
    always in the same order.
    """
    buffers = statement.buffers
    fn = Function(module, ["ptr noalias"] * len(buffers) + ["i64"] * 3)
    pointers = dict(zip(buffers, fn.parameters, strict=False))
    count, begin, end = fn.parameters[-3:]
    for segment in _segments(pointers[statement.segments], count):
        first = segment.top * statement.heads
        with fn.when((first < end) & (first + segment.queries * statement.heads >= begin)):
            for number in fn.range(0, statement.heads):
                head, unit = (
                    _Head(fn, statement, pointers, segment, number),
                    first + segment.queries * number,
                )
                if statement.is_backward:
                    with fn.when((unit >= begin) & (unit < end)):
                        head.backward()
                    continue
                for start, stop in head.blocks():
                    with fn.when((unit + start >= begin) & (unit + start < end)):
                        head.forward(start, stop)
    return module.define(fn, "attention")


class _Block(NamedTuple):
    """Some queries. Lanes past the last one repeat it."""

    start: Value
    size: Value
    rows: list[Value]
    features: dict[Node, Value]


class _Head:
    """One head of one segment."""

    def __init__(
        self,
        fn: Function,
        statement: Attend,
        pointers: dict[Buffer, Value],
        segment: _Segment,
        head: Count,
    ) -> None:
        def matrix(buffer: Buffer, is_by_key: bool) -> Matrix:
            kind, columns = KINDS[buffer.dtype], fixed_size(buffer.shape[2:])
            step, row = fixed_size(buffer.shape[1:]), segment.left if is_by_key else segment.top
            offset = row * step + (head * columns if buffer.shape[1] != 1 else 0)
            return Matrix(pointers[buffer].at(offset, kind), kind, columns, step)

        self.fn, self.op, self.segment, self.tiles = fn, statement.op, segment, statement.tiles
        sides, mask = self.op.is_by_key, self.op.mask
        self.q, self.k, self.v, *features = map(matrix, statement.inputs, sides)
        self.features = dict(zip(mask.by_query + mask.by_key, features, strict=True))
        self.saved = [matrix(x, False) for x in statement.inputs[len(sides) + 1 :]]
        self.results = list(
            map(matrix, statement.writes, sides if statement.is_backward else [False] * 2)
        )
        self.kind, self.width = self.q.kind, self.tiles.queries
        self.math = Matrices(fn, self.kind, self.tiles)
        self.scores = self.math.scratch(self.tiles.keys)

    def blocks(self) -> Iterator[tuple[Value, Value]]:
        """Use with `for`. The short block comes first, where causality leaves it few keys."""
        queries = self.segment.queries
        for start in self.fn.range(-(-queries & (self.width - _ROW_MULTIPLE)), queries, self.width):
            first = self.fn.constant(start, "i64")
            yield first.at_least(0), (first + self.width).at_most(queries)

    def _block(self, start: Value, stop: Value) -> _Block:
        rows = [(start + lane).at_most(stop - 1) for lane in range(self.width)]
        features = {x: self.features[x].column(rows, 0) for x in self.op.mask.by_query}
        return _Block(start, stop - start, rows, features)

    def _key_tiles(self, block: _Block, queries: Matrix) -> Iterator[tuple[Count, Value]]:
        """Use with `for`: makes the scores of each tile that is seen, and gives its keys."""
        fn, scores, keys = self.fn, self.scores, self.segment.keys
        keys = keys.at_most(block.start + block.size) if self.op.is_causal else keys
        for first in fn.range(0, keys, self.tiles.keys):
            count = (keys - first).at_most(self.tiles.keys)
            with self._if_seen(block, first, count):
                self.math.product(
                    scores,
                    count,
                    self.k.below(first),
                    queries,
                    self.k.columns,
                    add=bool(self.op.mask.bias),
                )
                if self.op.is_causal:
                    lanes = fn.vector(range(self.width), "i32")
                    for key in fn.range((block.start + 1 - first).at_least(0), count):
                        is_later = lanes < (first + key - block.start).to("i32")
                        scores.set_row(key, is_later.select(-math.inf, scores.row(key)))
                yield first, count

    @contextmanager
    def _if_seen(self, block: _Block, first: Count, count: Value) -> Iterator[None]:
        """Start the scores at their bias, and skip a tile that it hides altogether."""
        if self.op.mask.bias is None:
            yield
            return
        is_seen = Local(self.fn.constant(0, "i1"))
        for key in self.fn.range(0, count):
            bias = self._formula(self.op.mask.bias, block, first + key).splat(self.width)
            self.scores.set_row(key, bias)
            is_seen.set(is_seen.get() | bias.ne(-math.inf).any())
        with self.fn.when(is_seen.get()):
            yield

    def _formula(self, formula: Node, block: _Block, key: Count) -> Value:
        found = dict(block.features)
        for node in walk([formula]):
            op, operands = node.op, [found[x] for x in node.operands]
            if node in self.op.mask.by_key:
                found[node] = self.features[node].element(key, 0)
            elif isinstance(op, Constant):
                found[node] = self.fn.constant(op.array.item(), KINDS[node.dtype])
            elif isinstance(op, Cast):
                found[node] = cast(operands[0], KINDS[node.dtype])
            elif operands:
                found[node] = EMITTERS[op.label](*operands)
        return found[formula]

    def _dropped(self, x: Value, block: _Block, key: Count) -> Value:
        factor = self.op.mask.factor
        return x if factor is None else x * self._formula(factor, block, key)

    def forward(self, start: Value, stop: Value) -> None:
        fn, scores, block = self.fn, self.scores, self._block(start, stop)
        mixed, norms = (x.below(start) for x in self.results)
        lowest = float(np.finfo("float32" if self.kind == "float" else "float64").min)
        peak, total = (Local(fn.constant(x, self.kind, self.width)) for x in (lowest, 0))
        self.math.clear(mixed, block.size)
        for first, count in self._key_tiles(block, self.math.transposed(self.q, block.rows)):
            before, added = peak.get(), Local(fn.constant(0, self.kind, self.width))
            for key in fn.range(0, count):
                peak.set(peak.get().at_least(scores.row(key)))
            for key in fn.range(0, count):
                shares = exp_of_negative(scores.row(key) - peak.get())
                added.set(added.get() + shares)
                scores.set_row(key, self._dropped(shares, block, first + key))
            with fn.when(fn.constant(first, "i64") > 0):
                shrinking = exp_of_negative(before - peak.get())
                total.set(total.get() * shrinking)
                self.math.scale(mixed, block.size, shrinking)
            total.set(total.get() + added.get())
            self.math.product(mixed, block.size, scores.flipped, self.v.below(first), count)
        inverse = 1 / total.get().eq(0).select(1, total.get())
        self.math.scale(mixed, block.size, inverse)
        for column, vector in enumerate([peak.get(), inverse]):
            scores.set_row(column, vector)
        for row in fn.range(0, block.size):
            norms.set_row(row, fn.pack([scores.element(i, row) for i in range(2)], 2))

    def backward(self) -> None:
        fn, product, weights = self.fn, self.math.product, self.scores
        (mixed, cotangent, norms), (of_q, of_k, of_v) = self.saved, self.results
        self.math.clear(of_q, self.segment.queries)
        for result in of_k, of_v:
            self.math.clear(result, self.segment.keys)
        slopes = self.math.scratch(self.tiles.keys)
        for start, stop in self.blocks():
            block = self._block(start, stop)
            queries, pulls, results = (
                self.math.transposed(x, block.rows) for x in (self.q, cotangent, mixed)
            )
            peak, inverse = (norms.column(block.rows, i) for i in range(2))
            mean = Local(fn.constant(0, self.kind, self.width))  # of the weights' cotangents
            for row in fn.range(0, mixed.columns):
                mean.set(results.row(row).fma(pulls.row(row), mean.get()))
            for first, count in self._key_tiles(block, queries):
                product(slopes, count, self.v.below(first), pulls, mixed.columns, add=False)
                for key in fn.range(0, count):
                    weight = exp_of_negative(weights.row(key) - peak) * inverse
                    slope = self._dropped(slopes.row(key), block, first + key)
                    slopes.set_row(key, weight * (slope - mean.get()))
                    weights.set_row(key, self._dropped(weight, block, first + key))
                product(of_v.below(first), count, weights, cotangent.below(start), block.size)
                product(of_k.below(first), count, slopes, self.q.below(start), block.size)
                product(of_q.below(start), block.size, slopes.flipped, self.k.below(first), count)
