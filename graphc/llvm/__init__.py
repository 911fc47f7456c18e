"""The LLVM backend. It is loaded on first use, so that `import graphc` stays quick."""

from __future__ import annotations

from graphc.ir.ensemble import Ensemble
from graphc.ir.program import Executable, Program


def compile_program(program: Program) -> Executable:
    from graphc.llvm import backend

    return backend.compile_program(program)


def compile_ensemble(program: Program) -> Ensemble:
    from graphc.llvm import backend

    return backend.compile_ensemble(program)


def explain(program: Program, stage: str) -> str:
    """The text of the `schedule`, the `llvm` IR or the `assembly`."""
    from graphc.llvm import backend

    return backend.explain(program, stage)
