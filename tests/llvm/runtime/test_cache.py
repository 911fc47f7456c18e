"""The disk cache may be in any state. Results never change."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import graphc as gx
from graphc.llvm.runtime import cache, jit


def scale_by(factor):
    """Compiles, or loads, a new model's code and checks its result."""
    net = gx.Composition()
    net.node("y", net.input("x", 3) * factor)
    np.testing.assert_array_equal(net.run([[1, 2, 3]])["y"], [[factor, 2 * factor, 3 * factor]])


def entries(tmp_path):
    return sorted((tmp_path / "cache").glob("*/*"))


def test_an_equal_model_compiles_nothing(compilations, tmp_path):
    scale_by(2)
    scale_by(2)
    assert len(compilations) == 1
    (entry,) = entries(tmp_path)
    assert entry.stat().st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:]],
)
def test_a_damaged_entry_is_rebuilt(compilations, tmp_path, damage):
    scale_by(2)
    (entry,) = entries(tmp_path)
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    scale_by(2)
    assert (len(compilations), entry.read_bytes()) == (2, whole)


def test_an_entry_under_another_name_is_not_loaded(compilations, tmp_path):
    scale_by(2)
    scale_by(3)
    a, b = entries(tmp_path)
    a.write_bytes(b.read_bytes())
    scale_by(2)
    scale_by(3)
    assert len(compilations) == 3


def test_another_cpu_or_version_has_its_own_entries(compilations, monkeypatch):
    scale_by(2)
    other = jit.target()._replace(cpu="generic")
    monkeypatch.setattr(jit, "target", lambda: other)
    scale_by(2)
    monkeypatch.setattr(jit.llvmlite, "__version__", "0.0")
    scale_by(2)
    assert len(compilations) == 3


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
@pytest.mark.parametrize("call", ["os.replace", "tempfile.mkstemp"])
def test_a_read_only_or_full_cache_is_bypassed(compilations, monkeypatch, tmp_path, code, call):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(call, fail)
    scale_by(2)
    assert entries(tmp_path) == []


def test_a_file_in_place_of_the_folder_is_bypassed(compilations, tmp_path):
    (tmp_path / "cache").write_text("mine")
    scale_by(2)
    assert (tmp_path / "cache").read_text() == "mine"


def test_a_folder_in_no_home_is_bypassed(compilations, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", "~no-such-user/cache")
    scale_by(2)
    assert len(compilations) == 1


def test_a_folder_that_others_can_write_is_not_trusted(compilations, tmp_path):
    scale_by(2)
    entries(tmp_path)[0].parent.chmod(0o777)
    scale_by(2)
    assert len(compilations) == 2


def test_the_least_recently_used_entries_go_first(compilations, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.keep(key, bytes(1000))
        os.utime(entries(tmp_path)[-1], (age, age))
    cache.fetch("a")
    cache.keep("d", bytes(1000))
    assert [key for key in "abcd" if cache.fetch(key)] == ["a", "c", "d"]


SCRIPT = """
import sys
from graphc.llvm.runtime import jit
from tests.llvm.models import normal, pooled_sequences
if sys.argv[1] == "warm":
    jit.object_code = None
print(pooled_sequences(3, 5).learn([normal(4, 3)] * 4, normal(4, 5), minibatch_size=2).losses)
"""


def test_racing_processes_leave_a_cache_from_which_a_new_one_compiles_nothing(compilations):
    def start(state, hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        command = [sys.executable, "-c", SCRIPT, state]
        return subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)

    racing = [start("cold", seed) for seed in (1, 2)]
    printed = {process.communicate()[0] for process in racing}
    warm = start("warm", 3)
    assert printed == {warm.communicate()[0]}
    assert [process.returncode for process in (*racing, warm)] == [0, 0, 0]
