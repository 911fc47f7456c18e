"""Turns a prepared program into a schedule: a kernel for each stored node, fused as they come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from graphc.ir.along import Along, Argsort
from graphc.ir.arrays import (
    Concat,
    Contract,
    Reduce,
    Reduction,
    fixed_size,
    full,
    identity,
)
from graphc.ir.elementwise import minimum
from graphc.ir.fused_attention import AttentionGradient, FusedAttention
from graphc.ir.graph import dependencies, schedule, walk
from graphc.ir.leaves import Constant, Placeholder, as_node, constant
from graphc.ir.loops import Final, Iterate, Live, Loop, Round, changes, final, terms
from graphc.ir.node import Dim, DType, Node, Shape, is_float
from graphc.ir.program import Program
from graphc.ir.rows import Depths, Indices, Owners, Ranks, Scatter, Window
from graphc.ir.sliding import OverlapAdd
from graphc.llvm.plan.attention import plan_attention
from graphc.llvm.plan.backward_updates import fuse_into_backward
from graphc.llvm.plan.convolutions import Margined
from graphc.llvm.plan.elements import Elements, Index, shifted
from graphc.llvm.plan.formulas import (
    AXES,
    REDUCED_AXES,
    ZERO,
    Buffer,
    Panel,
    Panels,
    Total,
    axes_for,
    plus,
)
from graphc.llvm.plan.fusion import Fuser
from graphc.llvm.plan.inlining import is_run, stored_nodes
from graphc.llvm.plan.layouts import reshaped_in_place, row_padding, stored_by_columns
from graphc.llvm.plan.machine import Machine
from graphc.llvm.plan.margins import copy_with_margins, overlap_add, without_margins
from graphc.llvm.plan.pairs import by_example
from graphc.llvm.plan.parallel_loops import group_loops
from graphc.llvm.plan.scatters import widen_scatters
from graphc.llvm.plan.sizes import ROWS_PER_EXAMPLE, Sizes
from graphc.llvm.plan.small_loops import SmallLoops, is_filled_by_rounds
from graphc.llvm.plan.sparse_updates import update_touched_rows
from graphc.llvm.plan.sparsity import often_zero
from graphc.llvm.plan.statements import (
    Halt,
    Kernel,
    Lines,
    Port,
    Queue,
    Range,
    Repeat,
    Routine,
    Schedule,
    Statement,
    Store,
)
from graphc.llvm.plan.sums import chunk_rows, summed_dims


def make_schedule(
    program: Program, sizes: Sizes, layouts: Mapping[Node, Panels], machine: Machine
) -> Schedule:
    return _Scheduler(program, sizes, layouts, machine).schedule


class _Scheduler:
    def __init__(
        self, program: Program, sizes: Sizes, layouts: Mapping[Node, Panels], machine: Machine
    ) -> None:
        self.sizes, self.layouts, self.machine = sizes, layouts, machine
        self.stored = stored_nodes(program, sizes)
        self.reshaped = reshaped_in_place(program.roots)
        self.by_columns = stored_by_columns(program.roots, sizes, machine)
        self.often_zero = often_zero([*program.roots, *program.updates])
        self.elements = Elements()
        self.buffers = self.elements.buffers
        self.small_loops = SmallLoops(self.elements, sizes, machine)
        self.tables: dict[Node, dict[Node, Buffer]] = {}
        """Those of each loop that has been run, and can be seen from where we stand."""
        self.fuser = Fuser()
        self.count = 0
        self.schedule = Schedule([], [], {}, {}, {})
        self.step(program)

    def step(self, program: Program) -> None:
        kept = set()
        self.define_all([*program.roots, *program.updates], None)
        for name, (node, axis) in program.outputs.items():
            buffer = self.new_buffer("output", node.dtype, node.shape)
            self.schedule.ports.append(Port("output", name, axis, buffer))
            self.copy(node, buffer)
            kept.add(buffer)
        flags = [] if program.halt is None else [self.copied(program.halt, "halt")]
        commits = {}
        for variable, value in program.updates.items():
            old = self.buffers[variable]
            new = self.new_buffer("new", value.dtype, value.shape)
            new.panels, new.padding = old.panels, old.padding
            self.copy(value, new)
            commits[new] = old[axes_for(value.shape)]
        kept.update(flags)
        before, after = update_touched_rows(*self.fuser.finish(kept, commits))
        before, after = fuse_into_backward(list(widen_scatters(before)), after, kept)
        halts = [Halt(flags)] if flags else []
        self.schedule.statements = [*group_loops(before), *halts, *after]

    def define_all(self, roots: Sequence[Node], binder: Node | None) -> None:
        """Reductions come by depth, so that siblings meet; elementwise work comes when needed."""
        nodes = schedule(roots, binder)
        depth = dict.fromkeys(nodes, 0)
        sources = {node: [x for x in dependencies(node) if x in depth] for node in nodes}
        for node in nodes:
            depth[node] = _is_heavy(node) + max((depth[x] for x in sources[node]), default=0)
        heavy = sorted(filter(_is_heavy, nodes), key=depth.__getitem__)
        for node in walk([*heavy, *(root for root in roots if root in depth)], sources.__getitem__):
            if node in self.stored and node not in self.buffers and node not in self.tables:
                self.define(node)

    def new_buffer(self, name: str, dtype: DType, shape: Shape) -> Buffer:
        assert all(isinstance(dim, int) for dim in shape[1:]), "only rows vary in a batched value"
        self.count += 1
        return Buffer(f"{name}{self.count}", dtype, tuple(map(self.elements.size, shape)))

    def buffer_for(self, node: Node, shape: Shape | None = None) -> Buffer:
        buffer = self.new_buffer(node.op.label, node.dtype, shape or node.shape)
        buffer.panels, buffer.is_often_zero = self.layouts.get(node), node in self.often_zero
        is_callers = isinstance(node.op, Placeholder) and node.op.role != "variable"
        can_pad = is_float(node.dtype) and not is_callers and node not in self.reshaped
        buffer.by_columns = node in self.by_columns
        if can_pad and buffer.innermost is not None and not buffer.by_columns:
            run = fixed_size([buffer.shape[buffer.innermost]])
            buffer.padding = row_padding(run, self.machine)
        return buffer

    def ranges(self, shape: Sequence[Dim]) -> tuple[Range, ...]:
        size, sizes = self.elements.size, self.sizes
        return tuple(Range(0, size(d), sizes(d), sizes.is_bounded(d)) for d in shape if d != 1)

    def each(self, shape: Shape, store: Callable[[Index], Store]) -> None:
        self.fuser.add(Kernel(self.ranges(shape), (), [store(axes_for(shape))]))

    def copy(self, node: Node, buffer: Buffer, combine: Reduction | None = None) -> None:
        self.each(node.shape, lambda i: Store(buffer[i], self.elements.at(node, i), combine))

    def copied(self, node: Node, name: str) -> Buffer:
        buffer = self.new_buffer(name, node.dtype, node.shape)
        self.copy(node, buffer)
        return buffer

    def define(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Loop | Iterate):
            return self.repeat(node)
        if isinstance(op, Final):
            region = node.operands[0]
            self.buffers[node] = self.tables[region][op.table_of(region)]
            return None
        buffer = self.buffer_for(node)
        match op:
            case _ if kernel := by_example(node, buffer, self.elements, self.ranges):
                self.fuser.add(kernel)
            case Placeholder(role="variable"):
                self.schedule.variables[op.name] = buffer
            case Placeholder(role="size"):
                self.schedule.sizes[op.name] = buffer
            case Placeholder():
                buffer.is_streamed = op.role == "data"
                self.schedule.ports.append(Port(op.role, op.name, op.axis, buffer))
            case Constant():
                self.schedule.constants[node] = buffer
            case Reduce():
                self.reduce(node, op.kind, buffer)
            case Contract():
                self.reduce(node, "dot", buffer)
            case Scatter():
                self.scatter(node, op.kind, buffer)
            case Concat():
                for part, start in zip(node.operands, op.edges(node.operands), strict=False):
                    index = axes_for(part.shape)
                    store = Store(
                        buffer[shifted(index, op.axis, start)], self.elements.at(part, index)
                    )
                    self.fuser.add(Kernel(self.ranges(part.shape), (), [store]))
            case Margined():
                buffer = copy_with_margins(self, node, op)
            case OverlapAdd():
                overlap_add(self, node, op, buffer)
            case FusedAttention() | AttentionGradient():
                plan_attention(self, node, buffer)
            case Along():
                buffer = self.along(node, op)
            case Indices() if not isinstance(op, Window):
                self.routine(node, buffer)
            case _:
                self.each(node.shape, lambda i: Store(buffer[i], self.elements.computed(node, i)))
        self.buffers[node] = buffer
        return None

    def reduce(self, node: Node, kind: Reduction | Literal["dot"], buffer: Buffer) -> None:
        dims = summed_dims(node)
        domain, reduced = self.ranges(node.shape), self.ranges(dims) or (Range(0, 1, 1),)
        summed, index = axes_for(tuple(dims), REDUCED_AXES), axes_for(node.shape)
        if not (size := chunk_rows(node, self.sizes)):
            total = Total(kind)(*self.elements.terms(node, index, summed))
            reduced = without_margins(node, index, summed, reduced)
            return self.fuser.add(Kernel(domain, reduced, [Store(buffer[index], total)]))

        _, rows, expected, is_bounded = reduced[0]
        count = -(-rows // size) if isinstance(rows, int) else Panel(size)(rows + (size - 1))
        chunks = Range(0, count, -(-expected // size), is_bounded)
        order = -1 if node.rank == 2 and buffer.innermost == 0 else 1  # to lie as the result does
        partial = self.new_buffer("partial", node.dtype, node.shape[::order])
        partial.shape = (count, *partial.shape)
        start, inner = AXES[0] * size, axes_for(node.shape, AXES[1:])
        chunk = Range(start, minimum(start + size, rows), min(expected, size))
        total = Total(kind)(*self.elements.terms(node, inner, summed))
        stores = [Store(partial[[AXES[0], *inner[::order]]], total)]
        self.fuser.add(Kernel((chunks, *domain), (chunk, *reduced[1:]), stores))
        total = Total("sum" if kind == "dot" else kind)(partial[[REDUCED_AXES[0], *index[::order]]])
        return self.fuser.add(Kernel(domain, (chunks,), [Store(buffer[index], total)]))

    def scatter(self, node: Node, kind: Reduction, buffer: Buffer) -> None:
        values, rows, _ = node.operands
        if not isinstance(rows.op, Owners) or node.dtype == "bool" or values.shape[0] == 1:
            start = constant(identity(kind, node.dtype), node.dtype)
            self.each(node.shape, lambda i: Store(buffer[i], start))
            return self.accumulate(node, kind, buffer)
        segment, *rest = index = axes_for(node.shape)
        starts, row = rows.operands[0], REDUCED_AXES[0]
        span = [self.elements.at(starts, [plus(segment, end)]) for end in (0, 1)]
        # Within a segment every row has the same owner, so what is spread from it stays put.
        within = self.elements.given({(rows, (row,)): segment})
        store = Store(buffer[index], Total(kind)(within.at(values, [row, *rest])))
        reduced = (Range(span[0], span[1], ROWS_PER_EXAMPLE, is_bounded=False),)
        return self.fuser.add(Kernel(self.ranges(node.shape), reduced, [store]))

    def accumulate(self, node: Node, kind: Reduction | None, buffer: Buffer) -> None:
        values, rows, _ = node.operands
        index = axes_for(values.shape)
        place = buffer[[self.elements.at(rows, index[: rows.rank]), *index[rows.rank :]]]
        collides = not is_run(rows)
        self.each(values.shape, lambda i: Store(place, self.elements.at(values, i), kind, collides))

    def add_term(self, term: Node, buffer: Buffer) -> None:
        if term.op == Scatter("sum"):
            self.accumulate(term, "sum", buffer)
        else:
            self.copy(term, buffer, "sum")

    def new_table(self, table: Node, region: Node) -> Buffer:
        """Scatters go straight into the table. Their own buffers are then dead, and are dropped."""
        initial, buffer = table.operands[1], self.new_buffer("table", *table.type)
        buffer.by_columns = final(region, table) in self.by_columns
        if is_filled_by_rounds(table, changes(region)[table]):
            return buffer
        addends = terms(initial)
        dense = [term for term in addends if term.op != Scatter("sum")]
        self.copy(dense[0] if dense else full(initial.shape, 0, initial.dtype), buffer)
        for term in [term for term in addends if term not in dense] + dense[1:]:
            self.add_term(term, buffer)
        return buffer

    def along(self, node: Node, op: Along) -> Buffer:
        """Its routine takes plain row-major arrays."""
        inputs = [self.copied(operand, "plain") for operand in node.operands]
        rows = fixed_size(node.shape[1 : op.axis + 1])
        columns, size = fixed_size(node.shape[op.axis + 1 :]), node.shape[op.axis]
        length = fixed_size([size]) if len(inputs) == 1 else None
        lines = Lines(inputs[0].dtype, rows, columns, length, op.reverse)
        writes = [self.new_buffer(op.label, node.dtype, node.shape)]
        if isinstance(op, Argsort):
            writes.append(self.new_buffer("spare", "int64", (size, 4)))
        sizes = [self.elements.size(node.shape[0])]
        self.fuser.add(Routine(op.label, [inputs[0], inputs[-1]], writes, sizes, (lines,)))
        return writes[0]

    def routine(self, node: Node, buffer: Buffer) -> None:
        inputs = [self.buffers[operand] for operand in node.operands[:-1]]
        first, writes = node.operands[0], [buffer]
        sizes = list(first.shape if isinstance(node.op, Depths) else first.shape[:1])
        if isinstance(node.op, Ranks):
            bounds = node.operands[1]
            writes.append(self.new_buffer("cursors", "int64", bounds.shape))
            sizes.append(bounds.shape[0])
        self.fuser.add(Routine(node.op.label, inputs, writes, list(map(self.elements.size, sizes))))

    def repeat(self, region: Node) -> None:
        binder, written = region.operands[0], changes(region)
        tables = {table: self.new_table(table, region) for table in written}
        self.tables[region] = tables
        counter, state = self.new_buffer("round", "int64", ()), dict(tables)
        if isinstance(region.op, Iterate):
            first = binder.operands[0]
            state[Live()(binder)] = self.copied(first, "live")
            self.copy(as_node(first.shape[0]), counter)
        state[binder] = counter

        with self.loop_body(state):
            loop: Statement | None
            if not isinstance(binder.op, Round):
                body = self.burst(region) or self.overwrite(region, written, tables)
                loop = Repeat(counter, None, False, body, list(state.values()))
            elif (loop := self.small_loops.recurrence(region)) is None:
                body = self.add_increments(binder, written, tables)
                count = self.elements.at(binder.operands[0])
                loop = Repeat(counter, count, binder.op.reverse, body, list(state.values()))
        self.fuser.add(loop)

    @contextmanager
    def loop_body(self, state: Mapping[Node, Buffer]) -> Iterator[None]:
        """What is defined meanwhile is forgotten afterwards."""
        outside, buffers = (self.fuser, self.elements.known, self.tables), dict(self.buffers)
        self.fuser, self.elements.known, self.tables = Fuser(), {}, dict(self.tables)
        self.buffers.update(state)
        yield
        self.fuser, self.elements.known, self.tables = outside
        self.buffers.clear()
        self.buffers.update(buffers)

    def add_increments(
        self, round_: Node, increments: dict[Node, Node], tables: dict[Node, Buffer]
    ) -> list[Statement]:
        for table, total in increments.items():
            for term in terms(total):
                self.define_all(term.operands if term.op == Scatter("sum") else [term], round_)
                if is_filled_by_rounds(table, total):
                    values, *place = term.operands
                    positive = values + 0 if is_float(term.dtype) else values  # as 0 + -0 is
                    self.accumulate(term.op(positive, *place), None, tables[table])
                else:
                    self.add_term(term, tables[table])
        return self.fuser.finish(set(tables.values()), {})[0]

    def burst(self, region: Node) -> list[Statement] | None:
        remaining = region.operands[0]
        live = [self.buffers[Live()(remaining)], self.buffers[remaining]]
        starts = [full([remaining], True, "bool"), ZERO, ZERO]
        state = [self.new_buffer("queue", *x.type) for x in starts]
        if (burst := self.small_loops.burst(region, Queue(*live, *state))) is None:
            return None
        for start, buffer in zip(starts, state, strict=True):
            self.copy(start, buffer)
        return [
            *self.fuser.finish(set(state), {})[0],
            burst,
            Routine("compact", state[:1], live, []),
        ]

    def overwrite(
        self, region: Node, writes: dict[Node, Node], tables: dict[Node, Buffer]
    ) -> list[Statement]:
        remaining, keep = region.operands[:2]
        self.define_all(
            [keep, *(x for write in writes.values() for x in write.operands)], remaining
        )
        flags = self.copied(keep, "keep")
        kept, commits = {flags}, {}
        for table, write in writes.items():
            values, rows, _ = write.operands
            places = self.buffers.get(rows) or self.copied(rows, "rows")
            first, *rest = axes_for(values.shape)
            commits[self.copied(values, "new")] = tables[table][[places[[first]], *rest]]
            kept.add(places)
        computing, committing = self.fuser.finish(kept, commits)
        live = [self.buffers[Live()(remaining)], self.buffers[remaining]]
        return [*computing, *committing, Routine("compact", [flags], live, [])]


def _is_heavy(node: Node) -> bool:
    return isinstance(node.op, Reduce | Contract | Scatter) or node.op.region
