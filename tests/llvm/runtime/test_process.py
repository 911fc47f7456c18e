"""Native code as a guest in the user's process."""

import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import graphc as gx
from graphc.llvm.emit.pool import PoolWord
from graphc.llvm.runtime import buffers, jit, pool, session, threads
from tests.interrupting import is_interrupted
from tests.llvm.models import normal, perceptron, trained_bits


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)


def test_results_are_bit_identical_for_any_number_of_threads(many_cores):
    results = set()
    for count in (1, 2, 3, 7):
        gx.set_num_threads(count)
        results.add(trained_bits())
    assert len(results) == 1
    assert sum(thread.name == "graphc" for thread in threading.enumerate()) >= 6


def test_a_system_may_have_no_thread_to_give(many_cores, monkeypatch):
    gx.set_num_threads(3)
    expected = trained_bits()
    monkeypatch.setattr(pool, "_pools", {})
    monkeypatch.setattr(threading.Thread, "start", refusal := mock.Mock(side_effect=RuntimeError))
    assert trained_bits() == expected and refusal.called


def test_several_callers_may_want_the_pool_at_once(many_cores):
    gx.set_num_threads(3)
    expected = trained_bits()
    with ThreadPoolExecutor(3) as callers:
        assert set(callers.map(lambda _: trained_bits(), range(6))) == {expected}


def test_python_exits_while_a_daemon_uses_the_pool():
    script = """
import threading, numpy as np, graphc as gx
net, x, begun = gx.Composition(), np.ones((500, 784), np.float32), threading.Event()
net.node("y", net.add("fc", gx.nn.Linear(784, 256))(net.input("x", 784)))
def run_for_ever():
    while net.run(x):
        begun.set()
threading.Thread(target=run_for_ever, daemon=True).start()
begun.wait()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=600).returncode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_trains_after_its_parent_has_used_threads(method):
    gx.set_num_threads(2)
    expected = trained_bits()
    with multiprocessing.get_context(method).Pool(1) as children:
        assert children.apply_async(trained_bits).get(timeout=300) == expected


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(gx.InputError, match="whole number"):
        gx.set_num_threads(count)


def test_the_environment_gives_the_default_number_of_threads(monkeypatch):
    monkeypatch.setenv("GRAPHC_NUM_THREADS", "3")
    assert threads.get_num_threads() == 3
    monkeypatch.setenv("GRAPHC_NUM_THREADS", "many")
    with pytest.raises(gx.InputError, match="GRAPHC_NUM_THREADS"):
        threads.get_num_threads()


def test_subnormal_results_are_flushed_but_the_callers_mode_is_unchanged():
    net = gx.Composition()
    net.node("y", net.input("x", ()) / 4)
    tiny = np.finfo(np.float32).tiny
    assert net.run([tiny])["y"] == 0
    assert tiny / np.float32(4) > 0


def test_a_signal_ends_an_endless_loop_and_the_model_still_works(ctrl_c):
    net = gx.Composition(dtype="float64")
    drift = net.input("drift", ())
    net.node("steps", gx.while_loop(lambda x: x < 1, lambda x: x + drift, 0.0, max_steps=10**10)[1])
    net.run([0.25, 0.5])
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        net.run([0.0, 0.0])
    assert net.run([0.25, 0.5])["steps"].tolist() == [4, 2]


@pytest.fixture
def slow_compiler(monkeypatch, compilations):
    """Sets the first event when it begins, and waits for the second."""
    begun, may_end, compile_ = threading.Event(), threading.Event(), jit.object_code

    def slow(module):
        begun.set()
        assert may_end.wait(60)
        return compile_(module)

    monkeypatch.setattr(jit, "object_code", slow)
    yield begun, may_end
    may_end.set()


def doubled(x=1.0):
    net = gx.Composition()
    net.node("y", 2 * net.input("x", ()))
    return net.run([x])["y"]


def test_a_signal_neither_waits_for_the_compiler_nor_lands_in_it(slow_compiler, ctrl_c):
    begun, may_end = slow_compiler
    threading.Thread(target=lambda: begun.wait(60) and os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        doubled()
    assert "compiler_thread.py" in [entry.path.name for entry in raised.traceback]
    may_end.set()
    assert doubled() == 2


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_while_a_thread_compiles_can_compile(slow_compiler):
    begun, may_end = slow_compiler
    threading.Thread(target=doubled).start()
    assert begun.wait(60)
    threading.Timer(0.3, may_end.set).start()
    with multiprocessing.get_context("fork").Pool(1) as children:
        assert children.apply_async(doubled, [4.0]).get(timeout=120) == 8


def test_what_only_linux_has_is_not_needed(monkeypatch, compilations):
    for name in ("sched_getaffinity", "geteuid"):
        monkeypatch.delattr(os, name, raising=False)
    gx.set_num_threads(1)
    alone = trained_bits()
    threads._chosen = None
    assert trained_bits() == alone


def test_ctrl_c_anywhere_in_a_long_call_frees_the_threads(many_cores):
    gx.set_num_threads(2)
    net, x, workers = perceptron((130, 150)), normal(64, 130), pool.shared_pool()
    for _ in range(3):
        net.run(x)
    for countdown in itertools.count(1):
        if not is_interrupted(countdown, net.run, x):
            break
        assert not workers.words[PoolWord.ACTIVE], countdown
        assert workers.acquire(net) == 2, countdown
        workers.release(net)
    assert countdown > 20


def test_a_dropped_model_frees_its_code(monkeypatch):
    perceptron((2, 2)).run_one(normal(2))  # loads what all models share
    libraries, load = [], session.jit.load

    def watched(module, names):
        libraries.append(weakref.ref(library := load(module, names)))
        return library

    monkeypatch.setattr(session.jit, "load", watched)
    net = perceptron((2, 3))
    net.learn(normal(4, 2), normal(4, 3))
    net.run_one(normal(2))
    assert len(libraries) == 2 and all(library() for library in libraries)
    del net
    gc.collect()
    assert not any(library() for library in libraries)
    loaded = len(jit._trackers)
    assert doubled() == 2 and len(jit._trackers) <= loaded - 1


def test_a_step_too_large_for_the_machine_is_refused(monkeypatch, stored_scores):
    net = gx.Composition()
    x = net.input("x", ("time", 4))
    net.node("y", gx.softmax(x @ x.T) @ x)
    monkeypatch.setattr(buffers, "memory_limit", lambda: 1 << 20)
    monkeypatch.setattr(session, "memory_limit", lambda: 1 << 20)
    with pytest.raises(gx.BackendError, match="minibatch_size"):
        net.run([normal(2000, 4)])
    np.testing.assert_allclose(net.run([np.ones((3, 4))])["y"].values, np.ones((3, 4)), 1e-6)


def test_llvm_mode_never_imports_torch():
    script = (
        "import sys, graphc as gx; assert 'llvmlite' not in sys.modules; net = gx.Composition();"
        "net.node('y', net.add('fc', gx.nn.Linear(1, 1))(net.input('x', 1)));"
        "net.learn([[1.0]], [[2.0]]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
