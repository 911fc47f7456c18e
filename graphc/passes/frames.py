"""Batched values, and the frames in which per-example nodes are turned into them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphc.ir.arrays import broadcast, reshape
from graphc.ir.elementwise import maximum
from graphc.ir.example import Checked
from graphc.ir.graph import dependencies, walk
from graphc.ir.leaves import as_node
from graphc.ir.node import Node, Shape
from graphc.ir.rows import gather, places_of_pairs
from graphc.passes.spaces import Space


def ragged(shape: Shape) -> list[Node]:
    return [dim for dim in shape if isinstance(dim, Node)]


def fixed(shape: Shape) -> list[int]:
    return [dim for dim in shape if isinstance(dim, int)]


class Batched(NamedTuple):
    """A value of per-example `shape`, held as `[rows of space × ragged axes, *fixed axes]`.

    With no space it is the same for all examples, and is held once.
    """

    node: Node
    shape: Shape
    space: Space | None


def source_rows(source: Space, space: Space, dims: Sequence[Node], kept: Sequence[int]) -> Node:
    """For each row of `space × dims`, its row in `source × [dims[i] for i in kept]`."""
    target = space.extend(dims)
    if source is space and list(kept) == list(range(len(kept))):
        return target.rows_in(space.extend(dims[: len(kept)]))
    if source is space and len(dims) == 2 and list(kept) == [1]:
        return places_of_pairs(as_node(target.size))[1]
    positions = space.positions(dims)
    chosen = [dims[i] for i in kept]
    return source.locate(chosen, target.rows_in(source), [positions[i] for i in kept])


def spread(value: Batched, space: Space, dims: Sequence[Node], kept: Sequence[int]) -> Node:
    """`value` on the rows of `space × dims`, where its ragged axis `i` is `dims[kept[i]]`."""
    if value.space is None or (value.space is space and list(kept) == list(range(len(dims)))):
        return value.node
    return gather(value.node, source_rows(value.space, space, dims, kept))


def align(value: Batched, space: Space, shape: Shape) -> Node:
    """`value`, ready to broadcast against a batched value of `shape`."""
    pairs = list(zip((1,) * (len(shape) - len(value.shape)) + value.shape, shape, strict=True))
    on_ragged = [own for own, wanted in pairs if isinstance(wanted, Node)]
    on_fixed = [own for own, wanted in pairs if isinstance(wanted, int)]
    kept = [i for i, own in enumerate(on_ragged) if isinstance(own, Node)]
    node = spread(value, space, ragged(shape), kept)
    return reshape(node, on_fixed if value.space is None else [node.shape[0], *on_fixed])


def expand(value: Batched, space: Space, shape: Shape) -> Node:
    """`value` broadcast to `shape`, with rows of its own in `space`."""
    rows = space.extend(ragged(shape)).size
    return broadcast(align(value, space, shape), [rows, *fixed(shape)])


@dataclass
class Frame:
    """The rows for which one region's body is computed, and the values found so far."""

    space: Space
    lower: Callable[[Frame, Node], Batched | list[Batched]]
    differentiable: bool
    entered: Node | None = None
    """Inside a region: whether any example enters it."""
    checks: list[Checked] = field(default_factory=list)
    values: ChainMap[Node, Batched | list[Batched]] = field(default_factory=ChainMap)
    fault: Node | None = None
    """For each row: 0, or one more than the place in `checks` of a check that it failed."""
    is_perturbed: bool = False
    """Whether it is, or lies inside, the body of a derivative."""

    def inner(self, space: Space, entered: Node | None, bound: Mapping[Node, Batched]) -> Frame:
        values = self.values.new_child(dict(bound))
        return replace(self, space=space, entered=entered, values=values, fault=None)

    def __getitem__(self, root: Node) -> Batched:
        if root not in self.values:
            for node in walk(
                [root], lambda node: () if node in self.values else dependencies(node)
            ):
                if node not in self.values:
                    self.values[node] = self.lower(self, node)
        value = self.values[root]
        assert isinstance(value, Batched)
        return value

    def rows(self, node: Node) -> Node:
        return expand(self[node], self.space, node.shape)

    def code(self, check: Checked) -> int:
        if check not in self.checks:
            self.checks.append(check)
        return self.checks.index(check) + 1

    def report(self, fault: Node) -> None:
        self.fault = fault if self.fault is None else maximum(self.fault, fault)
