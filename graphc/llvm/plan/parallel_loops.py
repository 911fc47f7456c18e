"""Finds loops that do not depend on each other, such as the two directions of a recurrent net.

A round is mostly too short for threads to share. A whole loop for each thread needs no waiting.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphc.llvm.plan.cost import TASK_CYCLES
from graphc.llvm.plan.machine import MOST_THREADS
from graphc.llvm.plan.nests import LoopNest
from graphc.llvm.plan.sizes import ROWS_PER_EXAMPLE
from graphc.llvm.plan.statements import Footprint, Kernel, ParallelLoops, Repeat, Statement

_LEAST_CYCLES = 10 * TASK_CYCLES
"""A shorter loop would not repay bringing its tables to another core."""
_MOST_LOOPS = 8
"""All of their inputs are in memory at once."""


def group_loops(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Each loop is put off until something depends on it, and runs with those that have come.

    No variable may change in `statements`: a loop can run out of arena and have them taken again.
    """
    loops: list[Repeat] = []
    footprint = Footprint()
    for statement in statements:
        if footprint.clashes_with(statement) or len(loops) == _MOST_LOOPS:
            yield from _together(loops)
            loops, footprint = [], Footprint()
        if isinstance(statement, Repeat) and _can_pause(statement):
            loops.append(statement)
            footprint.add(statement)
        else:
            yield statement
    yield from _together(loops)


def _can_pause(loop: Repeat) -> bool:
    """Only the calling thread can look for signals, so the others must soon come to a stop."""
    return loop.count is not None and not any(isinstance(part, Repeat) for part in loop.body)


def _together(loops: list[Repeat]) -> Sequence[Statement]:
    return [ParallelLoops(loops)] if len(loops) > 1 else loops


class Threading(NamedTuple):
    """When, at run time, each of a group's loops gets a thread of its own."""

    round_cycles: list[int]
    least_work: int
    """The cycles of all rounds, from which the loops get threads of their own."""
    most_threads: int
    """With more, it is quicker to take the loops in turn and share each of their rounds."""


def choose_threading(group: ParallelLoops, nests: Mapping[Kernel, LoopNest]) -> Threading | None:
    """None if no two of the loops are expected to be long."""
    bodies = [[nests[x] for x in loop.body if isinstance(x, Kernel)] for loop in group.loops]
    cycles = [1 + int(sum(nest.cycles for nest in body)) for body in bodies]
    *_, second_longest, longest = sorted(cycles)
    if second_longest * ROWS_PER_EXAMPLE < _LEAST_CYCLES:
        return None
    # Sharing a round among n threads gains about (n + 1) / 2, which from here on equals our gain.
    break_even = round(2 * sum(cycles) / longest - 1)
    tasks = [nest.cycles // TASK_CYCLES for body in bodies for nest in body if nest.is_shared]
    most_threads = break_even - 1 if max(tasks, default=0) >= break_even else MOST_THREADS
    return Threading(cycles, len(cycles) * _LEAST_CYCLES, most_threads)
