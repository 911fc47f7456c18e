"""Notices when other processes take the cores, where one thread beats several."""

from __future__ import annotations

import math

_WINDOW_SECONDS = 0.03
_LEAST_SHARE = 0.7
"""Among other processes, a caller spends more time off the CPU, or waiting for a worker that is."""
_SHORTEST_REST, _LONGEST_REST = 0.05, 2.0


class Crowding:
    """Watches the share of its time that the thread which calls the pool spends on a CPU."""

    def __init__(self) -> None:
        self.until = -math.inf
        """When, by `time.perf_counter`, threads may be tried again."""
        self._rest = _SHORTEST_REST
        self._seconds = self._cpu_seconds = 0.0

    def record(self, began: float, ended: float, cpu_seconds: float) -> None:
        self._seconds += ended - began
        self._cpu_seconds += cpu_seconds
        if self._seconds < _WINDOW_SECONDS:
            return
        if self._cpu_seconds < _LEAST_SHARE * self._seconds:
            self.until, self._rest = ended + self._rest, min(4 * self._rest, _LONGEST_REST)
        else:
            self._rest = _SHORTEST_REST
        self._seconds = self._cpu_seconds = 0.0
