"""The text of a program at each stage of compiling it."""

from __future__ import annotations

from graphc.arguments import unknown
from graphc.driver.query import Query
from graphc.ir.leaves import Placeholder
from graphc.ir.printer import format_graph, format_program
from graphc.ir.program import Program
from graphc.passes import prepare

STAGES = ("graph", "batched", "ir", "schedule", "llvm", "assembly")


def explain(query: Query, program: Program, stage: str) -> str:
    match str(stage).lower():
        case "graph":
            roots = {f"output {field.name!r}": node for field, node in query.results.items()}
            if query.loss is not None:
                roots["loss"] = query.loss
            for state, value in query.states.items():
                assert isinstance(state.op, Placeholder)
                roots[f"update {state.op.name!r}"] = value
            return format_graph(roots)
        case "batched":
            return format_program(program)
        case "ir":
            return format_program(prepare(program, differentiate=True))
        case "schedule" | "llvm" | "assembly" as native:
            from graphc import llvm

            return llvm.explain(program, native)
    raise unknown("stage", stage, STAGES)
