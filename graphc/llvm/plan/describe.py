"""A schedule as text: one line a statement."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphc.llvm.plan.formulas import Buffer
from graphc.llvm.plan.nests import LoopNest
from graphc.llvm.plan.statements import (
    Burst,
    Halt,
    Kernel,
    ParallelLoops,
    Range,
    Recurrence,
    Repeat,
    Routine,
    Statement,
)
from graphc.llvm.plan.step import StepPlan


def describe(plan: StepPlan) -> str:
    schedule = plan.schedule
    names = {buffer: name for name, buffer in schedule.variables.items()}
    names |= {port.buffer: port.name for port in schedule.ports}

    def listed(buffers: Sequence[Buffer]) -> str:
        return ", ".join(names.get(buffer, buffer.name) for buffer in buffers)

    def lines(statements: Sequence[Statement], indent: str) -> Iterator[str]:
        for statement in statements:
            flow = f"{listed(statement.writes)} <- {listed(statement.reads)}"
            match statement:
                case Kernel():
                    yield f"{indent}{_loops(statement, *plan.nests[statement])}: {flow}"
                case Routine():
                    yield f"{indent}{statement.name}: {flow}"
                case Recurrence():
                    carries = f"{len(statement.carried)} carries of width {statement.width}"
                    way = "row by row" + " backward" * statement.reverse
                    yield f"{indent}repeat {way}, {carries}: {flow}"
                case Burst():
                    lanes = statement.width if statement.fewest else 1
                    threads = " threads" * statement.is_shared
                    yield f"{indent}many rounds in {lanes} lanes{threads}: {flow}"
                case Halt():
                    yield f"{indent}halt if {listed(statement.reads)}"
                case Repeat():
                    yield f"{indent}repeat{' backward' * statement.reverse}:"
                    yield from lines(statement.body, indent + "  ")
                case ParallelLoops() if plan.threadings[statement]:
                    yield f"{indent}in parallel:"
                    yield from lines(statement.loops, indent + "  ")
                case ParallelLoops():
                    yield from lines(statement.loops, indent)

    return "\n".join(lines(schedule.statements, "")) + "\n"


def _sizes(spans: Sequence[Range]) -> str:
    return ", ".join(f"{'' if isinstance(s.stop, int) else '~'}{s.expected}" for s in spans)


def _loops(kernel: Kernel, nest: LoopNest, *others: LoopNest) -> str:
    words = [f"for [{_sizes(kernel.domain)}]"]
    words += [f"over [{_sizes(kernel.reduced)}]"] if kernel.reduced else []
    words += ["vectors along", "the reduction" if nest.simd.across else f"axis {nest.simd.axis}"]
    words += [f"tile {nest.tile.rows}x{nest.tile.vectors}"]
    words += ["in sections"] if nest.abreast else []
    for other in others:
        assert other.skipping is not None
        words += [f"or 1x{other.tile.vectors} past zeros up to {other.skipping.densest:.0%} full"]
    return " ".join(words + ["threads"] * nest.is_shared)
