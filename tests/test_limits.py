"""How much memory the process may have."""

import subprocess
import sys

import pytest

from graphc import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
MIB = 1 << 20


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 500}, 500),
        ("0::/job/step", {"job/step/memory.max": 300, "job/memory.max": 500}, 300),
        ("0::/", {"memory.max": 700}, 700),
        ("4:memory:/hidden\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 900}, 900),
        ("0::/", {}, sys.maxsize),
    ],
)
def test_the_lowest_cgroup_counts(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits._cgroup_limit(tmp_path) == expected


def test_what_the_process_holds_is_not_left_in_its_cgroup(monkeypatch):
    monkeypatch.setattr(limits, "_cgroup_limit", lambda: MIB)
    assert limits.memory_limit() == 0


@pytest.mark.parametrize(("kind", "usage"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
def test_a_limit_of_the_process_counts(kind, usage):
    code = f"""
import re, resource
from graphc.limits import memory_limit
used = int(re.search(r"{usage}:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.{kind}, (used + {100 * MIB}, resource.getrlimit(resource.{kind})[1]))
print(memory_limit())
"""
    assert 90 * MIB < int(subprocess.check_output([sys.executable, "-c", code])) <= 101 * MIB
