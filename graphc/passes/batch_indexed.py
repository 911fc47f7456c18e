"""Batching of the ops that go by index, and of those that run along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.ir.along import Along
from graphc.ir.arrays import broadcast, fixed_size, full, identity, reshape, transpose
from graphc.ir.elementwise import maximum, minimum
from graphc.ir.indexed import Put, Take, indices_of
from graphc.ir.leaves import as_node, constant
from graphc.ir.node import Dim, Node, Shape
from graphc.ir.rows import gather, scatter
from graphc.passes.frames import Batched, Frame, fixed, ragged, spread
from graphc.passes.spaces import Space, widen


def _flat_shape(shape: Shape, count: int, home: Space | None) -> list[Dim]:
    """A stored value of `shape`, with a row for each place along its first `count` axes."""
    places = fixed_size(shape[:count])
    rows = 1 if home is None else home.extend(ragged(shape)).size
    return [rows if places == 1 else rows * places, *fixed(shape[count:])]


def _places(frame: Frame, node: Node, shape: Shape, home: Space | None, is_shared: bool) -> Node:
    """The rows that a `Take` or `Put` reaches in the flat form of a value that lives in `home`."""
    given, sizes = zip(*indices_of(node), strict=True)
    own = len(ragged(given[0].shape))
    dims = ragged(given[0].shape + shape[len(given) :])
    space = frame.space.extend(dims)
    lead = [] if is_shared else [space.size]
    indices = [
        broadcast(spread(frame[x], frame.space, dims, range(own)), [*lead, *fixed(x.shape)])
        for x in given
    ]
    rank, row = indices[0].rank, constant(0, "int64")
    if home is not None:
        positions = [x for x, size in zip(indices, sizes, strict=True) if isinstance(size, Node)]
        positions += [widen(position, rank) for position in frame.space.positions(dims)[own:]]
        row = home.locate(ragged(shape), widen(space.rows_in(home), rank), positions)
    for index, size in zip(indices, sizes, strict=True):
        row = row * size + index if isinstance(size, int) else row
    if ragged(sizes):  # a failed check may pass the last row
        row = maximum(minimum(row, as_node(_flat_shape(shape, len(given), home)[0]) - 1), 0)
    return row


def _is_shared(frame: Frame, node: Node) -> bool:
    operands = node.operands[: 1 + len(indices_of(node))]
    return not ragged(node.shape) and all(frame[x].space is None for x in operands)


def _filled(node: Node, frame: Frame, value: float) -> Batched:
    """Where an axis of size 0 is indexed, so that any index has failed its check."""
    return frame[full(node.shape, value, node.dtype)]


def take(frame: Frame, node: Node, op: Take) -> Batched:
    x, count, is_shared = frame[node.operands[0]], len(node.operands) - 1, _is_shared(frame, node)
    if 0 in x.shape[:count]:
        return _filled(node, frame, 0)
    flat = reshape(x.node, _flat_shape(x.shape, count, x.space))
    taken = gather(flat, _places(frame, node, x.shape, x.space, is_shared))
    return Batched(taken, node.shape, None if is_shared else frame.space)


def put(frame: Frame, node: Node, op: Put) -> Batched:
    values, count, is_shared = node.operands[0], len(indices_of(node)), _is_shared(frame, node)
    if 0 in node.shape[:count]:
        return _filled(node, frame, identity(op.kind, node.dtype))
    home = None if is_shared else frame.space
    flat = scatter(
        frame[values].node if is_shared else frame.rows(values),
        _places(frame, node, node.shape, home, is_shared),
        _flat_shape(node.shape, count, home)[0],
        op.kind,
    )
    rows: Sequence[Dim] = [] if home is None else [home.extend(ragged(node.shape)).size]
    return Batched(reshape(flat, [*rows, *fixed(node.shape)]), node.shape, home)


def along(frame: Frame, node: Node, op: Along) -> Batched:
    (own,) = node.operands
    x, size, last = frame[own], own.shape[op.axis], own.rank - 1
    if x.space is None:
        return Batched(op(x.node), node.shape, None)
    if isinstance(size, int):
        axis = 1 + len(fixed(own.shape[: op.axis]))
        return Batched(replace(op, axis=axis)(x.node), node.shape, x.space)
    if ragged(own.shape[op.axis + 1 :]):  # only the last ragged axis has consecutive rows
        swap = [{op.axis: last, last: op.axis}.get(axis, axis) for axis in range(own.rank)]
        return frame[transpose(replace(op, axis=last)(transpose(own, swap)), swap)]
    positions = x.space.extend(ragged(own.shape)[:-1]).child(size).position
    return Batched(replace(op, axis=0)(x.node, positions), node.shape, x.space)
