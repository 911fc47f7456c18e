"""The loops and branches that this thread is tracing, outermost first."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphc.ir.example import Capture, new_scope
from graphc.ir.leaves import Constant
from graphc.ir.node import Node
from graphc.limits import MAX_NESTING
from graphc.tracing.blame import trace_error


class Level(NamedTuple):
    scope: Node
    call: str
    """The public function that opened it."""
    counts: bool
    """Whether the scope's value numbers the steps of a loop."""


class _Stack(threading.local):
    levels: tuple[Level, ...] = ()


_stack = _Stack()


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise trace_error(
            f"control flow is nested deeper than the limit of {MAX_NESTING}",
            "Write recursion as `gx.fold` or `gx.while_loop`, and many cases as `gx.where`",
        )


@contextmanager
def region(call: str, *, counts: bool) -> Iterator[Node]:
    """Trace a body. What is computed meanwhile depends on the scope that this yields."""
    outer = _stack.levels
    check_nesting(len(outer) + 1)
    scope = new_scope()
    with reopened((*outer, Level(scope, call, counts))):
        yield scope


def open_levels() -> tuple[Level, ...]:
    return _stack.levels


@contextmanager
def reopened(levels: tuple[Level, ...]) -> Iterator[None]:
    """Trace inside these regions, in place of those that are open."""
    outer = _stack.levels
    try:
        _stack.levels = levels
        yield
    finally:
        _stack.levels = outer


def captured(node: Node, *, even_constant: bool = False) -> Node:
    """`node` as the innermost region sees it: captured once for each level that it crosses."""
    levels = _stack.levels
    if not node.free <= {level.scope for level in levels}:
        raise trace_error(
            "a value is used outside the loop or branch that computed it",
            "Return it from that function, and use what `scan`, `while_loop`, `cond` or `fold` "
            "returns",
        )
    if isinstance(node.op, Constant) and not even_constant:
        return node
    depth = max((i + 1 for i, level in enumerate(levels) if level.scope in node.free), default=0)
    for level in levels[depth:]:
        node = Capture()(level.scope, node)
    return node


def uncaptured(node: Node) -> Node:
    while isinstance(node.op, Capture):
        node = node.operands[1]
    return node


def loop_steps() -> list[Node]:
    """The step of each enclosing loop."""
    return [level.scope for level in _stack.levels if level.counts]


def require_top_level(what: str) -> None:
    if _stack.levels:
        raise trace_error(
            f"{what} cannot stand inside `{_stack.levels[-1].call}`",
            "Move it outside, and apply it to what that call returns",
        )
