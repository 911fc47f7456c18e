"""Attention that stores no scores, and its gradient. A mask is a formula for one pair."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphc.ir.interpreter import Interpreter
from graphc.ir.node import Array, Node, Op, Type, require
from graphc.ir.printer import format_graph

_QUERIES_AT_ONCE = 128


@dataclass(frozen=True)
class Mask:
    """The `bias` and the `factor` of an `Attention`, as elementwise formulas of scalars.

    They read features, each a placeholder that stands for a number of the query or of the key.
    """

    bias: Node | None = None
    factor: Node | None = None
    by_query: tuple[Node, ...] = ()
    by_key: tuple[Node, ...] = ()

    @property
    def formulas(self) -> dict[str, Node]:
        return {name: x for name, x in (("bias", self.bias), ("factor", self.factor)) if x}

    def __repr__(self) -> str:
        return f"{{{'; '.join(filter(None, format_graph(self.formulas).splitlines()))}}}"


class _Block(NamedTuple):
    """Some queries of one segment, and the keys that they may see."""

    queries: slice
    keys: slice
    weights: Array
    """`[heads, queries, keys]`"""
    factor: Array | int


@dataclass(frozen=True)
class FusedAttention(Op):
    """`(q, k, v, *features)` of one example, or once batched, `(q, k, v, *features, segments)`.

    The first three are `[..., length, heads, width]`, and features `[..., length, heads or 1]`.
    Batched, they have flat rows, and each row of `segments` is the first row and the count of some
    queries, and those of their keys. Rows that lie in no segment count for nothing.
    """

    is_causal: bool
    mask: Mask
    lengths: tuple[int, int] | None
    """Of the queries and the keys, if all segments have the same and so fill the rows in order."""

    def infer(self, *operands: Node) -> Type:
        q, k, v, *_ = operands
        require(q.shape[-2:] == k.shape[-2:] and k.shape[:-1] == v.shape[:-1], "sizes differ")
        return Type(q.dtype, (*q.shape[:-1], v.shape[-1]))

    @property
    def is_by_key(self) -> list[bool]:
        """For each operand but `segments`: whether its rows are the keys'."""
        return [
            False,
            True,
            True,
            *[False] * len(self.mask.by_query),
            *[True] * len(self.mask.by_key),
        ]

    def evaluate(self, *operands: Array) -> Array:
        q, _, v, *_ = operands
        result = np.zeros((*q.shape[:2], v.shape[2]), q.dtype)
        for queries, keys, weights, factor in self.blocks(operands):
            _by_head(result)[:, queries] = (weights * factor) @ _by_head(v[keys])
        return result

    def pull_back(self, node: Node, cotangent: Node, position: int) -> Node | None:
        """No weight may reach a feature: see `passes/attention.py`."""
        return (
            AttentionGradient(self, position)(cotangent, *node.operands) if position < 3 else None
        )

    @cached_property
    def _formulas(self) -> Interpreter:
        return Interpreter(list(self.mask.formulas.values()))

    def blocks(self, operands: Sequence[Array]) -> Iterator[_Block]:
        (q, k, _, *features, segments), mask = operands, self.mask
        for top, height, left, width in segments.tolist():
            for start in range(0, height, _QUERIES_AT_ONCE):
                stop = min(start + _QUERIES_AT_ONCE, height)
                seen = min(width, stop) if self.is_causal else width
                queries, keys = slice(top + start, top + stop), slice(left, left + seen)
                given = {
                    leaf: x[queries].T[:, :, None] if leaf in mask.by_query else x[keys].T[:, None]
                    for leaf, x in zip(mask.by_query + mask.by_key, features, strict=True)
                }
                found = dict(zip(mask.formulas, self._formulas(given), strict=True))
                scores = _by_head(q[queries]) @ _flipped(_by_head(k[keys])) + found.get("bias", 0)
                if self.is_causal:
                    scores[:, np.arange(start, stop)[:, None] < np.arange(seen)] = -np.inf
                shares = np.exp(
                    scores - scores.max(2, keepdims=True, initial=np.finfo(q.dtype).min)
                )
                total = shares.sum(2, keepdims=True)
                yield _Block(queries, keys, shares / (total + (total == 0)), found.get("factor", 1))


@dataclass(frozen=True)
class AttentionGradient(Op):
    """`(cotangent, *operands)`: the cotangent of the `q`, `k` or `v` of `attention(*operands)`.

    It has no gradient of its own, so attention that is differentiated twice is never fused.
    """

    attention: FusedAttention
    position: int

    def infer(self, *operands: Node) -> Type:
        return operands[1 + self.position].type

    def evaluate(self, *operands: Array) -> Array:
        result = np.zeros(operands[1 + self.position].shape, operands[0].dtype)
        cotangent, q, k, v, total = map(_by_head, (*operands[:4], result))
        for queries, keys, weights, factor in self.attention.blocks(operands[1:]):
            if self.position == 2:
                total[:, keys] += _flipped(weights * factor) @ cotangent[:, queries]
                continue
            of_weights = cotangent[:, queries] @ _flipped(v[:, keys]) * factor
            of_scores = weights * (of_weights - (weights * of_weights).sum(2, keepdims=True))
            if self.position == 0:
                total[:, queries] = of_scores @ k[:, keys]
            else:
                total[:, keys] += _flipped(of_scores) @ q[:, queries]
        return result


def _by_head(rows: Array) -> Array:
    return rows.swapaxes(0, 1)


def _flipped(matrices: Array) -> Array:
    return matrices.swapaxes(1, 2)
