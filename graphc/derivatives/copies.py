"""Finds the nameless copy of a node that a derivative makes when it traces `y` again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from graphc.errors import InputError
from graphc.ir.derivatives import Alias
from graphc.ir.example import Capture, Named, Result, Scope
from graphc.ir.graph import walk
from graphc.ir.node import Node


def require_no_copy(name: str, named: Node, roots: Iterable[Node], failure: str) -> None:
    """Raise if `roots` have such a copy, which whatever is done to the node would miss."""
    if _is_copied(named, roots):
        raise InputError(
            f"{failure}: a derivative in the model reads a copy of {name!r}, since its own "
            "variable is a constant or equals another value. Name that variable with "
            "`net.node` before you compute anything from it."
        )


def _is_copied(named: Node, roots: Iterable[Node]) -> bool:
    """Whether `roots` compute this node a second time, from an alias and without its name."""
    originals, nodes = walk([named]), walk(roots)
    forms: dict[Node, Hashable] = {}
    numbers: dict[Hashable, int] = {}
    aliased, marking = set[Node](), {named}
    for node in (*originals, *nodes):
        op, operands = node.op, node.operands
        if isinstance(op, Alias) or not aliased.isdisjoint(operands):
            aliased.add(node)
        is_alias = isinstance(op, Result) and isinstance(operands[0].op, Alias)
        if is_alias or isinstance(op, Alias | Named | Capture):
            forms[node] = forms[operands[-1]]
            if operands[-1] in marking:
                marking.add(node)
        else:  # a copy's regions have scopes of their own
            form = Scope if isinstance(op, Scope) else (op, *(forms[x] for x in operands))
            forms[node] = numbers.setdefault(form, len(numbers))
    return any(forms[x] == forms[named] for x in aliased.difference(originals, marking))
