"""Traces an optimizer's `init` and `update`, and moves what is the same for all elements out.

A step's scalars that follow from the rate and the count of steps, such as Adam's bias corrections,
become coefficients, which the host computes for a whole block at once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from graphc import ops, schedules
from graphc.driver.query import with_numbered_scopes
from graphc.errors import ShapeError, TraceError
from graphc.ir.arrays import filled_with, reshape
from graphc.ir.elementwise import Cast, Elementwise, cast, is_a
from graphc.ir.example import NOISE_KEY, TRAINING, Checked
from graphc.ir.graph import rewrite, substitute, walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import Constant, constant, placeholder
from graphc.ir.node import Array, Node, Type, is_float
from graphc.ir.program import placeholders
from graphc.learning.optimizers.base import Optimizer
from graphc.marks import Each
from graphc.model import Model
from graphc.passes import Batcher, specialize
from graphc.tracing.trees import leaves, leaves_like, rebuilt
from graphc.value import Value, asarray, describe, is_number, node_in

WEIGHT, GRADIENT, RATE, COUNT = "<weight>", "<gradient>", "<rate>", "<count>"
"""The names of a rule's placeholders. The others are the kinds of its moments, and its marks."""
Precision = Literal["float32", "float64"]


def mark_name(number: int) -> str:
    """Stands for one of an optimizer's `gx.each`."""
    return f"<each {number}>"


class Rule(NamedTuple):
    """What an optimizer does to a weight of one shape, in the IR of one example."""

    kinds: tuple[str, ...]
    """The names of the state's leaves, which are its moments."""
    first: tuple[Node, ...]
    """The moments before any step."""
    new: tuple[Node, ...]
    """The weight after a step, and then the moments."""

    def counters(self) -> Iterator[tuple[str, float]]:
        """The moments to which each step adds 1, with their first values."""
        for kind, first, new in zip(self.kinds, self.first, self.new[1:], strict=True):
            parts = {placeholder("variable", kind, *first.type), constant(1, first.dtype)}
            if not first.shape and is_a(new, "add") and {*new.operands} == parts:
                (start,) = specialize([first], "float64", True)
                if isinstance(start.op, Constant):
                    yield kind, start.op.array.item()


def trace_rule(optimizer: Optimizer, dtype: Precision, shape: tuple[int, ...]) -> Rule:
    model, numbers, name = Model(dtype, 0), itertools.count(), type(optimizer).__name__

    def given(role: Any, name: str, type_: Type) -> Value:
        return Value(placeholder(role, name, *type_), model)

    def marked(mark: Each) -> Value:
        return given("step", mark_name(next(numbers)), Type("float", ()))

    def node_of(leaf: Any) -> Node:
        node = node_in(asarray(leaf), model)
        return cast(node, "float") if is_float(node.dtype) else node

    twin, rate = optimizer._marked(marked), given("step", RATE, Type("float", ()))
    vars(twin).update(lr=rate)
    del twin.rates
    weight, gradient = (given("variable", x, Type("float", shape)) for x in (WEIGHT, GRADIENT))
    state = twin.init(weight)
    kinds, first = tuple(_kinds(rebuilt(state, itertools.count()))), leaves(state)

    def updated(types: Sequence[Type]) -> list[Node]:
        moments = (given("variable", *pair) for pair in zip(kinds, types, strict=True))
        result = twin.update(weight, gradient, rebuilt(state, moments), rate)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TraceError(f"`{name}.update` must return (weight, state), not {result!r}.")
        parts = leaves_like(state, result[1], f"the state that `{name}.update` returns")
        return list(with_numbered_scopes(list(map(node_of, [result[0], *parts]))))

    new = updated([node_of(x).type for x in first])
    for i, (leaf, node) in enumerate(zip(first, new[1:], strict=True)):
        if is_number(leaf) and node.type != node_of(leaf).type:  # 0 may stand for any zeros
            first[i] = ops.broadcast_to(ops.astype(leaf, node.dtype), node.shape)
    old = list(map(node_of, [weight, *first]))
    new, again = (updated([x.type for x in old[1:]]) for _ in range(2))
    _require_pure(name, [*old, *new], is_repeatable=new == again)
    for what, was, now in zip(["the weight", *map(repr, kinds)], old, new, strict=True):
        if was.type != now.type:
            raise ShapeError(
                f"`{name}.update` turns {what} from {describe(Value(was, model))} into "
                f"{describe(Value(now, model))}. A weight and its state keep their types."
            )
    return Rule(kinds, tuple(with_numbered_scopes(old[1:])), tuple(new))


def _kinds(tree: Any, path: str = "") -> Iterator[str]:
    """A name for each leaf. A file's keys end theirs with a colon."""
    if isinstance(tree, dict | tuple | list):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _kinds(part, f"{path}.{key}")
    elif tree is not None:
        yield path[1:].replace(":", "%3A") or "state"


def _require_pure(name: str, roots: Sequence[Node], *, is_repeatable: bool) -> None:
    if any(x is NOISE_KEY or isinstance(x.op, Checked) for x in walk(roots)):
        raise TraceError(
            f"`{name}` draws noise or computes an index, which only a model's examples can do. "
            "Draw noise in the model, and choose elements with `gx.where`."
        )
    if not is_repeatable:
        raise TraceError(
            f"`{name}.update` computes something else each time that it is called, but it is "
            "traced, and not called at each step. Keep what changes in the state, such as a count "
            "of steps, and not in an attribute."
        )


def lowered(roots: Sequence[Node], dtype: Precision) -> list[Node]:
    """Nodes of a rule, as a step computes them once for all of its examples."""
    roots, batcher = specialize(roots, dtype, True), Batcher(1, differentiable=False)
    return [
        reshape(batcher.rows(x), x.shape)
        if any(node.op.region for node in walk([x]))
        else batcher.shared(x)
        for x in roots
    ]


def hoisted(rule: Rule, counters: Collection[str], names: dict[Node, str]) -> list[Node]:
    """The rule's `new`, reading coefficients. Those that `names` lacks are added to it.

    `counters` are the moments that are known to follow the optimizer's count of steps.
    """
    count, starts = placeholder("step", COUNT, "int64"), dict(rule.counters())
    counted = {
        x: cast(count, x.dtype) + starts[kind]
        for kind, x in placeholders(rule.new, "variable").items()
        if kind in counters
    }
    on_host = {*placeholders([*rule.new, count], "step").values()} - {TRAINING}

    def coefficient(node: Node) -> Node:
        return placeholder("step", names.setdefault(node, f"coefficient {len(names)}"), node.dtype)

    def hoist(node: Node, operands: list[Node]) -> Node:
        inner = [x for x in operands if x.shape or not isinstance(x.op, Constant)]
        if inner and isinstance(node.op, Elementwise | Cast) and on_host.issuperset(inner):
            on_host.add(new := node.with_operands(operands))
            return new
        if is_a(node, "div") and operands[1] in on_host - {operands[0]}:  # a product is quicker
            left, right = operands
            return (coefficient(left) if left in on_host else left) * coefficient(1 / right)
        return node.with_operands([coefficient(x) if x in on_host else x for x in operands])

    found = rewrite(substitute(rule.new, counted), hoist)
    return [
        old if kind in counters else coefficient(new) if new in on_host else new
        for kind, old, new in zip([WEIGHT, *rule.kinds], rule.new, found, strict=True)
    ]


class HostProgram:
    """Computes coefficients, which `names` has by their nodes, for many steps at once."""

    def __init__(self, names: Mapping[Node, str]) -> None:
        self._names, roots = list(names.values()), specialize(list(names), "float64", True)
        found = {node: pair for node in walk(roots) if (pair := _bias_correction(node))}
        inputs = {x: placeholder("step", f"<correction {i}>", x.dtype) for i, x in enumerate(found)}
        self._corrections = {inputs[node]: pair for node, pair in found.items()}
        roots = substitute(roots, inputs)
        self._inputs, self._interpreter = placeholders(roots, "step"), Interpreter(roots)

    def __call__(self, counts: schedules.Counts, given: Mapping[str, Any]) -> dict[str, Array]:
        values = {self._inputs[name]: given[name] for name in self._inputs.keys() & given}
        for node, (base, offset) in self._corrections.items():
            least = counts.start if isinstance(counts, range) else counts.min()
            is_late = (least + offset) * math.log2(base) < -60  # from then on it rounds to 1
            values[node] = (
                np.ones(()) if is_late else 1 - schedules.geometric(counts, base**offset, base)
            )
        if COUNT in self._inputs:
            values[self._inputs[COUNT]] = schedules.as_array(counts)
        return dict(zip(self._names, self._interpreter(values), strict=True))


def _bias_correction(node: Node) -> tuple[float, float] | None:
    """The numbers in `1 - base ** (count + offset)`, which is slow to compute as it is written."""
    if is_a(node, "sub") and filled_with(node.operands[0]) == 1 and is_a(node.operands[1], "pow"):
        base, exponent = node.operands[1].operands
        number, offset = filled_with(base), _offset(exponent)
        if number is not None and 0 < number < 1 and offset is not None:
            return float(number), offset
    return None


def _offset(node: Node) -> float | None:
    """By how much it exceeds the count of steps, if that is a constant."""
    if isinstance(node.op, Cast) and is_float(node.dtype):
        return _offset(node.operands[0])
    for x, y in (node.operands, node.operands[::-1]) if is_a(node, "add") else ():
        if isinstance(y.op, Constant) and (offset := _offset(x)) is not None:
            return offset + float(y.op.array)
    return 0 if node is placeholder("step", COUNT, "int64") else None
