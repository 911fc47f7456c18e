"""What graphc refuses to build or load, which lies well above real use, and the host's memory."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path, PurePosixPath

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
        import resource

        with open("/proc/self/statm", "rb", buffering=0) as file:
            mapped, resident, shared, _, _, data, _ = (int(n) * page for n in file.read().split())
        room = min(room, _cgroup_limit() - (resident - shared))  # the system can drop shared pages
        for kind, used in (resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room = min(room, limit - used)
    return max(room, 0)


@functools.cache
def _cgroup_limit(root: Path = Path("/")) -> int:
    """The lowest limit on memory of this process's cgroup and those above it, in version 1 or 2."""
    limits = [sys.maxsize]
    for line in _contents(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                limit = _contents(root / "sys/fs/cgroup" / controllers / group / name).strip()
                if limit.isdigit():  # or else "max"
                    limits.append(int(limit))
    return min(limits)


def _contents(path: Path) -> str:
    """A container sees only some of the cgroups' files."""
    try:
        return path.read_text()
    except OSError:
        return ""
