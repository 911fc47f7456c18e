"""Times a program with threads and without, and keeps to the quicker. The results are the same.

No plan can know which wins: other processes may hold the cores, and a cache line takes several
times as long to reach a core on another die.
"""

from __future__ import annotations

import math

_SLICE_SECONDS = 0.004
"""The least time that is judged: long beside a worker's waking, and about one turn of Linux's."""
_LEAST_PATIENCE, _FIRST_PATIENCE, _MOST_PATIENCE = 2, 8, 128
"""Slices between trials. A win is soon checked, and in the long run trials take about 1%."""


class Governor:
    """One way runs slice after slice. Now and then the other gets one slice to beat its pace."""

    def __init__(self) -> None:
        self.with_threads = True
        self._is_cold = True
        """Threads' first steps are not judged: the workers wake, and the weights move to them."""
        self._step_seconds = 0.0
        self._slices, self._seconds, self._rows = 0.0, 0.0, 0
        """Since the way last changed."""
        self._patience = _FIRST_PATIENCE
        self._pace_to_beat: float | None = None
        """During a trial, the other way's seconds for each row."""

    def steps_in_slice(self) -> int:
        return math.ceil(_SLICE_SECONDS / self._step_seconds) if self._step_seconds else 1

    def record(self, seconds: float, steps: int, rows: int) -> None:
        """Of steps that were taken as `with_threads` said. A slice may span several calls."""
        self._step_seconds = max(seconds / steps, self._step_seconds / 2)  # one may be short
        if self._is_cold:
            self._is_cold = False
            return
        self._slices += min(seconds / _SLICE_SECONDS, 1)
        self._seconds, self._rows = self._seconds + seconds, self._rows + max(rows, 1)
        pace, to_beat = self._seconds / self._rows, self._pace_to_beat
        if self._slices < (self._patience if to_beat is None else 1):
            return
        if to_beat is None:
            self._change_way(pace)
        elif pace < to_beat:
            self._patience, self._pace_to_beat = _LEAST_PATIENCE, None
        else:
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
            self._change_way(None)

    def _change_way(self, pace_to_beat: float | None) -> None:
        self.with_threads, self._pace_to_beat = not self.with_threads, pace_to_beat
        self._is_cold = self.with_threads
        self._slices, self._seconds, self._rows = 0.0, 0.0, 0
