"""Plans fused attention: its tiles, and the plain buffers that its two passes work on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from graphc.ir.arrays import fixed_size
from graphc.ir.fused_attention import AttentionGradient, FusedAttention
from graphc.ir.leaves import numpy_dtype
from graphc.ir.node import DType, Node, Op, Shape, Type
from graphc.llvm.plan.cost import CHAINS
from graphc.llvm.plan.elements import Elements, Index
from graphc.llvm.plan.formulas import Buffer
from graphc.llvm.plan.fusion import Fuser
from graphc.llvm.plan.machine import LINE_BYTES, Machine
from graphc.llvm.plan.sizes import ROWS_PER_EXAMPLE, Sizes
from graphc.llvm.plan.statements import Routine, Store

_KEYS = 64
"""Of a tile. Their scores and the scores' cotangents take a quarter of L1."""
_SOFTMAX_CYCLES = 8
"""For a vector of scores."""


class AttentionTiles(NamedTuple):
    queries: int
    keys: int
    lanes: int
    """Of a register."""

    def rows(self, width: int) -> int:
        """Of a product's tile that is so many elements wide."""
        return max(CHAINS // -(-width // self.lanes), 4)


@dataclass(eq=False, kw_only=True)
class Attend(Routine):
    """A pass of attention, which threads may share. Its size is the count of segments.

    Forward, it takes the op's operands, and writes the result and its norms. Backward, it also
    takes the result, its cotangent and its norms, and writes the three gradients.
    """

    op: FusedAttention
    heads: int
    tiles: AttentionTiles
    pair_cycles: float
    cycles: int
    """At the expected sizes."""

    @property
    def is_backward(self) -> bool:
        return len(self.writes) == 3

    @property
    def segments(self) -> Buffer:
        return self.inputs[len(self.op.is_by_key)]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(self.inputs + self.writes))


class Scheduler(Protocol):
    elements: Elements
    fuser: Fuser
    machine: Machine
    sizes: Sizes

    def new_buffer(self, name: str, dtype: DType, shape: Shape) -> Buffer: ...

    def each(self, shape: Shape, store: Callable[[Index], Store]) -> None: ...


@dataclass(frozen=True)
class _Plain(Op):
    """`(x)`: the key of the buffer that passes read or write in place of `x`."""

    is_norms: bool = False
    """Whether it is instead each query's highest score in `x`, and the inverse of its total."""

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


def plan_attention(scheduler: Scheduler, node: Node, buffer: Buffer) -> None:
    """Fill `buffer`. One backward pass gives all three gradients, from what a forward one left."""
    op, known = node.op, scheduler.elements.buffers
    if isinstance(op, AttentionGradient):
        forward = op.attention(*node.operands[1:])
        _add_pass(scheduler, forward, [forward], [])
        results = [replace(op, position=i)(*node.operands) for i in range(3)]
        _add_pass(scheduler, forward, results, [forward, node.operands[0]])
    else:
        _add_pass(scheduler, node, [node], [])
    scheduler.each(node.shape, lambda i: Store(buffer[i], known[_Plain()(node)][i]))


def _add_pass(scheduler: Scheduler, attention: Node, results: list[Node], more: list[Node]) -> None:
    op, known = attention.op, scheduler.elements.buffers
    assert isinstance(op, FusedAttention)
    if _Plain()(results[0]) in known:
        return
    inputs = [_copied(scheduler, x) for x in (*attention.operands, *more)]
    writes = [_plain(scheduler, x, results[0].op.label) for x in results]
    if more:
        inputs.append(known[_Plain(is_norms=True)(attention)])
    else:
        norms = scheduler.new_buffer("norms", attention.dtype, (*attention.shape[:2], 2))
        writes.append(known.setdefault(_Plain(is_norms=True)(attention), norms))

    (rows, *sizes), depth = attention.shape, attention.operands[0].shape[2]
    heads, width, depth = (fixed_size([dim]) for dim in (*sizes, depth))
    tiles = _tiles(scheduler.machine, numpy_dtype(attention.dtype).itemsize)
    terms = 3 * depth + 2 * width if more else depth + width
    each = heads * (terms // 2 + _SOFTMAX_CYCLES) / tiles.lanes / (1 + op.is_causal)
    pairs = scheduler.sizes(rows) * (op.lengths[1] if op.lengths else ROWS_PER_EXAMPLE)
    name, count = results[0].op.label, scheduler.elements.size(attention.operands[-1].shape[0])
    scheduler.fuser.add(
        Attend(
            name,
            inputs,
            writes,
            [count],
            op=op,
            heads=heads,
            tiles=tiles,
            pair_cycles=each,
            cycles=int(each * pairs),
        )
    )


def _tiles(machine: Machine, element_bytes: int) -> AttentionTiles:
    """Four rows of a product's totals take half of the registers."""
    core = machine.core
    row_bytes = min(LINE_BYTES, core.vector_bytes * core.registers // 8)
    return AttentionTiles(row_bytes // element_bytes, _KEYS, core.vector_bytes // element_bytes)


def _plain(scheduler: Scheduler, x: Node, name: str) -> Buffer:
    """Row-major, with an odd count of heads, which spreads one head's rows over the whole cache."""
    shape = x.shape if x.rank < 3 else (x.shape[0], fixed_size(x.shape[1:2]) | 1, x.shape[2])
    buffer = scheduler.elements.buffers[_Plain()(x)] = scheduler.new_buffer(name, x.dtype, shape)
    return buffer


def _copied(scheduler: Scheduler, x: Node) -> Buffer:
    if (buffer := scheduler.elements.buffers.get(_Plain()(x))) is None:
        plain = buffer = _plain(scheduler, x, "plain")
        scheduler.each(x.shape, lambda i: Store(plain[i], scheduler.elements.at(x, i)))
    return buffer
