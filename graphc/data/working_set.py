"""How much memory an example takes, and the minibatches that graphc chooses from that."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from graphc.data.dataset import Dataset
from graphc.ir.arrays import Contract, fixed_size
from graphc.ir.derivatives import Perturbed
from graphc.ir.elementwise import is_a
from graphc.ir.example import Capture, Fold, Scan, While
from graphc.ir.graph import walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import Constant, Placeholder, as_dim
from graphc.ir.node import Array, Dim, Node
from graphc.ir.program import placeholders
from graphc.limits import memory_limit

Axes: TypeAlias = tuple[Node, ...]
"""Ragged axes, to whose product a value's size is proportional."""

_TYPICAL_LENGTH = 32
_MOST_ROUNDS = 1024
"""That a `while_loop` is expected to take. A higher `max_steps` is mostly a safeguard."""
_USUAL_ELEMENTS = 1 << 19
"""In a step's widest value: enough to hide the cost of a step, and little enough for the caches."""
_MOST_ELEMENTS = 1 << 23
"""Far more than is usual, since a loop over long sequences is only quick on many at once."""
_PAIR_ELEMENTS = 8
"""What an element on two ragged axes counts as, with the indices of its example and its rows."""
_SMALL_BYTES = 1 << 23
"""To ask the system whether there is room for less would show on a brief call."""


class WorkingSet:
    """The elements of one example's widest values, as a function of its lengths.

    A `while_loop` keeps its rounds only for a gradient, so they count only in `training` and
    under a derivative.
    """

    def __init__(self, roots: Sequence[Node], *, training: bool) -> None:
        nodes = walk(roots)
        perturbed = {x.operands[0] for x in nodes if isinstance(x.op, Perturbed)}
        rounds = {
            x.operands[0]: _rounds(x)
            for x in nodes
            if isinstance(x.op, Scan | Fold | While)
            if training or perturbed & x.free or not isinstance(x.op, While)
        }
        sizes: dict[Axes, list[int]] = defaultdict(list, {(): [1]})
        varying: set[Node] = set()
        typical, self._most = 1, _MOST_ELEMENTS
        for node in nodes:
            is_given = isinstance(node.op, Placeholder) and node.op.role in ("data", "size")
            if not is_given and varying.isdisjoint(node.operands):
                continue
            varying.add(node)
            typical = max(
                typical, fixed_size(node.shape) * _TYPICAL_LENGTH ** len(_ragged(node.shape))
            )
            if isinstance(node.op, Contract):  # it takes many examples to repay a large weight
                shared = (fixed_size(x.shape) for x in node.operands if x not in varying)
                self._most = max([self._most, *shared])
            if not isinstance(node.op, Capture):  # a loop may keep the value of every round
                shape = [*node.shape, *(rounds.get(scope, 1) for scope in node.free)]
                sizes[_ragged(shape)].append(fixed_size(shape))

        self._widest = {
            axes: max(found) * (_PAIR_ELEMENTS if len(axes) > 1 else 1)
            for axes, found in sizes.items()
        }
        values = max(sum(found) // max(1, *found) for found in sizes.values())
        self._bytes_each = 8 * (values + 1)
        """For each element of the widest values, if a backend keeps all the others too."""
        self._axes = list(dict.fromkeys(axis for axes in sizes for axis in axes))
        self._given, self._measure = placeholders(self._axes, "size"), Interpreter(self._axes)
        self._is_derived = set(self._axes) != set(self._given.values())
        usual = 1 << min(12, max(4, (_USUAL_ELEMENTS // typical).bit_length() - 1))
        self.minibatch_size = max(2, min(usual, self._most // self._widest[()]))
        """A good size where the caller chooses none, for examples of a typical length."""

    def cuts(self, data: Dataset, size: int) -> Array:
        """Offsets that cut the examples into minibatches of up to `size`, which fit in memory."""
        if not self._axes:
            each = self._widest[()]
            return even_cuts(data.count, max(1, min(size, self._room(each * data.count) // each)))
        if data.count <= size and self._is_small(data):
            return even_cuts(data.count, size)
        totals = np.zeros(data.count + 1)
        np.cumsum(self._elements(data), out=totals[1:])
        room, cuts = self._room(totals[-1]), [0]
        while (start := cuts[-1]) < data.count:
            fitting = int(totals.searchsorted(totals[start] + room, "right")) - 1
            cuts.append(max(start + 1, min(start + size, fitting)))
        return np.array(cuts, np.int64)

    def copies(self, data: Dataset, size: int, wanted: int) -> int:
        """How many copies of all the examples, up to `wanted`, fit in a minibatch of `size`."""
        each = self._elements(data).sum()
        return max(1, int(min(wanted, size // data.count, self._room(wanted * each) // each)))

    def fitting(self, data: Dataset, size: int) -> int:
        """How many of the largest of these examples, up to `size`, fit in a minibatch."""
        each = self._largest(data)
        return max(1, min(size, self._room(size * each) // each))

    def step_bytes(self, data: Dataset, size: int) -> int:
        """About the most that a minibatch of `size` of these examples takes."""
        return size * self._largest(data) * self._bytes_each

    def _largest(self, data: Dataset) -> int:
        return int(self._elements(data).max(initial=1)) if self._axes else self._widest[()]

    def _is_small(self, data: Dataset) -> bool:
        """A quick bound, which takes all the examples for one long one."""
        if self._is_derived:
            return False
        rows = {size: data.rows(axis) for axis, size in self._given.items()}
        elements = 0
        for axes, width in self._widest.items():
            elements += width * (math.prod(map(rows.__getitem__, axes)) if axes else data.count)
        return elements <= min(self._most, _SMALL_BYTES // self._bytes_each)

    def _elements(self, data: Dataset) -> Array:
        """Of each example, in floats, since a product of lengths may overflow."""
        given = {size: data.lengths(axis) for axis, size in self._given.items()}
        lengths = dict(zip(self._axes, self._measure(given), strict=True))
        elements = np.zeros(data.count)
        for axes, width in self._widest.items():
            elements += math.prod((lengths[axis] for axis in axes), start=float(width))
        return elements

    def _room(self, wanted: float) -> int:
        """How many elements a step may have, when all the data has `wanted`."""
        if wanted * self._bytes_each <= _SMALL_BYTES:
            return self._most
        return min(self._most, memory_limit() // self._bytes_each)


def even_cuts(count: int, size: int) -> Array:
    """Offsets that cut `count` examples into minibatches of `size`, with a short one last."""
    if 0 < count <= size:
        return np.array((0, count), np.int64)
    cuts = np.arange(0, count + size, size, dtype=np.int64)
    cuts[-1] = count
    return cuts


def _rounds(loop: Node) -> Dim:
    if isinstance(loop.op, While):  # it goes on while `condition & (step + 1 < max_steps)`
        for test in loop.operands[2].operands[-1:]:
            if is_a(test, "lt") and isinstance(limit := test.operands[1].op, Constant):
                return int(np.clip(limit.array, 1, _MOST_ROUNDS))
        return _MOST_ROUNDS
    return as_dim(loop.operands[1]) if isinstance(loop.op, Scan) else loop.operands[1].shape[0]


def _ragged(shape: Sequence[Dim]) -> Axes:
    return tuple(dim for dim in shape if isinstance(dim, Node))
