"""`einsum`, as a sequence of products of two operands."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from graphc.ir import arrays
from graphc.ir.indexed import take
from graphc.ir.leaves import iota
from graphc.ir.node import Dim, Node
from graphc.ops.arguments import listed
from graphc.tracing.blame import shape_error
from graphc.tracing.scopes import captured
from graphc.tracing.sizes import mismatch_remedy
from graphc.value import Value, ValueLike, apply, asarray, describe, promoted

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_RAGGED_LENGTH = 100
"""What the choice of an order takes a ragged axis to be."""


class _Factor(NamedTuple):
    """A label is a letter's code, or for an axis of `...` its negative place from the end."""

    node: Node
    labels: list[int]


def einsum(subscripts: str, *operands: ValueLike) -> Value:
    """A sum of products in Einstein's notation, as NumPy's. Any of the axes may be ragged.

    Several operands are multiplied in an order that keeps the intermediate results small.
    """
    given = [asarray(x) for x in operands]
    inputs, output = _parsed(subscripts, given)
    sizes: dict[int, Dim] = {}
    for x, labels in zip(given, inputs, strict=True):
        own: dict[int, Dim] = {}
        for label, size in zip(labels, x._node.shape, strict=True):
            known = own.get(label, size if sizes.get(label, 1) == 1 or size == 1 else sizes[label])
            if known != size:
                problem = f"cannot take the einsum {subscripts!r} of {listed(given)}"
                raise shape_error(problem, mismatch_remedy(known, size))
            own[label] = size
        sizes |= {label: size for label, size in own.items() if sizes.get(label, 1) == 1}

    def build(*nodes: Node) -> Node:
        factors = [_distinct(*pair, sizes) for pair in zip(nodes, inputs, strict=True)]
        node, labels = _product(factors, output, sizes)
        return arrays.transpose(node, [labels.index(label) for label in output])

    result = apply(build, *promoted(*operands, at_least="int64"))
    return result != 0 if all(x.dtype == bool for x in given) else result


def _parsed(subscripts: str, operands: Sequence[Value]) -> tuple[list[list[int]], list[int]]:
    """The labels of each operand's axes, and those of the result's."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    problem = f"cannot take the einsum {subscripts!r}"
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise shape_error(problem, 'Give a letter for each axis, as in "ij,jk->ik" or "...i,...i"')
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise shape_error(f"{problem} of {len(operands)} operands", f"It names {len(terms)}")

    def labels(term: str, unnamed: int) -> list[int]:
        head, dots, tail = term.partition("...")
        return [*map(ord, head), *range(-unnamed if dots else 0, 0), *map(ord, tail)]

    inputs = []
    for term, x in zip(terms, operands, strict=True):
        inputs.append(labels(term, x.ndim - len(term.replace("...", ""))))
        if len(inputs[-1]) != x.ndim:
            raise shape_error(
                f"{problem}: {term!r} does not fit {describe(x)}",
                "Give a letter for each axis of one example",
            )
    every = [label for own in inputs for label in own]
    if not arrow:
        return inputs, sorted({label for label in every if label < 0 or every.count(label) == 1})
    output = labels(right, -min([0, *every]))
    if len(set(output)) < len(output) or not set(output) <= set(every):
        raise shape_error(
            problem, "Each letter after `->` must stand there once, and before it too"
        )
    return inputs, output


def _distinct(x: Node, labels: list[int], sizes: dict[int, Dim]) -> _Factor:
    """Drop the axes that would be broadcast, and take the diagonal where a label repeats."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
    x = arrays.reshape(x, [sizes[label] for label in labels])
    while repeated := [label for label in labels if labels.count(label) > 1]:
        label = repeated[0]
        order = sorted(range(x.rank), key=lambda axis: labels[axis] != label)
        x = take(arrays.transpose(x, order), [captured(iota(sizes[label]))] * labels.count(label))
        labels = [label, *(other for other in labels if other != label)]
    return _Factor(x, labels)


def _summed(factor: _Factor, kept: Collection[int]) -> _Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    return _Factor(arrays.reduce(factor.node, "sum", axes), [x for x in factor.labels if x in kept])


def _product(factors: list[_Factor], output: list[int], sizes: dict[int, Dim]) -> _Factor:
    """Always multiplies the pair whose product frees the most memory."""

    def needed(*used: int) -> set[int]:
        return set(output).union(*(x.labels for i, x in enumerate(factors) if i not in used))

    def elements(labels: Collection[int]) -> int:
        dims = (sizes[label] for label in labels)
        return math.prod(dim if isinstance(dim, int) else _RAGGED_LENGTH for dim in dims)

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = (set(factors[i].labels) for i in pair)
        return elements((a | b) & needed(*pair)) - elements(a) - elements(b), elements(a | b)

    factors = [_summed(factor, needed(i)) for i, factor in enumerate(factors)]
    while len(factors) > 1:
        i, j = min(combinations(range(len(factors)), 2), key=cost)
        a, b, kept = factors[i], factors[j], needed(i, j)
        labels = [label for label in dict.fromkeys(a.labels + b.labels) if label in kept]
        factors[i] = _Factor(arrays.contract(*a, *b, labels), labels)
        del factors[j]
    return factors[0]
