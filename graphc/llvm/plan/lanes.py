"""Chooses whether an ensemble's members go one at a time, or fill the lanes of vectors.

In lanes, no vector is left part empty, no sum runs across one, and the members' chains of dependent
instructions overlap. Alone, a member has its products tiled and its weights in a nearer cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from graphc.ir.arrays import fixed_size
from graphc.ir.program import Program
from graphc.llvm.plan.cost import instructions
from graphc.llvm.plan.machine import L1_BYTES, L2_BYTES, Target
from graphc.llvm.plan.sizes import ROWS_PER_EXAMPLE, Sizes
from graphc.llvm.plan.statements import (
    Kernel,
    ParallelLoops,
    Recurrence,
    Repeat,
    SmallLoop,
    Statement,
    expected_points,
)
from graphc.llvm.plan.step import StepPlan
from graphc.passes.vectorize import Lanes, vectorize

_MOST_VECTORS = 4
"""Of a group of members. So many chains fill a core."""
_LATENCY_CYCLES = 12
"""From a kernel's stores to the first results of the next, or from one round's to the next's."""
_CYCLES_TO_LAY_AN_ELEMENT = 2
"""Of the data that differs by member, unless an earlier pass has laid it in lanes already."""
_CYCLES_TO_RETURN_AN_ELEMENT = 8
"""Of an output by example, which NumPy takes out of its lane."""
_LONGEST_OF_MANY = 3
"""A loop that runs until its slowest lane is done takes about so many times the rounds."""
_MARGIN = 1.2
"""By which lanes must win, since they also compute their padding."""


def plan_ensemble(
    program: Program, members: int, varying: Collection[str], target: Target, cores: int
) -> StepPlan:
    """The plan for one member, or if that is slower, for a group of them in `lanes`."""
    alone = StepPlan(program, target)
    vector = target.core.vector_bytes // alone.machine.element_bytes
    lanes = Lanes(vector * _vectors(alone, math.ceil(members / vector), vector, cores))
    share = math.ceil(members / lanes.width / cores) / math.ceil(members / cores)
    """The groups that a core would take, for each member that it would take instead."""
    to_beat = _cycles(alone.schedule.statements, lambda x: alone.nests[x][0].cycles) / _MARGIN
    to_beat -= _rearranging_cycles(program, varying)
    vectors = lanes.width // vector
    at_best = _cycles(alone.schedule.statements, lambda x: vectors * _instructions(x) / 4)
    if at_best * share >= to_beat or _variable_bytes(alone) * lanes.width > L2_BYTES:
        return alone
    group = StepPlan(vectorize(program, lanes, varying), target, lanes)
    cycles = _cycles(
        group.schedule.statements, lambda x: group.nests[x][0].cycles, _LONGEST_OF_MANY
    )
    return group if cycles * share < to_beat else alone


def _vectors(alone: StepPlan, filled: int, vector: int, cores: int) -> int:
    """As many as leave the variables in L1 and a group for each core, in groups of equal size."""
    fitting = L1_BYTES // max(_variable_bytes(alone) * vector, 1)
    most = max(min(_MOST_VECTORS, fitting), 1)
    groups = cores * math.ceil(filled / cores / most)
    return math.ceil(filled / groups)


def _variable_bytes(plan: StepPlan) -> int:
    return plan.machine.element_bytes * sum(
        fixed_size(buffer.shape) for buffer in plan.schedule.variables.values()
    )


def _rearranging_cycles(program: Program, varying: Collection[str]) -> int:
    size = Sizes(program.examples).elements
    laid = sum(size(x.shape) for name, x in program.placeholders("data").items() if name in varying)
    returned = sum(size(x.shape) for x, axis in program.outputs.values() if axis is not None)
    return _CYCLES_TO_LAY_AN_ELEMENT * laid + _CYCLES_TO_RETURN_AN_ELEMENT * returned


def _instructions(kernel: Kernel) -> int:
    """If no vector were used, and no load saved."""
    results = instructions(x for store in kernel.stores for x in (store.place, store.value))
    each = results + expected_points(kernel.reduced) * instructions(kernel.terms)
    return expected_points(kernel.domain) * each


def _cycles(
    statements: Sequence[Statement], of_kernel: Callable[[Kernel], float], waiting: int = 1
) -> float:
    """`waiting` multiplies the rounds of a loop whose count is not known at its start."""
    total = 0.0
    for statement in statements:
        if isinstance(statement, Kernel):
            total += of_kernel(statement) + _LATENCY_CYCLES
        elif isinstance(statement, SmallLoop):
            rounds = ROWS_PER_EXAMPLE if isinstance(statement, Recurrence) else 1
            total += max(statement.cycles, rounds * _LATENCY_CYCLES)
        elif isinstance(statement, Repeat):
            rounds = ROWS_PER_EXAMPLE * (waiting if statement.count is None else 1)
            total += rounds * _cycles(statement.body, of_kernel, waiting)
        elif isinstance(statement, ParallelLoops):
            total += _cycles(statement.loops, of_kernel, waiting)
    return total
