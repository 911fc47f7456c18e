"""Notices when other processes take the cores, where one thread beats several."""

from __future__ import annotations

import math

_WINDOW_SECONDS = 0.03
_SHORTEST_REST, _LONGEST_REST = 0.05, 2.0


class Crowding:
    """Watches a thread that should be on a CPU for at least this share of the time."""

    def __init__(self, least_share: float) -> None:
        self.until = -math.inf
        """When, by `time.perf_counter`, threads may be tried again."""
        self._least_share, self._rest = least_share, _SHORTEST_REST
        self._seconds = self._cpu_seconds = 0.0

    def record(self, began: float, ended: float, cpu_seconds: float) -> None:
        self._seconds += ended - began
        self._cpu_seconds += cpu_seconds
        if self._seconds < _WINDOW_SECONDS:
            return
        if self._cpu_seconds < self._least_share * self._seconds:
            self.until, self._rest = ended + self._rest, min(4 * self._rest, _LONGEST_REST)
        else:
            self._rest = _SHORTEST_REST
        self._seconds = self._cpu_seconds = 0.0
