"""The torch modes, and the exchange of models with PyTorch.

`lowering` says which torch call each op is, and `emitter` joins those calls into FX modules.
`pipeline` cuts a program into such modules wherever Python must take part, and `session` runs it
step by step.
"""

from __future__ import annotations

from graphc.errors import BackendError

try:
    import torch
except ImportError as error:
    raise BackendError(
        "this needs PyTorch, which cannot be imported. Install it with `pip install torch`, "
        "or use execution_mode='llvm'."
    ) from error

from graphc.ir.graph import walk
from graphc.ir.program import Executable, Program
from graphc.passes import merge_loops, prepare
from graphc.torch.compiler import require_compiler
from graphc.torch.devices import find_device, require_float64
from graphc.torch.session import TorchProgram
from graphc.torch.sliding import find_convolutions

__all__ = ["compile_program"]


def compile_program(
    program: Program, *, compiled: bool, device: str | torch.device | None = None
) -> Executable:
    """`program` on `device`, differentiated by torch, and under `torch.compile` if `compiled`."""
    found = find_device(device)
    if any(node.dtype == "float64" for node in walk(program.roots)):
        require_float64(found)
    if compiled:
        require_compiler(found)
    prepared = prepare(program, differentiate=False, own=(merge_loops,))
    return TorchProgram(prepared.transformed(find_convolutions), compiled=compiled, device=found)
