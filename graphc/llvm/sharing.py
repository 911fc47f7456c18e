"""Decides which kernels threads share.

What one core writes and another reads must travel between their caches. For a small weight that is
learned from a row or two at a time, that takes longer than all of the arithmetic on it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import replace

from graphc.llvm.formulas import Buffer
from graphc.llvm.sizes import ROWS_PER_EXAMPLE
from graphc.llvm.statements import Kernel, Schedule, expected_points
from graphc.llvm.target import L2_BYTES
from graphc.llvm.tiling import Plan, domain_of, panel_vectors

TASK_CYCLES = 4000
"""The least work that is worth handing to another core."""
_CYCLES_TO_MOVE_A_BYTE = 0.25
"""From one core's cache to another's, and back."""
_NEGLIGIBLE = 10
"""Beside work that takes this many times as long, a move does not count."""


def expected_units(kernel: Kernel, plan: Plan) -> int:
    sizes = [span.expected for span in domain_of(kernel)]
    units = math.prod(sizes[axis] for axis in plan.outer)
    if plan.by_panel:
        units *= -(-sizes[plan.column] // (plan.tile.vectors * plan.lanes))
        units *= 1 if plan.row is None else -(-sizes[plan.row] // plan.block)
    return max(units, 1)


def visits_pairs(kernel: Kernel, examples: int) -> bool:
    """Of rows of two ragged axes. Chunks and joined axes only add a little to those of one."""
    open_spans = (x for x in kernel.domain + kernel.reduced if not isinstance(x.stop, int))
    return expected_points(open_spans) > 4 * ROWS_PER_EXAMPLE * examples


def shared_if_long(kernel: Kernel, plan: Plan) -> bool:
    """Whether threads may share a kernel on its own. Its sizes at run time decide if they do."""
    if kernel.collides:
        return False
    is_open = any(not isinstance(span.stop, int) for span in kernel.domain)
    return plan.cycles >= 2 * TASK_CYCLES and (is_open or expected_units(kernel, plan) > 1)


def keeping_panels(kernel: Kernel, plan: Plan, learned: Container[Buffer]) -> Plan:
    """Threads update a weight panel by panel. Unless its rows are many, a product follows suit."""
    if plan.row is None or kernel.domain[plan.row].expected <= plan.block:
        return plan
    for weight in kernel.reads:
        is_cut = weight in learned and panel_vectors(kernel, plan, [weight])
        if is_cut and plan.cycles <= _NEGLIGIBLE * _CYCLES_TO_MOVE_A_BYTE * weight.row_bytes:
            return replace(plan, panels_first=True)
    return plan


def share(plans: Mapping[Kernel, Plan], schedule: Schedule) -> dict[Kernel, Plan]:
    shared = {k: replace(plan, is_shared=shared_if_long(k, plan)) for k, plan in plans.items()}
    if any(plan.is_shared for plan in shared.values()):  # pairs may be far more than were guessed
        on_pairs = (k for k in plans if visits_pairs(k, schedule.examples) and not k.collides)
        shared |= {k: replace(plans[k], is_shared=True) for k in on_pairs}
    for weight, kernels in _learned_weights(schedule).items():
        users = {kernel: plans[kernel] for kernel in kernels}
        if sum(plan.cycles for plan in users.values()) > _CYCLES_TO_MOVE_A_BYTE * weight.row_bytes:
            continue
        if tasks := _common_tasks(weight, users):
            shared |= {k: _in_whole_panels(k, plan, tasks) for k, plan in users.items()}
        elif weight.row_bytes <= 2 * L2_BYTES:  # a larger one stays in no core's cache anyway
            shared |= {k: replace(plan, is_shared=False) for k, plan in users.items()}
    return shared


def _learned_weights(schedule: Schedule) -> dict[Buffer, list[Kernel]]:
    """Each with its kernels. One that a loop reads repays its move, and so is left out."""
    learned = schedule.learned_weights
    users: dict[Buffer, list[Kernel]] = {}
    for statement in schedule.statements:
        if not isinstance(statement, Kernel):
            learned -= set(statement.reads)
            continue
        for buffer in statement.buffers:
            users.setdefault(buffer, []).append(statement)
    return {buffer: kernels for buffer, kernels in users.items() if buffer in learned}


def _common_tasks(weight: Buffer, users: Mapping[Kernel, Plan]) -> int:
    """Into how many runs of the weight's panels to cut all of its kernels, or else 0."""
    if weight.panels is None or any(kernel.collides for kernel in users):
        return 0
    for kernel, plan in users.items():
        takes_panels = plan.by_panel and not plan.outer and not plan.across
        if not takes_panels or panel_vectors(kernel, plan, [weight]) != plan.tile.vectors:
            return 0
    kernel, plan = next(iter(users.items()))
    columns, width = kernel.domain[plan.column].expected, weight.panels.width
    panels = -(-columns // width)
    # The share of the work that a second thread would take must repay handing it over.
    handed_over = min(panels // 2 * width, columns - panels // 2 * width) / columns
    cycles = sum(plan.cycles for plan in users.values()) / len(users)
    return min(panels, int(cycles // TASK_CYCLES)) if cycles * handed_over >= TASK_CYCLES else 0


def _in_whole_panels(kernel: Kernel, plan: Plan, tasks: int) -> Plan:
    rows = 1 if plan.row is None else kernel.domain[plan.row].expected
    block = -(-max(rows, 1) // plan.tile.rows) * plan.tile.rows
    whole = replace(plan, block=block, evens_blocks=False, panels_first=True)
    return replace(whole, is_shared=True, tasks=tasks)
