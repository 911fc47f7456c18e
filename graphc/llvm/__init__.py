"""The LLVM backend. It is loaded on first use, so that `import graphc` stays quick."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphc.ir.program import Executable, Program

if TYPE_CHECKING:
    from graphc.llvm.runtime.ensemble import NativeEnsemble


def compile_program(program: Program) -> Executable:
    from graphc.llvm import backend

    return backend.compile_program(program)


def compile_ensemble(program: Program, members: int, varying: frozenset[str]) -> NativeEnsemble:
    """If the result has `lanes`, its own members are groups, and its `program` is vectorized."""
    from graphc.llvm import backend

    return backend.compile_ensemble(program, members, varying)


def explain(program: Program, stage: str) -> str:
    """The text of the `schedule`, the `llvm` IR or the `assembly`."""
    from graphc.llvm import backend

    return backend.explain(program, stage)
