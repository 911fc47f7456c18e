import os

import pytest

from graphc.llvm import jit, pool, session
from graphc.llvm.contest import Contest
from graphc.llvm.crowding import Crowding
from graphc.llvm.target import INSTRUCTION_SETS
from tests.llvm.emulated import emulated_arm, instruction_set
from tests.llvm.hostile import hostile_memory


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, tmp_path):
    """LLVM mode generates code for each instruction set that can be run, in hostile memory."""
    name = request.param
    if name == "neon" and os.environ.get("GRAPHC_TEST_ARM") and not jit.target().is_arm:
        with emulated_arm(tmp_path):
            yield name
        return
    chosen = instruction_set(name) or pytest.skip(f"this CPU cannot run {name}")
    with chosen, hostile_memory(at_end=name != "sse2"):
        yield name


@pytest.fixture
def many_cores(monkeypatch):
    """Every thread that is asked for is used, however small, busy or quick the machine."""
    monkeypatch.setattr(pool, "usable_cores", lambda: 64)
    monkeypatch.setattr(Crowding, "record", lambda *_: None)
    monkeypatch.setattr(pool.shared_pool()._crowding, "until", 0)
    monkeypatch.setattr(Contest, "record", lambda *_: None)
    monkeypatch.setattr(Contest, "steps_in_lap", lambda self: 3)
    monkeypatch.setattr(session, "_WAKING_CYCLES", 0)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The programs that LLVM compiles from now on, starting from an empty disk cache."""
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path / "cache"))
    compiled, object_code = [], jit.object_code

    def counted(module):
        if "@run(" in str(module):  # not the thread pool, which a process needs once
            compiled.append(module)
        return object_code(module)

    monkeypatch.setattr(jit, "object_code", counted)
    return compiled


@pytest.fixture(autouse=True)
def _each_model_compiles(unshared_programs):
    """These tests compare one graph under several plans."""
