"""No Ctrl-C is lost in a finalizer, where Python prints an exception and drops it."""

import gc
import subprocess
import sys
import weakref

import pytest

from graphc.interrupts import WeakKeys, keeping_interrupts
from graphc.ir import node
from graphc.ir.leaves import constant

FIRST_CALLS = """
import gc, sys, numpy as np, graphc as gx

def is_finalizer(code):
    in_weakref = code.co_filename.endswith(("weakref.py", "_weakrefset.py"))
    is_callback = in_weakref and code.co_name in ("remove", "_remove", "__call__")
    return is_callback or code.co_qualname.endswith(("__del__", "_get_module_lock.<locals>.cb"))

def profile(frame, event, argument):
    if event == "call" and is_finalizer(frame.f_code) and sys.unraisablehook is unguarded:
        code = frame.f_code
        while frame.f_back and not frame.f_code.co_filename.startswith(gx.__path__[0]):
            frame = frame.f_back
        print(code.co_qualname, "from", frame.f_code.co_filename, frame.f_lineno)

def use(mode):
    net = gx.Composition()
    count = net.state("count", 0.0)
    net.update(count, lambda before: before + 1)
    x = net.add("fc", gx.nn.Linear(300, 300))(net.input("x", ("time", 300)))
    last, _ = gx.scan(lambda h, row: (gx.tanh(h + row), None), gx.zeros(300), x)
    net.node("y", last + gx.random.normal((300,)) * count)
    rows, y = np.ones((8, 9, 300)), np.ones((8, 300))
    net.learn(rows, y, minibatch_size=4, shuffle=True, progress=True, execution_mode=mode)
    for _ in range(3):
        net.run_one(rows[0], execution_mode=mode)

unguarded = sys.unraisablehook
sys.setprofile(profile)
for _ in range(2):
    use(sys.argv[1])
    gc.collect()
sys.setprofile(None)
"""


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager"])
def test_a_process_runs_no_unguarded_finalizer_from_its_first_call_on(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", FIRST_CALLS, mode], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stdout + done.stderr


class Raising:
    def __init__(self, kind):
        self.kind = kind

    def __del__(self):
        raise self.kind


def test_a_dropped_interrupt_is_raised_and_other_errors_are_reported(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with pytest.raises(KeyboardInterrupt), keeping_interrupts():
        Raising(ValueError)
        Raising(KeyboardInterrupt)
    Raising(KeyError)
    assert [event.exc_type for event in reported] == [ValueError, KeyError]


def test_a_weak_key_takes_its_value_with_it():
    table, key, value = WeakKeys(), frozenset({1}), {2}
    assert table.setdefault(key, value) is table.setdefault(key, None) is table[key] is value
    value = weakref.ref(value)
    del key
    assert value() is None


def test_dropped_nodes_leave_the_table_of_nodes():
    gc.collect()
    x = constant(0.5, "float32")
    before = len(node._nodes)
    assert (x + 1.5) * x is (x + 1.5) * x
    constant(0.5, "float32")
    assert len(node._nodes) == before
