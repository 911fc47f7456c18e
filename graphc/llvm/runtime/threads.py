"""How many threads LLVM mode may use."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager

from graphc.errors import InputError
from graphc.limits import cpu_quota
from graphc.llvm.plan.machine import MOST_THREADS

_chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Let LLVM mode use up to `n` threads. Results are bit-identical for any number."""
    global _chosen
    _chosen = _checked(n, "the number of threads")


def get_num_threads() -> int:
    """The last `set_num_threads`, else `GRAPHC_NUM_THREADS`, else the process's share of cores."""
    if _chosen is not None:
        return _chosen
    if setting := os.environ.get("GRAPHC_NUM_THREADS", "").strip():
        return _checked(int(setting) if setting.isdecimal() else setting, "GRAPHC_NUM_THREADS")
    return min(usable_cores(), cpu_quota(), MOST_THREADS)


@contextmanager
def one_thread() -> Iterator[None]:
    """Inside, LLVM mode uses no workers."""
    global _chosen
    before, _chosen = _chosen, 1
    try:
        yield
    finally:
        _chosen = before


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _checked(n: object, what: str) -> int:
    is_integer = isinstance(n, numbers.Integral) and not isinstance(n, bool)
    if not is_integer or not 1 <= (count := int(str(n))) <= MOST_THREADS:
        raise InputError(f"{what} must be a whole number from 1 to {MOST_THREADS}, not {n!r}.")
    return count
