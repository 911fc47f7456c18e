"""A schedule as text: one line a statement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphc.llvm.codegen import Codegen
from graphc.llvm.formulas import Buffer
from graphc.llvm.statements import Halt, Kernel, Range, Repeat, Routine, SideBySide, Statement
from graphc.llvm.tiling import Tile


def describe(codegen: Codegen) -> str:
    schedule = codegen.schedule
    names = {buffer: name for name, buffer in schedule.variables.items()}
    names |= {port.buffer: port.name for port in schedule.ports}

    def listed(buffers: Sequence[Buffer]) -> str:
        return ", ".join(names.get(buffer, buffer.name) for buffer in buffers)

    def lines(statements: Sequence[Statement], indent: str) -> Iterator[str]:
        for statement in statements:
            flow = f"{listed(statement.writes)} <- {listed(statement.reads)}"
            match statement:
                case Kernel():
                    yield f"{indent}{_nest(statement, codegen)}: {flow}"
                case Routine():
                    yield f"{indent}{statement.name}: {flow}"
                case Halt():
                    yield f"{indent}halt if {listed(statement.reads)}"
                case Repeat():
                    yield f"{indent}repeat{' backward' * statement.reverse}:"
                    yield from lines(statement.body, indent + "  ")
                case SideBySide() if codegen.strand_plans[statement]:
                    yield f"{indent}side by side:"
                    yield from lines(statement.loops, indent + "  ")
                case SideBySide():
                    yield from lines(statement.loops, indent)

    return "\n".join(lines(schedule.statements, "")) + "\n"


def _sizes(spans: Sequence[Range]) -> str:
    return ", ".join(f"{'' if isinstance(s.stop, int) else '~'}{s.expected}" for s in spans)


def _shape(tile: Tile) -> str:
    return f"{tile.rows}x{tile.vectors}"


def _nest(kernel: Kernel, codegen: Codegen) -> str:
    plan = codegen.plans[kernel]
    words = [f"for [{_sizes(kernel.domain)}]"]
    words += [f"over [{_sizes(kernel.reduced)}]"] if kernel.reduced else []
    words += ["vectors along the reduction" if plan.across else f"vectors along axis {plan.column}"]
    words += [f"tile {_shape(plan.tile)}"]
    if sparse := codegen.sparse_plans.get(kernel):
        tiles = "/".join(map(_shape, dict.fromkeys([sparse.tall, sparse.tile])))
        words += [f"or {tiles} past zeros up to {sparse.densest:.0%} full"]
    return " ".join(words + ["threads"] * plan.is_shared)
