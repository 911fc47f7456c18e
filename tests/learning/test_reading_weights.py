"""Whoever reads a model while it learns sees one finished step, and pays only for reading."""

import copy
import pickle
import sys
import threading

import numpy as np
import pytest

import graphc as gx
from graphc.driver.runner import Runner
from graphc.learning import journal

NAMES = "abcdefgh"
ONE = np.ones(1)


def counters(width=1):
    """Under `rising`, each weight counts the steps."""
    net = gx.Composition(dtype="float64")
    x = net.input("x", ())
    net.node("y", gx.stack([net.parameter(name, np.zeros(width))[0] * x for name in NAMES]))
    net.optimizer = gx.SGD(1)
    return net


def rising(y, target):
    return -gx.sum(y)


def steps_in(net):
    return [weight[0] for weight in net.state_dict().values()]


READERS = {
    "state_dict": steps_in,
    "run_one": lambda net: net.run_one(1.0)["y"].tolist(),
    "run": lambda net: net.run(ONE)["y"][0].tolist(),
    "pickle": lambda net: steps_in(pickle.loads(pickle.dumps(net))),
    "deepcopy": lambda net: steps_in(copy.deepcopy(net)),
    "selection": lambda net: steps_in(net.select(outputs="y")),
    "to_torch": lambda net: [w[0].item() for w in net.to_torch().parameters()],
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_at_any_line_of_learning_sees_one_step(reader):
    """At each line that assigns variables, another thread gets the chance to read."""
    net, seen, threads = counters(), [], []
    READERS[reader](net)

    def let_another_read(frame, event, argument):
        if frame.f_code is gx.model.Variable.assign.__code__:
            threads.append(threading.Thread(target=lambda: seen.append(READERS[reader](net))))
            threads[-1].start()
            threads[-1].join(0.005)

    sys.settrace(let_another_read)
    try:
        for _ in range(4):
            net.learn(ONE, np.zeros((1, 8)), loss=rising)
    finally:
        sys.settrace(None)
    for thread in threads:
        thread.join()
    assert len(seen) == len(threads) >= 32
    assert all(len(set(steps)) == 1 for steps in seen)


@pytest.mark.parametrize("width", [1, 10_000])
@pytest.mark.parametrize("reader", READERS)
def test_a_callback_reads_the_latest_step(mode, reader, width):
    net, seen = counters(width), []

    def callback(event):
        if event.minibatch % 2:
            seen.append(READERS[reader](net))

    options = {"loss": rising, "execution_mode": mode, "callbacks": {"minibatch": callback}}
    net.learn(np.ones(9), np.zeros((9, 8)), **options)
    assert seen == [[steps] * 8 for steps in (2, 4, 6, 8)] and steps_in(net) == [9] * 8


def test_a_stream_reads_the_latest_step(mode):
    net, seen = counters(), []

    def stream():
        for _ in range(4):
            seen.append(net.run_one(1.0)["y"][0])
            yield ONE, np.zeros((1, 8))

    net.learn(stream(), loss=rising, execution_mode=mode)
    assert seen == [0, 1, 2, 3]


def test_an_optimizer_that_a_callback_copies_has_the_latest_counts(mode):
    net, copies = counters(10_000), []
    net.optimizer = gx.Adam(1)
    callbacks = {"minibatch": lambda event: copies.append(copy.deepcopy((net.optimizer, net)))}
    net.learn(np.ones(3), np.zeros((3, 8)), loss=rising, execution_mode=mode, callbacks=callbacks)
    optimizer, twin = copies[1]
    twin.learn(ONE, np.zeros((1, 8)), loss=rising, optimizer=optimizer, execution_mode=mode)
    assert steps_in(twin) == pytest.approx([3] * 8)


def test_weights_that_no_callback_reads_stay_in_the_backend(mode, monkeypatch):
    monkeypatch.setattr(journal, "_SHARE_OF_TIME", 1e-12)
    net, reads, start = counters(10_000), [], Runner.__init__

    def watched(runner, compiled):
        start(runner, compiled)
        read = runner.session.read
        runner.session.read = lambda names: reads.append(names) or read(names)

    monkeypatch.setattr(Runner, "__init__", watched)
    options = {"loss": rising, "execution_mode": mode, "callbacks": {"minibatch": lambda event: 0}}
    net.learn(np.ones(20), np.zeros((20, 8)), **options)
    assert len(reads) == 1 and steps_in(net) == [20] * 8
