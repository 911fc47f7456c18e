"""Vectorization: from the program of one member to a program of many, each in a lane.

It starts with `prepare`, which differentiates. Guarantees each lane what its member would
compute alone, up to the order of sums, whatever the other lanes hold. What does not vary is
computed once. A size that varies becomes the largest in any lane, and the rows past a lane's own
size are masked wherever rows meet.

The new program keeps the names of placeholders and outputs. Those that vary, and all outputs, gain
an axis of lanes, which never comes before the rows of data or of an output. Each lane's sizes are
given as a step's scalars are, and where lanes come first, both become data along `STEPS`. A lane
that is not `TAKING` a step must still be fed some member's data.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from graphc.ir import arrays as array_ops
from graphc.ir import loops as loop_ops
from graphc.ir import rows as row_ops
from graphc.ir.along import Argsort, Cumsum
from graphc.ir.arrays import reduce, reshape
from graphc.ir.elementwise import Cast, Elementwise, cast, where
from graphc.ir.fused_attention import AttentionGradient, FusedAttention
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Iota, Placeholder, placeholder
from graphc.ir.node import Node, Op
from graphc.ir.program import Fma, Output, Program
from graphc.ir.sliding import OverlapAdd, ReduceWindow, Unfold
from graphc.ir.verifier import verify_program
from graphc.passes import fuse_updates, merge_loops, prepare
from graphc.passes.simplify import simplify
from graphc.passes.vectorize import along, arrays, attention, loops, rows
from graphc.passes.vectorize.frame import Frame
from graphc.passes.vectorize.layout import Lanes, Rows, Value

__all__ = ["COMPLETED", "HALTED", "STEPS", "TAKING", "Lanes", "size_column", "varies", "vectorize"]

STEPS = "<steps>"
"""An axis with one row a step."""
TAKING = "<taking>"
"""A step's scalar: whether a lane has this step to take."""
HALTED, COMPLETED = "<halted>", "<completed>"
"""Variables: whether a lane has halted, and how many steps it has applied."""


def size_column(axis: str) -> str:
    """The name of the data that gives each lane's own size of an axis."""
    return f"<size of {axis}>"


def varies(op: Placeholder, varying: Collection[str]) -> bool:
    return op.name in varying or op.axis in varying


def vectorize(program: Program, lanes: Lanes, varying: Collection[str]) -> Program:
    """`varying` names the placeholders that differ by lane, besides the updated variables."""
    own = (merge_loops,) if lanes.first else ()  # batched graphs take their rounds in Python
    program = prepare(fuse_updates(program), differentiate=True, own=own)
    halted = placeholder("variable", HALTED, "bool")
    completed = placeholder("variable", COMPLETED, "int64")
    taking = placeholder("step", TAKING, "bool")
    going = taking & ~halted
    applied = going if program.halt is None else going & ~program.halt
    updates = {old: where(applied, new, old) for old, new in program.updates.items()}
    updates[completed] = completed + cast(applied, "int64")
    if program.halt is not None:
        updates[halted] = halted | (going & program.halt)

    roots = [*(output.node for output in program.outputs.values()), *updates.values(), *updates]
    nodes = walk(roots)
    given = {x for x in nodes if isinstance(x.op, Placeholder) and varies(x.op, varying)}
    leaves = frozenset({*given, *updates, halted, taking})

    def attempt(flat_tables: Collection[Node]) -> Frame:
        frame = Frame(lanes, _lower, leaves, going, flat_tables, _untouched(nodes, leaves))
        for root in roots:
            frame[root]
        return frame

    # The flat form serves any index, and an attempt with it shows which tables need it.
    tables = {node for node in nodes if isinstance(node.op, loop_ops.Table)}
    frame = attempt(tables and attempt(tables).indexed_by_lane)

    def output(node: Node, axis: str | None) -> Output:
        x = frame.spread(node)
        return Output(x if axis is None else frame.rows(node).stored(x), axis)

    vectorized = replace(
        program,
        outputs={name: output(*own) for name, own in program.outputs.items()},
        updates={frame[old].node: frame[new].node for old, new in updates.items()},
        halt=program.halt and reduce(frame[cast(updates[halted], "int64")].node, "min") > 0,
        is_prepared=True,
    ).transformed(simplify)
    verify_program(vectorized)
    return vectorized


def _untouched(nodes: Sequence[Node], leaves: frozenset[Node]) -> dict[Node, Value]:
    """The nodes outside loops that depend on nothing that varies, whole loops among them."""
    touched = set(leaves)
    for node in nodes:
        if not touched.isdisjoint(node.operands):
            touched.add(node)
    return {node: Value(node, False) for node in nodes if not node.free and node not in touched}


def _lower(frame: Frame, node: Node) -> Value:
    return RULES[type(node.op)](frame, node, node.op)


def _placeholder(frame: Frame, node: Node, op: Placeholder) -> Value:
    lanes, shape = frame.lanes, frame.shape(node.shape)
    if node not in frame.varying:
        return Value(node, False)
    if op.role == "variable":
        return Value(placeholder(op.role, op.name, op.dtype, lanes.shape(shape)), True)
    if op.role == "data":
        given = placeholder(op.role, op.name, op.dtype, shape[:1] + lanes.shape(shape[1:]), op.axis)
        return Value(Rows(lanes, shape[0], False).loaded(given), True)
    name = size_column(op.name) if op.role == "size" else op.name
    if not lanes.first:  # so what is the same in all steps is held once
        return Value(placeholder("step", name, op.dtype, (lanes.width,)), True)
    given = placeholder("data", name, op.dtype, (1, lanes.width), STEPS)
    return Value(reshape(given, [lanes.width]), True)


RULES: dict[type[Op], rows.Rule] = {
    Constant: arrays.same,
    Placeholder: _placeholder,
    Iota: arrays.count_up,
    Elementwise: arrays.elementwise,
    Cast: arrays.elementwise,
    Fma: arrays.elementwise,
    array_ops.Broadcast: arrays.broadcast,
    array_ops.Reshape: arrays.reshape,
    array_ops.Transpose: arrays.transpose,
    array_ops.Slice: arrays.slice_axis,
    array_ops.Concat: arrays.concat,
    array_ops.Reduce: arrays.reduce,
    array_ops.Contract: arrays.contract,
    Cumsum: along.along,
    Argsort: along.along,
    Unfold: along.sliding,
    OverlapAdd: along.sliding,
    ReduceWindow: along.sliding,
    FusedAttention: attention.attention,
    AttentionGradient: attention.attention,
    row_ops.Gather: rows.gather,
    row_ops.Scatter: rows.scatter,
    row_ops.Window: rows.window,
    row_ops.Offsets: rows.offsets,
    row_ops.Owners: rows.owners,
    row_ops.PairCount: rows.pair_count,
    row_ops.Ranks: rows.ranks,
    row_ops.Inverse: rows.inverse,
    row_ops.Depths: rows.depths,
    loop_ops.Round: loops.round_,
    loop_ops.Table: loops.table,
    loop_ops.Loop: loops.loop,
    loop_ops.Remaining: loops.remaining,
    loop_ops.Live: loops.live,
    loop_ops.Iterate: loops.iterate,
    loop_ops.Final: loops.final,
}
