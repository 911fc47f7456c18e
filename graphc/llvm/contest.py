"""Times a program with threads and without, and keeps to the quicker. The results are the same.

No plan can know which wins where steps are short: a cache line takes several times as long to reach
a core on another die, and a virtual machine's cores move from die to die while it runs.
"""

from __future__ import annotations

import math

_LAP_SECONDS, _TRIAL_LAP_SECONDS = 0.01, 0.002
_FIRST_REST = _PAUSE = 0.01
_REST_PER_SECOND_LOST = 200
_LONGEST_STEP = 0.005
"""Seconds. Threads repay a longer step on any machine, and to try it without would cost much."""


class Contest:
    """The leader runs lap after lap. After each rest, the other way gets two laps to beat it.

    A way is judged by the better of its last two laps, since one may start cold or be interrupted.
    """

    def __init__(self) -> None:
        self.with_threads = self._threads_lead = True
        self._step_seconds = math.inf
        self._ended = 0.0
        self._lap = 0.0, 0
        """The seconds and the rows so far."""
        self._last_pace = math.inf
        self._paces = {True: math.inf, False: math.inf}
        """Seconds for each row."""
        self._rest = self._until_trial = _FIRST_REST

    def begin_call(self, now: float) -> None:
        """Cores that have slept may wake anywhere, so threads get a new trial."""
        if now - self._ended > _PAUSE and not self._threads_lead and not self.with_threads:
            self._change_way()

    def steps_in_lap(self) -> int:
        seconds = _LAP_SECONDS if self.with_threads == self._threads_lead else _TRIAL_LAP_SECONDS
        return max(math.ceil(seconds / self._step_seconds), 1)

    def record(self, began: float, ended: float, steps: int, rows: int) -> None:
        """Of steps that were taken as `with_threads` said. A lap may span several calls."""
        self._ended, self._step_seconds = ended, max((ended - began) / steps, 1e-9)
        lap_seconds, lap_rows = self._lap[0] + ended - began, self._lap[1] + rows
        if lap_seconds < _TRIAL_LAP_SECONDS / 2:
            self._lap = lap_seconds, lap_rows
            return
        before, pace = self._last_pace, lap_seconds / lap_rows
        self._last_pace, self._lap = pace, (0.0, 0)
        if before < math.inf:
            self._paces[self.with_threads] = min(before, pace)
            self._choose(lap_seconds)

    def _choose(self, lap_seconds: float) -> None:
        leading, other = self._paces[self._threads_lead], self._paces[not self._threads_lead]
        if other < leading:
            self._threads_lead = not self._threads_lead
            self._rest = self._until_trial = _FIRST_REST
        elif self.with_threads == self._threads_lead:
            starts_over = self._threads_lead and self._step_seconds > _LONGEST_STEP
            self._until_trial = self._rest if starts_over else self._until_trial - lap_seconds
        else:
            lost = 2 * lap_seconds * (1 - leading / other)
            longest = max(_REST_PER_SECOND_LOST * lost, 10 * _FIRST_REST)
            self._rest = self._until_trial = min(10 * self._rest, longest)
        way = self._threads_lead if self._until_trial > 0 else not self._threads_lead
        if way != self.with_threads:
            self._change_way()

    def _change_way(self) -> None:
        self.with_threads, self._lap = not self.with_threads, (0.0, 0)
        self._step_seconds = self._last_pace = math.inf
