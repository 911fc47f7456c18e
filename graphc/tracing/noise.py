"""Keys for random draws, made of integer ops so that every mode computes the same bits.

A draw is made before its composition is known, so it starts with a marker in place of its number.
The composition numbers the marker when they first meet. Numbers therefore depend on nothing but
the order in which that one composition was built.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphc.interrupts import WeakKeys
from graphc.ir.elementwise import bit_xor, shift_right
from graphc.ir.example import NOISE_KEY
from graphc.ir.graph import fresh_tag, walk
from graphc.ir.leaves import Constant, constant
from graphc.ir.node import Node, Op, Type
from graphc.model import Model
from graphc.tracing.scopes import captured, loop_steps

# SplitMix64's constants, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64


@dataclass(frozen=True)
class Unnumbered(Op):
    tag: int

    def infer(self, *operands: Node) -> Type:
        return Type("int64", ())


# By model, what each node became, or None if it holds no draw. It keeps numbering linear.
_numbered: WeakKeys[Model, WeakKeys[Node, Node | None]] = WeakKeys()


def numbered(root: Node, model: Model) -> Node:
    """`root`, with the numbers that its draws have in `model`."""
    if isinstance(root.op, Constant):
        return root
    known = _numbered.setdefault(model, WeakKeys())
    for node in walk([root], lambda node: () if node in known else node.operands):
        if node in known:
            continue
        if isinstance(node.op, Unnumbered):
            model.draws += 1
            new = constant(model.draws, "int64")
        else:
            new = node.with_operands([known[x] or x for x in node.operands])
        known.setdefault(node, None if new is node else new)
    return known[root] or root


def split(key: Node, counter: Node) -> Node:
    """Output number `counter` of the SplitMix64 generator that `key` seeds."""
    x = key + counter * _GOLDEN
    x = bit_xor(x, shift_right(x, 30)) * _FIRST
    x = bit_xor(x, shift_right(x, 27)) * _SECOND
    return bit_xor(x, shift_right(x, 31))


def fresh_key() -> Node:
    """64 random bits that differ for every call, every example and every step of open loops."""
    key = split(NOISE_KEY, Unnumbered(fresh_tag())())
    for step in loop_steps():
        key = split(captured(key), captured(step))
    return captured(key)
