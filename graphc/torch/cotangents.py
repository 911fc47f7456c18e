"""What the stages of a pipeline need in order to pass gradients from one to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import EllipsisType

import torch
from torch import Tensor

from graphc.ir.elementwise import is_a
from graphc.ir.graph import walk
from graphc.ir.loops import Final, Loop, Table, changes
from graphc.ir.node import Node, is_float
from graphc.torch.kernels import as_rows

_FEW_ELEMENTS = 4096
"""Up to here, `index_add_` spends most of its time on sorting the rows and waking threads."""


def active_nodes(results: Sequence[Node], leaves: Iterable[Node]) -> set[Node]:
    """The nodes on a differentiable path from `leaves` to `results`.

    No other may get a cotangent, not even of zero, which an infinite slope would turn into NaN.
    """
    increments = defaultdict(list)
    for node in walk(results):
        if isinstance(node.op, Loop):
            for table, increment in changes(node).items():
                increments[table].append(increment)

    def sources(node: Node) -> list[Node]:
        if not is_float(node.dtype) or is_a(node, "stop_gradient"):
            return []
        if isinstance(node.op, Final):
            return [node.op.table_of(node.operands[0])]
        if isinstance(node.op, Table):
            return [node.operands[1], *increments[node]] if node in increments else []
        return list(node.operands)

    useful, users = walk(results, sources), defaultdict(list)
    for node in useful:
        for source in sources(node):
            users[source].append(node)
    return set(walk(set(leaves).intersection(useful), users.__getitem__))


def add_rows(table: Tensor, index: Tensor | slice | EllipsisType, values: Tensor) -> None:
    """`table[index] += values`, in which rows may repeat."""
    if not isinstance(index, Tensor):
        table[index].add_(values)
    elif table.shape[0]:
        values, index = as_rows(values, index)
        if table.is_cpu and values.numel() <= _FEW_ELEMENTS:
            table.index_put_((index,), values, accumulate=True)
        else:
            table.index_add_(0, index, values)


class Cotangents:
    """Running sums. A few rows are added in place, so a round never costs a whole table."""

    def __init__(self) -> None:
        self._sums: dict[Node, Tensor] = {}
        self._private: set[Node] = set()
        """Those that nothing else refers to, and that may therefore be changed in place."""

    def add(self, node: Node, cotangent: Tensor) -> None:
        if node in self._private:
            self._sums[node].add_(cotangent)
        elif node in self._sums:
            self._sums[node] = self._sums[node] + cotangent
            self._private.add(node)
        else:
            self._sums[node] = cotangent

    def buffer(self, node: Node, like: Tensor) -> Tensor:
        """The sum so far, to be added to in place."""
        if node not in self._private:
            self._sums[node] = self.pop(node, like).clone(memory_format=torch.contiguous_format)
            self._private.add(node)
        return self._sums[node]

    def pop(self, node: Node, like: Tensor) -> Tensor:
        """The finished sum."""
        self._private.discard(node)
        return self._sums.pop(node) if node in self._sums else torch.zeros_like(like)
