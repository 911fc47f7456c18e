"""The passes. Each takes the roots of a graph and returns those of a new one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphc.ir.elementwise import Cast
from graphc.ir.example import TRAINING, Named
from graphc.ir.graph import rewrite
from graphc.ir.leaves import Constant, Placeholder, constant
from graphc.ir.node import DType, IRError, Node
from graphc.ir.program import Program
from graphc.ir.verifier import verify_program
from graphc.passes import autodiff
from graphc.passes.attention import lower_attention
from graphc.passes.autodiff import reached, upstream
from graphc.passes.batch import Batcher
from graphc.passes.convolutions import expose_convolutions
from graphc.passes.fission import fission
from graphc.passes.lift import lift, prune
from graphc.passes.merge import merge_loops
from graphc.passes.perturb import perturb, require_uncoupled
from graphc.passes.products import find_products
from graphc.passes.simplify import simplify
from graphc.passes.trim import trim
from graphc.passes.updates import fuse_updates

__all__ = ["Batcher", "fuse_updates", "merge_loops", "prepare", "reached", "specialize", "upstream"]

Pass = Callable[[Sequence[Node]], Sequence[Node]]

RECOGNIZE: tuple[Pass, ...] = (simplify, find_products, expose_convolutions)
OPTIMIZE: tuple[Pass, ...] = (simplify, prune, lift, fission, simplify)
DIFFERENTIATE: tuple[Pass, ...] = (autodiff.differentiate, trim, *OPTIMIZE)


def specialize(
    roots: Sequence[Node], dtype: DType, training: bool, derivatives: int = 2
) -> list[Node]:
    """Fix the precision and the training flag of a per-example graph, and drop its names.

    Its derivatives become regions first, while names still tell equal values apart.
    `derivatives` is the most times that the batched graph will be differentiated.
    """

    def rule(node: Node, operands: list[Node]) -> Node:
        op = node.op
        if node is TRAINING:
            return constant(training, "bool")
        if isinstance(op, Named):
            return operands[0]
        if isinstance(op, Constant) and op.dtype == "float":
            return constant(op.array, dtype)
        if isinstance(op, Placeholder | Cast) and op.dtype == "float":
            return replace(op, dtype=dtype)(*operands)
        return node.with_operands(operands)

    roots = simplify(rewrite(perturb(roots), rule))
    require_uncoupled(roots)
    return lower_attention(roots, derivatives)


def prepare(program: Program, *, differentiate: bool, own: tuple[Pass, ...] = ()) -> Program:
    """Take a batched program to the form that backends lower, verifying it after each pass.

    A backend's `own` passes come before differentiation.
    """
    if program.is_prepared:
        return program
    verify_program(program)
    for run_pass in RECOGNIZE + OPTIMIZE + own + (DIFFERENTIATE if differentiate else ()):
        try:
            before, program = program.roots, program.transformed(run_pass)
            if program.roots != before:
                verify_program(program)
        except IRError as error:
            raise IRError(f"the pass `{run_pass.__name__}` broke the program: {error}") from error
    return program
