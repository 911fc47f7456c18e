"""Finds the elements of the user's data that fail a check in the graph, and words the error."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphc.data.dataset import Dataset, Field
from graphc.ir import example
from graphc.ir.arrays import (
    Broadcast,
    Concat,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    full,
    reduce,
    reshape,
)
from graphc.ir.elementwise import Cast, Elementwise, is_a, maximum, where
from graphc.ir.graph import walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import (
    EXAMPLES,
    Constant,
    Placeholder,
    as_node,
    axis_size,
    constant,
    iota,
    placeholder,
)
from graphc.ir.node import Array, Node, is_float
from graphc.ir.program import placeholders
from graphc.ir.rows import Gather
from graphc.nn.domains import domain_of
from graphc.nn.losses import LABEL_CHECK
from graphc.passes import Batcher
from graphc.passes.batch_control import CHILD_CHECK
from graphc.ragged import Ragged

SELECTIONS = Slice | Reshape | Transpose | Broadcast | Gather | example.Capture
_NOT_FROM_DATA = example.Carry | example.Children | example.Pool | example.Result
_RANKS = "ranks of "
_UNLABELLED = (
    " Classes count from 0. For a label that marks padding, pass a loss such as "
    "`partial(gx.nn.losses.cross_entropy, ignore_index=-100)`."
)


def describe_failure(check: example.Checked, number: int, evidence: str = "") -> str:
    if domain := domain_of(check):
        return f"example {number}: {domain.rule}.{evidence} {domain.remedy}."
    remedy = _UNLABELLED if check == LABEL_CHECK else ""
    return f"example {number}: {check.what} is out of range.{evidence}{remedy}"


class Element(NamedTuple):
    """One number of one example."""

    field: Field
    place: tuple[int, ...]
    value: Array

    def __str__(self) -> str:
        where, (row, *rest) = "", self.place or (0,)
        if self.field.axis != EXAMPLES:
            where = f" in row {row}" + (f", at {rest}" if rest else "")
        elif np.prod(self.field.shape) > 1:
            where = f" at {list(self.place)}"
        return f"{self.field.label} holds {'NaN' if np.isnan(self.value) else self.value!s}{where}"


class Check:
    """A `Checked` node, or a `Fold`'s check of its children, among specialized per-example nodes.

    `regions` are all the loops and branches of the graph, inner ones first.
    """

    def __init__(self, node: Node, regions: Sequence[Node]) -> None:
        self.node, self._regions = node, regions
        self.valid: range | None = None
        """The indices that pass, if they are the same for all examples."""
        if isinstance(node.op, example.Checked):
            self.op, (self.index, limit) = node.op, node.operands
            self._fails = (self.index >= limit) | (self.index < (-limit if self.op.wrap else 0))
            if isinstance(limit.op, Constant) and not domain_of(self.op):
                self.valid = range(-int(limit.op.array) * self.op.wrap, int(limit.op.array))
        else:
            self.op, self.index = CHILD_CHECK, node.operands[1]
            rows = self.index.shape[0]
            self._fails = (self.index < -1) | (self.index >= reshape(iota(rows), [rows, 1]))

    @cached_property
    def columns(self) -> dict[str, Node]:
        """Those that decide the check. None do, unless data alone decides it."""
        return placeholders([self.index], "data") if is_from_data(self._fails) else {}

    def failures(self, data: Dataset, examples: slice) -> dict[str, Array]:
        """By column and example: -1 for a pass, else the rank of the first element at fault.

        Ranks count down to 1 over the examples' elements, and 0 blames none. A branch is taken to
        be entered unless data alone decides against it.
        """
        interpreter, reads, sizes = self._search
        rows = {axis: data.rows_in(axis, examples) for axis in (EXAMPLES, *data.offsets)}
        given = {size: np.array(rows[a].stop - rows[a].start) for a, size in sizes.items()}
        for name, node in reads.items():
            assert isinstance(node.op, Placeholder) and node.op.axis is not None
            part = data.columns[name.removeprefix(_RANKS)][rows[node.op.axis]]
            if name.startswith(_RANKS):
                part = np.arange(part.size, 0, -1).reshape(part.shape)
            with np.errstate(over="ignore"):
                given[node] = np.asarray(part, node.dtype)
        return dict(zip(self.columns, interpreter(given), strict=True))

    @cached_property
    def _search(self) -> tuple[Interpreter, dict[str, Node], dict[str, Node]]:
        batcher = Batcher(axis_size(EXAMPLES), differentiable=False)
        roots = []
        for name, column in self.columns.items():
            ranks = placeholder("data", _RANKS + name, "int64", column.shape)
            first = _largest(where(self._fails, _followed(self.index, column, ranks) + 1, 0))
            for region in self._regions:
                if region.operands[0] in first.free:
                    first = _over_region(first, region)
            roots.append(batcher.rows(first - 1))
        return Interpreter(roots), placeholders(roots, "data"), placeholders(roots, "size")

    def culprits(self, data: Dataset, number: int) -> list[Element]:
        """The elements with which example `number` fails, as far as its data can tell."""
        ranks = self.failures(data, slice(number, number + 1))
        found = []
        for field in data.fields:
            if field.column in ranks and (rank := int(ranks[field.column][0])) > 0:
                held = _example(data, field, number)
                place = tuple(map(int, np.unravel_index(held.size - rank, held.shape)))
                found.append(Element(field, place, held[place]))
        return found

    def suspects(self, data: Dataset, number: int) -> list[Element]:
        """The first number that is not finite in each column that reaches the index by a cast."""
        regions = {region.operands[0]: region for region in self._regions}

        def sources(node: Node) -> Sequence[Node]:
            is_carried = isinstance(node.op, example.Carry | example.Children)
            return regions[node.operands[0]].operands if is_carried else node.operands

        casts = [x for x in walk([self.index], sources) if _is_truncation(x)]
        columns = placeholders(walk(casts, sources), "data")
        return [
            Element(field, tuple(map(int, place)), held[tuple(place)])
            for field in data.fields
            if field.column in columns
            for held in [_example(data, field, number)]
            for place in np.argwhere(~np.isfinite(held))[:1]
        ]

    def complaint(self, culprits: Sequence[Element], number: int) -> str:
        missing = [x for x in culprits if not np.isfinite(x.value)]
        if missing and not domain_of(self.op):
            return (
                f"example {number}: its {missing[0]}, which cannot be an index. Leave such trials "
                "out of the data, skip them with `gx.cond`, or replace the number with `gx.where` "
                "before it is cast."
            )
        evidence = " and its ".join(map(str, culprits))
        if self.valid:
            evidence += f", and the range is {self.valid.start} to {self.valid.stop - 1}"
        return describe_failure(self.op, number, f" Its {evidence}." if culprits else "")


def find_checks(roots: Sequence[Node]) -> list[Check]:
    nodes = walk(roots)
    regions = [node for node in nodes if node.op.region]
    return [Check(x, regions) for x in nodes if isinstance(x.op, example.Checked | example.Fold)]


class Faults(NamedTuple):
    """What a step's fault codes stand for: code `k` means that `ops[k - 1]` failed."""

    ops: Sequence[example.Checked]
    checks: Sequence[Check]

    def explain(self, code: int, data: Dataset, number: int, first: int) -> str:
        """Why example `number` of `data` failed. `first` examples came before those of `data`."""
        op = self.ops[code - 1]
        for search in Check.culprits, Check.suspects:
            for check in self.checks:
                if check.op == op and (found := search(check, data, number)):
                    return check.complaint(found, first + number)
        return describe_failure(op, first + number)


def _is_truncation(node: Node) -> bool:
    return node.op == Cast("int64") and is_float(node.operands[0].dtype)


def is_from_data(root: Node) -> bool:
    def is_foreign(node: Node) -> bool:
        if isinstance(node.op, Placeholder):
            return node.op.role not in ("data", "size") or node is example.NOISE_KEY
        return isinstance(node.op, _NOT_FROM_DATA)

    return not any(map(is_foreign, walk([root], lambda x: () if is_foreign(x) else x.operands)))


def _example(data: Dataset, field: Field, number: int) -> Array:
    picked = data.pick(field, slice(number, number + 1))
    return picked.values if isinstance(picked, Ragged) else picked[0, ...]


def _followed(root: Node, column: Node, ranks: Node) -> Node:
    """For each element of `root`, the rank of the first element of `column` that went into it."""
    found = {column: ranks}
    for node in walk([root]):
        if node is column or found.keys().isdisjoint(node.operands):
            continue
        parts = [found.get(x) or full(x.shape, 0, "int64") for x in node.operands]
        match node.op:
            case example.Capture():
                found[node] = node.op(node.operands[0], parts[1])
            case Concat():
                found[node] = node.op(*parts)
            case Reduce(axes=axes):
                found[node] = reduce(parts[0], "max", axes)
            case Elementwise() if is_a(node, "where"):
                found[node] = where(node.operands[0], *parts[1:])
            case Elementwise() | Cast() | example.Checked():
                found[node] = maximum(parts[0], parts[-1])
            case op if isinstance(op, SELECTIONS) and node.operands[0] in found:
                found[node] = op(parts[0], *node.operands[1:])
            case _:
                first = _largest(next(found[x] for x in node.operands if x in found))
                found[node] = broadcast(first, node.shape)
    return found[root]


def _largest(ranks: Node) -> Node:
    return maximum(reduce(ranks, "max"), 0)


def _over_region(rank: Node, region: Node) -> Node:
    """The largest that `rank` is in any step of a region."""
    scope, over = region.operands[:2]
    if isinstance(region.op, example.Scan | example.Fold):
        length = over if isinstance(region.op, example.Scan) else as_node(over.shape[0])
        return _largest(example.results(example.Scan(0, False)(scope, length, rank))[0])
    is_known = isinstance(region.op, example.Branch | example.While) and is_from_data(over)
    taken = over if is_known else constant(True, "bool")
    return example.results(example.Branch()(scope, taken, rank))[0]
