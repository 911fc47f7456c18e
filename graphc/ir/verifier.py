"""Checks of whole graphs. Each node's own type rule already ran when it was built."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import example
from graphc.ir.graph import walk
from graphc.ir.indexed import Put, Take
from graphc.ir.leaves import Placeholder
from graphc.ir.loops import Final, Iterate, Loop, Table
from graphc.ir.node import Node, require
from graphc.ir.program import Program
from graphc.ir.rows import Gather

_PER_EXAMPLE = (
    example.Named,
    example.Checked,
    example.Pool,
    example.Scope,
    example.Capture,
    example.Carry,
    example.Children,
    example.Control,
    example.Result,
    Take,
    Put,
)


def verify_graph(roots: Sequence[Node]) -> None:
    """Raise `IRError` unless the graph is closed and a name means one placeholder."""
    require(not any(root.free for root in roots), "a value escapes from its region")
    named: dict[tuple[str, str], Node] = {}
    for node in walk(roots):
        if isinstance(node.op, Placeholder):
            first = named.setdefault((node.op.role, node.op.name), node)
            require(first is node, f"two placeholders are called {node.op.name!r}")
        if any(operand.op.region for operand in node.operands):
            require(isinstance(node.op, example.Result | Final), "a region is used as a value")


def verify_program(program: Program) -> None:
    """Raise `IRError` unless a backend can run the program."""
    verify_graph([*program.roots, *program.updates])
    require(program.halt is None or program.halt.type == ("bool", ()), "halt is a boolean scalar")
    for variable, value in program.updates.items():
        require(variable.type == value.type, f"the update of {variable.op} changes its type")
    for node in walk(program.roots):
        require(not isinstance(node.op, _PER_EXAMPLE), f"{node.op.label} was not batched")
        require(node.dtype != "float", "a float has no precision")
        if any(isinstance(operand.op, Table) for operand in node.operands):
            require(isinstance(node.op, Gather | Loop | Iterate), "a table is read whole")
