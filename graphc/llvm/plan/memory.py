"""The memory plan: where each buffer lives. Buffers that are never live together share a place.

Everything of fixed size lies at a fixed offset in one block, after a few words that Python and the
native code share. What is sized at run time is cut from an arena, and a word holds its address.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from enum import IntEnum

from graphc.llvm.plan.formulas import Buffer
from graphc.llvm.plan.statements import ParallelLoops, Repeat, Schedule, Statement, needs

ALIGNMENT = 64
WORDS_APART = 16
"""Between what two threads write, so that they share no cache line or prefetched pair of them."""


class Word(IntEnum):
    STEP = 0
    """The step to take next. It is left at the first one that was not applied."""
    STOP = 1
    ARENA = 2
    CAPACITY = 3
    TOP = 4
    POOL = 5
    DISPATCH = 6
    POLL = 7
    COUNTDOWN = 8
    """Ticks of work until the next call of POLL, which returns a new countdown, or 0 to stop."""
    UNREAD = 9
    """Takes the address of an input that the program does not use."""
    FINITE = 10
    """Whether the fixed weights of the products that skip zeros are all finite."""
    THREADS = 11
    """How many serve this call. POOL and DISPATCH are used only if they are several."""


_THREAD_WORDS = Word.STEP, Word.TOP, Word.CAPACITY, Word.COUNTDOWN, Word.THREADS


class Status(IntEnum):
    DONE = 0
    HALTED = 1
    ARENA_FULL = 2
    INTERRUPTED = 3


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class MemoryPlan:
    def __init__(self, schedule: Schedule) -> None:
        self.words = len(Word)
        self.size = 0
        """Bytes of the fixed block, not counting the words."""
        self.offsets: dict[Buffer, int] = {}
        self.pointers: dict[Buffer, int] = {}
        """The word that holds the address of each buffer outside the fixed block."""
        self.allocations: dict[Statement, list[Buffer]] = defaultdict(list)
        """What must be cut from the arena before each statement."""
        self.own_words: dict[Repeat, dict[int, int]] = {}
        """For a loop that runs beside others, its own copies of some words. STEP is its round."""

        ports = schedule.ports
        axes = [*schedule.sizes, *(port.axis for port in ports if port.axis is not None)]
        self.bounds = {axis: self._word() for axis in dict.fromkeys(axes)}
        self.arrays = {port: self._word() for port in ports}
        self.strides = {port: self._word() for port in ports if port.axis is None}
        """The word that holds the bytes from one step's value to the next's, which may be 0."""
        self.pointers |= {port.buffer: self._word() for port in ports}
        self.blank_row = self._reserve(
            max((p.buffer.row_bytes for p in ports if p.axis), default=0)
        )
        """Zeros that stand in for ragged data with no rows, of which `Gather` may read one."""
        for group in (schedule.sizes, schedule.constants, schedule.variables):
            self.offsets |= {buffer: self._reserve(buffer.row_bytes) for buffer in group.values()}
        self.scratch = self.size
        """Where the part that no step relies on starts."""
        self._place(schedule.statements)
        self.header = aligned(8 * self.words)

    def _word(self) -> int:
        self.words += 1
        return self.words - 1

    def _reserve(self, size: int) -> int:
        self.size += aligned(size)
        return self.size - aligned(size)

    def _place(self, statements: Sequence[Statement]) -> None:
        last_use = {b: i for i, part in enumerate(statements) for b in needs(part) + part.writes}
        free: dict[Hashable, list[int]] = defaultdict(list)
        ending: dict[int, list[Buffer]] = defaultdict(list)
        for position, statement in enumerate(statements):
            for buffer in statement.writes:
                if buffer in self.offsets or buffer in self.pointers:
                    continue
                places = self.pointers if buffer.rows else self.offsets
                if spare := free[_size_class(buffer)]:
                    places[buffer] = spare.pop()
                elif buffer.rows:
                    places[buffer] = self._word()
                    self.allocations[statement].append(buffer)
                else:
                    places[buffer] = self._reserve(buffer.row_bytes)
                ending[last_use[buffer]].append(buffer)
            if isinstance(statement, Repeat):
                self._place(statement.body)
            elif isinstance(statement, ParallelLoops):
                for loop in statement.loops:
                    self._place_apart(loop)
            for buffer in ending.pop(position, []):
                places = self.pointers if buffer.rows else self.offsets
                free[_size_class(buffer)].append(places[buffer])

    def _place_apart(self, loop: Repeat) -> None:
        self.words += WORDS_APART
        self.own_words[loop] = {word: self._word() for word in _THREAD_WORDS}
        self._place(loop.body)
        self.words += WORDS_APART


def _size_class(buffer: Buffer) -> Hashable:
    if buffer.rows:
        return buffer.rows, buffer.row_bytes
    # A tiny buffer keeps its own place, so that LLVM can hold it in a register.
    return buffer if buffer.row_bytes <= 4 * ALIGNMENT or 0 in buffer.shape else buffer.row_bytes
