"""The execution modes, and the one place where a program is handed to a mode's backend."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from graphc.arguments import Choice
from graphc.driver.ensembles import InTurn
from graphc.driver.lanes import InLanes
from graphc.driver.widths import cpu_width
from graphc.errors import BackendError
from graphc.interrupts import keeping_interrupts
from graphc.ir.ensemble import Ensemble
from graphc.ir.interpreter import InterpretedProgram
from graphc.ir.program import Executable, Program
from graphc.passes import prepare
from graphc.passes.vectorize import Lanes, vectorize


class ExecutionMode(Choice):
    """What does the arithmetic. Its string, in any letter case, serves as well."""

    LLVM = "llvm"
    TORCH = "torch"
    TORCH_EAGER = "torch-eager"
    NUMPY = "numpy"

    @property
    def _uses_torch(self) -> bool:
        return self in (ExecutionMode.TORCH, ExecutionMode.TORCH_EAGER)


class Backend(NamedTuple):
    mode: ExecutionMode
    device: str | None = None

    def key(self) -> Hashable:
        """What a compiled program is for, with the GPU or instruction set that is chosen now."""
        if self.device != "cuda":
            return self, os.environ.get("GRAPHC_ISA")
        from graphc.torch.devices import current_gpu

        return self, current_gpu()

    @keeping_interrupts()
    def compile(self, program: Program) -> Executable:
        if self.mode is ExecutionMode.NUMPY:
            return InterpretedProgram(prepare(program, differentiate=True))
        if self.mode is ExecutionMode.LLVM:
            from graphc import llvm

            return llvm.compile_program(program)
        from graphc import torch

        compiled = self.mode is ExecutionMode.TORCH
        return torch.compile_program(program, compiled=compiled, device=self.device)

    @keeping_interrupts()
    def compile_ensemble(self, program: Program, members: int, varying: frozenset[str]) -> Ensemble:
        """The program for up to that many members, who differ in the `varying` placeholders."""
        if self.mode is ExecutionMode.LLVM:
            from graphc import llvm

            native = llvm.compile_ensemble(program, members, varying)
            return (
                InLanes(native.program, native.lanes, varying, native) if native.lanes else native
            )
        kind = (self.device or "cpu").partition(":")[0]
        width = cpu_width(program, members) if kind == "cpu" else members
        lanes = Lanes(width, first=True, has_float64=kind != "mps")
        program = vectorize(program, lanes, varying)
        return InLanes(program, lanes, varying, self._in_turn(program))

    def _in_turn(self, program: Program) -> Ensemble:
        if self.mode._uses_torch:  # its host never sees a halt, and each lane masks its own updates
            program = replace(program, halt=None)
        return InTurn(program, self.compile(program))


def checked_backend(execution_mode: object, device: object) -> Backend:
    mode = ExecutionMode._parse(execution_mode, "execution mode")
    if device is None:
        return Backend(mode)
    if mode._uses_torch:
        return Backend(mode, f"cuda:{device}" if isinstance(device, int) else str(device))
    if str(device) != "cpu":
        raise BackendError(
            f"the {mode} mode runs on the CPU. For device={str(device)!r}, pass "
            "execution_mode='torch' or 'torch-eager'."
        )
    return Backend(mode)
