"""All that is decided about a step before any code is written, in the order that it is decided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from graphc.ir.graph import walk
from graphc.ir.leaves import EXAMPLES, numpy_dtype
from graphc.ir.node import Node
from graphc.ir.program import Program
from graphc.llvm.plan.attention import Attend
from graphc.llvm.plan.channels import arrange_products
from graphc.llvm.plan.convolutions import lower_windows
from graphc.llvm.plan.cost import TASK_CYCLES
from graphc.llvm.plan.formulas import buffer_of
from graphc.llvm.plan.layouts import choose_layouts, stored_by_columns
from graphc.llvm.plan.machine import Core, Machine, Target
from graphc.llvm.plan.memory import MemoryPlan
from graphc.llvm.plan.nests import LoopNest
from graphc.llvm.plan.parallel_loops import choose_threading
from graphc.llvm.plan.scheduler import make_schedule
from graphc.llvm.plan.sharing import is_worth_sharing, visits_pairs
from graphc.llvm.plan.siblings import join_siblings
from graphc.llvm.plan.sizes import Sizes
from graphc.llvm.plan.sparsity import factors, skipping_nest
from graphc.llvm.plan.statements import (
    Burst,
    Kernel,
    ParallelLoops,
    Recurrence,
    Repeat,
    SmallLoop,
    flatten,
)
from graphc.llvm.plan.sums import regroup_sums
from graphc.llvm.plan.tiling import choose_nest
from graphc.passes import fuse_updates, prepare
from graphc.passes.vectorize import Lanes

_TINY_BYTES = 512
"""A step on no larger array waits for each result in turn, so latency counts and width does not."""


class StepPlan:
    def __init__(self, program: Program, target: Target, lanes: Lanes | None = None) -> None:
        """With `lanes`, the program has been vectorized for them."""
        self.program, self.lanes = program, lanes
        sizes = Sizes(program.examples)
        self.target, self.examples = target, sizes.examples
        self.machine = machine = _machine(program, sizes, target.core, lanes is not None)

        def joining_siblings(roots: Sequence[Node]) -> list[Node]:
            return join_siblings(roots, sizes, machine)

        program = prepare(fuse_updates(program), differentiate=True, own=(joining_siblings,))
        roots = arrange_products(lower_windows(program.roots), machine)
        roots = regroup_sums(roots, sizes, stored_by_columns(roots, sizes, machine))
        roots, layouts = choose_layouts(roots, sizes, machine)
        self.schedule = make_schedule(program.transformed(lambda _: roots), sizes, layouts, machine)
        self.memory = MemoryPlan(self.schedule)

        statements = list(flatten(self.schedule.statements))
        kernels = [x for x in statements if isinstance(x, Kernel)]
        firsts: dict[Hashable, Kernel] = {}
        fixed = self.schedule.fixed_weights
        self.first_like = {
            k: firsts.setdefault((k.signature(), *(b in fixed for b in k.buffers)), k)
            for k in kernels
        }
        """Kernels that differ only in their buffers share their nests and their code."""
        nests = {kernel: self._nests(kernel) for kernel in firsts.values()}
        on_pairs = [kernel for kernel in nests if visits_pairs(kernel, sizes.examples)]
        is_long = any(nest.is_shared for choices in nests.values() for nest in choices)
        for kernel in on_pairs if is_long else []:  # pairs may be far more than were guessed
            nests[kernel] = [x._replace(is_shared=not kernel.collides) for x in nests[kernel]]
        self.nests = {kernel: nests[first] for kernel, first in self.first_like.items()}
        """For each kernel, the dense nest, and then any that the run may choose to skip zeros."""
        dense = {kernel: choices[0] for kernel, choices in self.nests.items()}
        groups = [x for x in statements if isinstance(x, ParallelLoops)]
        self.threadings = {group: choose_threading(group, dense) for group in groups}

        self.cycles = sum(nest.cycles + 10 for nest in dense.values())  # a call takes 10
        self.cycles += sum(x.cycles for x in statements if isinstance(x, Recurrence))
        shares_rows = any(isinstance(x, Burst) and x.is_shared for x in statements)
        passes = [x for x in statements if isinstance(x, Attend)]
        self.cycles += sum(x.cycles for x in passes)
        on_open_pairs = bool(on_pairs) or any(x.op.lengths is None for x in passes)
        shares_rows |= any(x.op.lengths is None or x.cycles >= 2 * TASK_CYCLES for x in passes)
        self.uses_threads = is_long or shares_rows or any(self.threadings.values())
        self.has_small_loops = any(isinstance(x, SmallLoop) for x in statements)
        self.has_loops = any(isinstance(statement, Repeat) for statement in statements)
        self.is_open_ended = self.has_loops or bool(self.memory.bounds.keys() - {EXAMPLES})
        """Whether the data decides how long a step takes."""
        self.is_linear = not (self.has_loops or on_open_pairs)
        """Whether that time is in proportion to the step's rows."""
        wide = (factors(k, x.simd)[1] for k, choices in self.nests.items() for x in choices[1:])
        self.trusted_weights = {fixed[buffer] for buffer in map(buffer_of, wide) if buffer in fixed}
        """Fixed weights that skipping zeros takes to be finite. A session checks them."""

    def _nests(self, kernel: Kernel) -> list[LoopNest]:
        nests = [choose_nest(kernel, self.machine)]
        if sparse := skipping_nest(kernel, nests[0], self.machine, self.schedule.fixed_weights):
            nests = [nest._replace(in_order=True) for nest in (*nests, sparse)]
        return [nest._replace(is_shared=is_worth_sharing(kernel, nest)) for nest in nests]


def _machine(program: Program, sizes: Sizes, core: Core, has_lanes: bool) -> Machine:
    nodes = walk(program.roots)
    dtypes = Counter(node.dtype for node in nodes)
    element_bytes = 8 if dtypes["float64"] > dtypes["float32"] else 4
    is_tiny = not has_lanes and all(
        sizes.elements(shape) * numpy_dtype(dtype).itemsize <= _TINY_BYTES
        and all(map(sizes.is_bounded, shape))
        for dtype, shape in {node.type for node in nodes}
    )
    vector_bytes = core.prompt_bytes if is_tiny else core.vector_bytes
    return Machine(core, element_bytes, vector_bytes // element_bytes)
