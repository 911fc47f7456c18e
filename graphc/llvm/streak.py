"""Lets brief calls share threads while they come one after the other.

One such call would lose more to the Python that wakes and times the threads than they save. That is
therefore done once for a lap of calls, and the workers spin through the gaps between them. A lap
ends when its cycles are used up, or when a pause has sent the workers to sleep.
"""

from __future__ import annotations

import time

from graphc.llvm.contest import Contest
from graphc.llvm.crowding import Crowding
from graphc.llvm.memory import Word
from graphc.llvm.pool import shared_pool
from graphc.llvm.runtime import PoolWord
from graphc.llvm.sharing import TASK_CYCLES

_LAP_CYCLES, _THREADS, _AWAKE = map(int, (Word.LAP_CYCLES, Word.THREADS, PoolWord.AWAKE))
_CYCLES_FOR_EACH_THREAD = 16_000
_STREAK_CYCLES = 4_000_000
"""Calls that add up to so many are likely to go on long enough to repay waking the workers."""
_SLOWEST_STREAK = 8e8
"""Cycles of calls in a second. With fewer, the workers would spin mostly in vain."""
_CALLS_WITHOUT_THREADS = 1000
"""Where none were to be had, before they are asked for again."""
_LEAST_SHARE = 0.85
"""Of the time on a CPU, for threads that work or spin on cores which nothing else wants."""
_LONGEST_LAP = 0.04
"""Seconds. A longer one has held a real pause, and not just another process's time slice."""


def may_repay_threads(cycles: int, largest_share: float) -> bool:
    """`largest_share` of a call's cycles are in one kernel that threads may share."""
    return cycles >= 2 * _CYCLES_FOR_EACH_THREAD and largest_share * cycles >= 2 * TASK_CYCLES


class Streak:
    """Sets the threads for the brief calls of the session whose fixed block starts with `words`."""

    def __init__(self, words: memoryview) -> None:
        self._words, self._pool = words, shared_pool()
        self._call_cycles = 2 * _CYCLES_FOR_EACH_THREAD
        """Of the longest call. Threads and laps are chosen for it, whichever call begins a lap."""
        self._contest, self._crowding = Contest(), Crowding(_LEAST_SHARE)
        self._began, self._cpu_seconds = time.perf_counter(), 0.0
        self._planned_cycles = words[_LAP_CYCLES] = _STREAK_CYCLES
        self._is_contested = False
        """Whether this lap goes the way that the contest has asked for."""

    def expect(self, cycles: int) -> None:
        """A guess at what some of the calls take on one thread."""
        self._call_cycles = max(self._call_cycles, cycles)

    def count(self, cycles: int) -> None:
        """Before each call."""
        words = self._words
        fell_asleep = words[_THREADS] > 1 and not self._pool.words[_AWAKE]
        if fell_asleep or words[_LAP_CYCLES] <= 0:
            self._begin_lap(is_streak=self._end_lap(fell_asleep=fell_asleep))
        words[_LAP_CYCLES] -= cycles

    def _end_lap(self, *, fell_asleep: bool) -> bool:
        """Whether a streak is likely to follow, as one does after a pause in a streak."""
        began, self._began = self._began, time.perf_counter()
        cycles = self._planned_cycles - self._words[_LAP_CYCLES]
        is_long = cycles >= _STREAK_CYCLES
        is_dense = cycles >= _SLOWEST_STREAK * (self._began - began)
        if self._words[_THREADS] > 1 and self._began - began < _LONGEST_LAP:
            cpu_seconds = time.process_time() - self._cpu_seconds
            self._crowding.record(began, self._began, cpu_seconds / self._words[_THREADS])
        # A pause says nothing about either way, unless it came too soon to repay the waking.
        if self._is_contested and (is_dense or not is_long):
            self._contest.record(began, self._began, max(cycles // self._call_cycles, 1), cycles)
        return is_long and (is_dense or fell_asleep)

    def _begin_lap(self, *, is_streak: bool) -> None:
        contest, words, threads = self._contest, self._words, 1
        self._pool = pool = shared_pool()
        if is_streak and contest.with_threads and self._began >= self._crowding.until:
            self._cpu_seconds = time.process_time()
            threads = pool.wake(self._call_cycles // _CYCLES_FOR_EACH_THREAD)
        words[Word.POOL], words[Word.DISPATCH] = pool.address, pool.dispatch
        words[_THREADS] = threads
        self._is_contested = is_streak and contest.with_threads == (threads > 1)
        calls = _CALLS_WITHOUT_THREADS if is_streak else 0
        if self._is_contested:
            calls = contest.steps_in_lap()
        self._planned_cycles = words[_LAP_CYCLES] = max(calls * self._call_cycles, _STREAK_CYCLES)
