"""Reverse-mode differentiation of the batched IR.

Assumes that only a `Loop` is differentiated, never an `Iterate`. Guarantees a graph without
`Gradient` and `stop_gradient`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from graphc.ir.arrays import filled_with, full, sum_to
from graphc.ir.elementwise import COMPARISONS, is_a
from graphc.ir.graph import dependencies, fresh_tag, rewrite, schedule, substitute, walk
from graphc.ir.leaves import Placeholder
from graphc.ir.loops import Final, Loop, Round, changes, final, loop, table, terms
from graphc.ir.node import Node, is_float, require
from graphc.ir.program import Gradient
from graphc.ir.rows import Scatter, Window, gather

Rule = Callable[[Node, Node, int], Node | None]
"""From a node and its cotangent to that of the operand at a position."""


def own_rule(node: Node, cotangent: Node, position: int) -> Node | None:
    return node.op.pull_back(node, cotangent, position)


def differentiate(roots: Sequence[Node]) -> list[Node]:
    wanted: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(roots):
        if isinstance(node.op, Gradient):
            wanted[node.operands[0]].append(node.operands[1])
    gradients: dict[Node, Node] = {}
    for loss, variables in wanted.items():
        found = pull_back([(loss, full((), 1, loss.dtype))], variables)
        gradients |= {Gradient()(loss, x): slope for x, slope in zip(variables, found, strict=True)}
    return rewrite(
        substitute(roots, gradients),
        lambda node, new: new[0] if is_a(node, "stop_gradient") else node.with_operands(new),
    )


def pull_back(
    seeds: Iterable[tuple[Node, Node]], leaves: Sequence[Node], rule: Rule = own_rule
) -> list[Node]:
    """The cotangents of some placeholders, given those of some results.

    Each `stop_gradient` stays, so what this returns can be differentiated again.
    """
    found = _backward(seeds, None, set(leaves), rule)
    return [found.get(leaf) or _zeros_like(leaf) for leaf in leaves]


def reached(loss: Node) -> set[Node]:
    """The variables that a gradient flows to, even one that turns out to be zero."""
    nodes = upstream([loss])
    return {n for n in nodes if isinstance(n.op, Placeholder) and n.op.role == "variable"}


def upstream(results: Sequence[Node], binder: Node | None = None) -> set[Node]:
    """Where cotangents of `results` flow to: anywhere, or up to the edge of `binder`'s loop."""
    increments: dict[Node, Node] = {}

    def sources(node: Node) -> Sequence[Node]:
        if binder is not None and binder not in node.free and node not in results:
            return ()
        if isinstance(node.op, Final):
            region = node.operands[0]
            increments.update(changes(region))
            return [node.op.table_of(region)]
        if is_a(node, "stop_gradient"):
            return ()
        extra = [increments[node]] if node in increments else []
        return [source for source in (*node.operands, *extra) if is_float(source.dtype)]

    return set(walk(results, sources))


def _zeros_like(node: Node) -> Node:
    return full(node.shape, 0, node.dtype)


def _may_tie(node: Node) -> bool:
    """Whether it compares two computed floats, as the gradient of a maximum does."""
    is_comparison = any(is_a(node, name) for name in COMPARISONS)
    return is_comparison and all(
        is_float(x.dtype) and filled_with(x) is None for x in node.operands
    )


def _backward(
    seeds: Iterable[tuple[Node, Node]], binder: Node | None, active: set[Node], rule: Rule
) -> dict[Node, Node]:
    """The cotangents of the `active` values that the top level, or a loop's body, starts from."""
    seeds = list(seeds)
    steps = schedule([node for node, _ in seeds], binder)
    for node in steps:
        passes_gradients = is_float(node.dtype) and not is_a(node, "stop_gradient")
        if (passes_gradients or isinstance(node.op, Loop)) and active & set(dependencies(node)):
            active.add(node)

    cotangents: dict[Node, list[Node]] = defaultdict(list)
    of_tables: dict[Node, dict[Node, Node]] = defaultdict(dict)

    def send(node: Node, cotangent: Node | None) -> None:
        if cotangent is not None and node in active:
            cotangents[node].append(sum_to(cotangent, node.shape))

    for node, cotangent in seeds:
        send(node, cotangent)
    for node in reversed(steps):
        if node in of_tables:
            for source, cotangent in _backward_loop(node, of_tables.pop(node), active, rule):
                send(source, cotangent)
        elif node not in cotangents or isinstance(node.op, Placeholder):
            continue
        elif isinstance(node.op, Final):
            region = node.operands[0]
            of_tables[region][node.op.table_of(region)] = _total(cotangents.pop(node))
        else:
            cotangent = _total(cotangents.pop(node))
            for position, operand in enumerate(node.operands):
                if operand in active:
                    send(operand, rule(node, cotangent, position))
    return {node: _total(received) for node, received in cotangents.items()}


def _total(addends: Sequence[Node]) -> Node:
    """Pairwise. In a chain, each slice's cotangent would be joined to all those before it."""
    half = (len(addends) + 1) // 2
    return _total(addends[:half]) + _total(addends[half:]) if len(addends) > 1 else addends[0]


def _seeds(increment: Node, adjoint: Node) -> Iterable[tuple[Node, Node]]:
    """Only the rows that were written: two tables with one increment must not be added whole.

    A term of any other kind goes to a table that no round reads, whose adjoint never changes.
    """
    for term in terms(increment):
        if term.op == Scatter("sum"):
            yield term.operands[0], gather(adjoint, term.operands[1])
        else:
            yield term, adjoint.operands[1]


def _backward_loop(
    forward: Node, of_tables: dict[Node, Node], active: set[Node], rule: Rule
) -> list[tuple[Node, Node]]:
    """Run the rounds in the opposite order, each recomputing its body from the final tables."""
    old_round = forward.operands[0]
    assert isinstance(old_round.op, Round)
    round_ = Round(fresh_tag(), not old_round.op.reverse)(*old_round.operands)
    finals = {stored: final(forward, stored) for stored in changes(forward)}
    # No other table gets a cotangent, not even of zero, which an infinite slope would make NaN.
    reaching = upstream([finals[stored] for stored in of_tables], old_round)
    floats = [stored for stored in finals if stored in reaching]
    replayed = substitute([changes(forward)[t] for t in floats], {old_round: round_, **finals})

    adjoints = [table(round_, of_tables.get(t) or _zeros_like(t)) for t in floats]
    inner_active = active | {finals[stored] for stored in floats}
    seeds = [seed for pair in zip(replayed, adjoints, strict=True) for seed in _seeds(*pair)]
    found = _backward(seeds, round_, inner_active, rule)
    for stored, increment in zip(floats, replayed, strict=True):
        whole = inner_active.intersection(x for x in terms(increment) if x.op != Scatter("sum"))
        require(not whole or finals[stored] not in found, "a table that is read is added to whole")
    increments = {
        adjoint: found.pop(finals[stored], _zeros_like(stored))
        for stored, adjoint in zip(floats, adjoints, strict=True)
    }
    sums = {captured: table(round_, _zeros_like(captured)) for captured in found}
    increments |= {sums[captured]: increment for captured, increment in found.items()}

    # A value that the forward loop stored as it was is read back instead of recomputed.
    # Not so if it is compared: what it ties with may be recomputed, and then rounded differently.
    compared = set(walk(filter(_may_tie, schedule(increments.values(), round_))))
    saved = {
        write.operands[0]: gather(finals[stored], write.operands[1])
        for stored, write in zip(floats, replayed, strict=True)
        if isinstance(write.op, Scatter)
        and isinstance(write.operands[1].op, Window)
        and filled_with(stored.operands[1]) == 0
        and write.operands[0] not in compared
    }
    values = substitute(list(increments.values()), saved)
    backward = loop(round_, dict(zip(increments, values, strict=True)))
    initials = {t: stored.operands[1] for stored, t in zip(floats, adjoints, strict=True)}
    sources = initials | {total: captured for captured, total in sums.items()}
    return [(source, final(backward, stored)) for stored, source in sources.items()]
