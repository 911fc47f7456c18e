"""What graphc refuses to build or load, which is well above real use, and what the host allows."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

if sys.platform == "linux":
    import resource

MAX_OPERATIONS = 250_000
"""Primitive ops in one composition, with nested ones written out. A dense layer has about six."""

MAX_NESTING = 16
"""Loops and branches inside one another."""

MAX_RANK = 16
"""Axes of one value."""

MAX_ELEMENTS = 2**31 - 1
"""Elements of one weight, or of one example's value with each ragged axis counted as 1."""

MAX_PLANNED_BYTES = 2**40
"""The weights and all of one example's values together, counted in the same way."""


def memory_limit() -> int:
    """The most bytes that one more allocation could have.

    That is the machine's memory, or on Linux what is left under a lower limit of the process or of
    its cgroup. Other processes' use is left out, so that it cannot change what graphc chooses.
    """
    if sys.platform == "win32":  # which refuses an allocation that it cannot back
        return MAX_PLANNED_BYTES
    page = os.sysconf("SC_PAGE_SIZE")
    room = os.sysconf("SC_PHYS_PAGES") * page
    if sys.platform == "linux":
        with open("/proc/self/statm", "rb", buffering=0) as file:
            mapped, resident, shared, _, _, data, _ = (int(n) * page for n in file.read().split())
        room = min(room, _cgroup_limit() - (resident - shared))  # the system can drop shared pages
        for kind, used in (resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room = min(room, limit - used)
    return max(room, 0)


@functools.cache
def _cgroup_limit(root: Path = Path("/")) -> int:
    """The lowest limit on memory of this process's cgroups."""
    limits = _settings(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min((limit for (limit,) in limits), default=sys.maxsize)


@functools.cache
def cpu_quota(root: Path = Path("/")) -> int:
    """How many cores' worth of time this process's cgroups allow, rounded up."""
    quotas = _settings(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((math.ceil(quota / period) for quota, period in quotas), default=sys.maxsize)


def _settings(root: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """For this process's cgroup and each above it that has a limit, the numbers in these files."""
    for line in _contents(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, names = (controller, v1) if controllers else ("", v2)
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / mount / group
                words = " ".join(_contents(folder / name) for name in names).split()
                if words and all(map(str.isdigit, words)):  # no limit reads "max" or -1
                    yield list(map(int, words))


def _contents(path: Path) -> str:
    """A container sees only some of the cgroups' files."""
    try:
        return path.read_text()
    except OSError:
        return ""
