import os
from collections import defaultdict

import pytest

from graphc.llvm.plan.machine import INSTRUCTION_SETS
from graphc.llvm.runtime import jit, pool, session, threads
from graphc.llvm.runtime.governor import Governor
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
    monkeypatch.setattr(Governor, "record", lambda *_: None)
    monkeypatch.setattr(Governor, "steps_in_slice", lambda self: 3)
    monkeypatch.setattr(session, "_WAKING_CYCLES", 0)


@pytest.fixture
def three_threads(many_cores, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 3)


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


def pytest_collection_modifyitems(config, items):
    """The cases of a test take the x86 families in turns, so that each test still meets them all.

    A test with few cases, or any under `GRAPHC_TEST_EVERY_ISA`, runs every case on every family.
    """
    families, cases = ["sse2", "avx2", "avx512"], defaultdict(list)
    for item in items:
        if (isa := getattr(item, "callspec", None) and item.callspec.params.get("isa")) in families:
            cases[item.function, isa].append(item)
    spared = {
        item
        for (_, isa), same in cases.items()
        for number, item in enumerate(same)
        if len(same) >= len(families) and families[number % len(families)] != isa
    }
    if not os.environ.get("GRAPHC_TEST_EVERY_ISA"):
        items[:] = [item for item in items if item not in spared]
