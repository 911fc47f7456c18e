"""The stages of the LLVM backend: plan a step, emit it as LLVM IR, compile and load that."""

from __future__ import annotations

from graphc.ir.program import Executable, Program
from graphc.limits import cpu_quota
from graphc.llvm.emit.step import step_module
from graphc.llvm.plan.describe import describe
from graphc.llvm.plan.lanes import plan_ensemble
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.runtime import jit
from graphc.llvm.runtime.ensemble import NativeEnsemble
from graphc.llvm.runtime.session import NativeProgram
from graphc.llvm.runtime.threads import usable_cores


def compile_program(program: Program) -> Executable:
    return _loaded(StepPlan(program, jit.target()))


def compile_ensemble(program: Program, members: int, varying: frozenset[str]) -> NativeEnsemble:
    cores = min(usable_cores(), cpu_quota())  # not the threads, on which no bit may depend
    return ensemble_of(plan_ensemble(program, members, varying, jit.target(), cores))


def ensemble_of(plan: StepPlan) -> NativeEnsemble:
    return NativeEnsemble(plan, _loaded(plan))


def _loaded(plan: StepPlan) -> NativeProgram:
    return NativeProgram(plan, jit.load(step_module(plan), ["run"]))


def explain(program: Program, stage: str) -> str:
    plan = StepPlan(program, jit.target())
    if stage == "schedule":
        return describe(plan)
    module = step_module(plan)
    return jit.assembly(module) if stage == "assembly" else str(module)
