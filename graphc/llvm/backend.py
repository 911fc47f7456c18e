"""The stages of the LLVM backend, from top to bottom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.ir.graph import walk
from graphc.ir.leaves import numpy_dtype
from graphc.ir.node import Node
from graphc.ir.program import Executable, Program
from graphc.llvm import jit
from graphc.llvm.codegen import Codegen
from graphc.llvm.describe import describe
from graphc.llvm.memory import MemoryPlan
from graphc.llvm.scheduler import make_schedule
from graphc.llvm.session import NativeProgram
from graphc.llvm.siblings import join_siblings
from graphc.llvm.sizes import Sizes
from graphc.llvm.target import Target
from graphc.passes import prepare

_TINY_BYTES = 512


def _fitted(target: Target, program: Program) -> Target:
    """A step on tiny arrays waits for each result in turn, so latency counts, not width."""
    if not target.wide_vectors_lag:
        return target
    sizes = Sizes(program.examples)
    for dtype, shape in {node.type for node in walk(program.roots)}:
        size = sizes.elements(shape) * numpy_dtype(dtype).itemsize
        if size > _TINY_BYTES or not all(map(sizes.is_bounded, shape)):
            return target
    return replace(target, most_vector_bytes=32)


def generate(program: Program, target: Target) -> Codegen:
    target = _fitted(target, program)

    def joining_siblings(roots: Sequence[Node]) -> list[Node]:
        return join_siblings(roots, Sizes(program.examples), target)

    schedule = make_schedule(prepare(program, differentiate=True, own=(joining_siblings,)), target)
    return Codegen(schedule, MemoryPlan(schedule), target)


def compile_program(program: Program) -> Executable:
    return NativeProgram(generate(program, jit.target()))


def explain(program: Program, stage: str) -> str:
    codegen = generate(program, jit.target())
    if stage == "schedule":
        return describe(codegen)
    return jit.assembly(codegen.module) if stage == "assembly" else str(codegen.module)
