"""Tells the variables of a derivative from other values that happen to be equal.

Equal computations are one node, as the `h` and `c` that start an LSTM from `gx.zeros` are. But a
derivative is by one `Value`. Where that matters, `y` is traced again from an alias of it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.derivatives.lookalikes import require_no_lookalike
from graphc.ir.arrays import filled_with
from graphc.ir.derivatives import alias
from graphc.ir.example import Carry, Children, Named, new_scope
from graphc.ir.graph import captures, rewrite, substitute, walk
from graphc.ir.leaves import Constant
from graphc.ir.node import Node
from graphc.model import Model
from graphc.value import Value, derived, describe, node_in


def distinguished(y: Value, xs: Sequence[Value], model: Model | None) -> list[Node]:
    """The nodes of `y` and `xs`, such that `y` reads those of `xs` only where it read `xs`."""
    plain = [node_in(value, model) for value in (y, *xs)]
    scopes = {x: new_scope() for x in xs if not _is_source(x)}
    if not scopes:
        return plain
    by_node = {node_in(x, model): scope for x, scope in scopes.items()}
    retraced = _retraced([y, *xs], scopes, by_node, model)
    read = set(walk(retraced[:1]))
    for x, variable in zip(xs, retraced[1:], strict=True):
        if variable not in read and x._recipe:
            require_no_lookalike(plain[0], node_in(x, model), describe(x))
    # A loss's constants may be told apart later, by their uses.
    if retraced == _with_aliases(plain, by_node) and not any(map(_is_constant, by_node)):
        return plain
    return _with_own_scopes(retraced, set(walk(plain)))


def _is_source(x: Value) -> bool:
    """Whether it is an input, a weight or a state, which no other value can equal."""
    return x._recipe is None and x._model is not None and filled_with(x._node) is None


def _is_constant(node: Node) -> bool:
    return isinstance(node.op, Constant)


def _retraced(
    roots: Sequence[Value],
    scopes: Mapping[Value, Node],
    by_node: Mapping[Node, Node],
    model: Model | None,
) -> list[Node]:
    """Follow the recipes again, from an alias of each value that `scopes` has a scope for."""
    enclosing = roots[0]._node.free
    # In a value without a recipe, such as a loss's argument, a number is most likely another one.
    inside = {old: new for old, new in by_node.items() if old.shape or not _is_constant(old)}

    def sources(value: Value) -> Sequence[Value]:
        is_held = isinstance(value._node.op, Carry | Children) and value._node.free <= enclosing
        return value._recipe.sources if value._recipe and not is_held else ()

    new: dict[Value, Value] = {}
    for value in walk(roots, sources):
        given = [new[source] for source in sources(value)]
        old, new[value] = node_in(value, model), value
        if value._recipe and any(a is not b for a, b in zip(given, sources(value), strict=True)):
            new[value] = value._recipe.follow(given)
        elif not value._recipe and old not in by_node:
            (changed,) = _with_aliases([old], inside)
            new[value] = value if changed is old else Value(changed, model)
        if value in scopes:
            new[value] = _aliased(new[value], scopes[value])
    return [node_in(new[root], model) for root in roots]


def _aliased(value: Value, scope: Node) -> Value:
    return derived(lambda x: Value(alias(x._node, scope), x._model), value)


def _with_aliases(roots: Sequence[Node], scopes: Mapping[Node, Node]) -> list[Node]:
    """What is computed from an alias is a copy, and so loses its name."""

    def rule(node: Node, operands: list[Node]) -> Node:
        new = node.with_operands(operands)
        new = operands[0] if isinstance(node.op, Named) and new is not node else new
        return alias(new, scopes[node]) if node in scopes else new

    return rewrite(roots, rule)


def _with_own_scopes(roots: Sequence[Node], originals: set[Node]) -> list[Node]:
    """No copy of a region may share the original's scope."""

    def rule(node: Node, operands: list[Node]) -> Node:
        new = node.with_operands(operands)
        if not node.op.region or node in originals:
            return new
        return substitute([new], {x: x for x in captures(new)} | {operands[0]: new_scope()})[0]

    return rewrite(roots, rule)
