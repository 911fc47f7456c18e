"""The stages of the LLVM backend: plan a step, emit it as LLVM IR, compile and load that."""

from __future__ import annotations

from graphc.ir.ensemble import Ensemble
from graphc.ir.program import Executable, Program
from graphc.llvm.emit.step import step_module
from graphc.llvm.plan.describe import describe
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.runtime import jit
from graphc.llvm.runtime.ensemble import NativeEnsemble
from graphc.llvm.runtime.session import NativeProgram


def compile_program(program: Program) -> Executable:
    return _loaded(StepPlan(program, jit.target()))


def compile_ensemble(program: Program) -> Ensemble:
    plan, variables = StepPlan(program, jit.target()), program.placeholders("variable")
    updated = [name for name, variable in variables.items() if variable in program.updates]
    return NativeEnsemble(plan, _loaded(plan), updated)


def _loaded(plan: StepPlan) -> NativeProgram:
    return NativeProgram(plan, jit.load(step_module(plan), ["run"]))


def explain(program: Program, stage: str) -> str:
    plan = StepPlan(program, jit.target())
    if stage == "schedule":
        return describe(plan)
    module = step_module(plan)
    return jit.assembly(module) if stage == "assembly" else str(module)
