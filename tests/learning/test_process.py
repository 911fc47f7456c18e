"""Ctrl-C, threads, and training that goes on in another process."""

import _thread
import itertools
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import graphc as gx
from graphc.driver import running as driver
from tests.interrupting import interrupted_in_native_code, is_interrupted
from tests.models import close, data, identical, mlp, same_weights

X, Y = data(7)


@contextmanager
def interrupted():
    timer = threading.Timer(0.5, _thread.interrupt_main)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()


def test_ctrl_c_leaves_the_weights_and_moments_of_a_finished_step(mode, ctrl_c):
    """The gradient is always 1, so each of Adam's steps lowers the weight by exactly 1."""
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("w", 0.0) + net.input("x", ()))
    net.update(net.state("steps", 0.0), lambda steps: steps + 1)
    optimizer = gx.Adam(1.0, betas=(0, 0), eps=0)
    options = {"loss": "l1", "optimizer": optimizer, "execution_mode": mode}
    net.learn([0], [-1e15], **options)

    with interrupted():
        net.learn([0], [-1e15], epochs=10**12, retain={"losses": None}, **options)

    steps = net.state_dict()["steps"]
    assert net.state_dict()["w"] == -steps
    assert [slot.steps for slot in optimizer._slots.values()] == [steps]
    net.learn([0], [-1e15], **options)
    assert net.run([0], update_state=False, execution_mode=mode)["y"] == -steps - 1


@pytest.mark.parametrize("mode", ["numpy", "llvm"])
@pytest.mark.parametrize("callbacks", [{"minibatch": id}, None], ids=["watched", "bound"])
def test_ctrl_c_may_come_at_any_call(mode, callbacks):
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("v", 0.0) + net.parameter("w", 0.0))
    optimizer = gx.Adam(1.0, betas=(0, 0), eps=0)
    options = {"loss": "l1", "optimizer": optimizer, "execution_mode": mode}
    options |= {"callbacks": callbacks, "sync": {"parameters": None}}
    targets = np.full(2, -1e15)
    for countdown in itertools.count(1):
        for _ in range(2):
            net.learn({}, targets, **options)
        if not is_interrupted(countdown, net.learn, {}, targets, **options):
            break
        (steps,) = {slot.steps for slot in optimizer._slots.values()}
        assert net.state_dict() == {"v": -steps, "w": -steps}, countdown
    assert countdown > (100 if callbacks else 30)


def test_ctrl_c_ends_a_run_and_leaves_the_state(mode, ctrl_c):
    net = gx.Composition(dtype="float64")
    x, count = net.input("x", ()), net.state("count", 0.0)
    net.update(count, lambda count: count + 1)
    net.node("y", gx.while_loop(lambda c: c < x, lambda c: c + 1, 0.0, max_steps=10**15)[0] + count)
    assert net.run([2], execution_mode=mode)["y"] == 2
    with interrupted():
        net.run([1, 1e15], execution_mode=mode)
    assert net.run([2], execution_mode=mode)["y"] == 3


def test_ctrl_c_ends_a_block_of_steps_that_turn_out_long():
    """The short examples make the pace put all of the long ones in one block."""
    net = gx.Composition()
    x = net.add("fc", gx.nn.Linear(4, 4))(net.input("x", ("time", 4)))
    net.node("y", gx.mean(gx.softmax(x @ x.T) @ x, 0))
    short, long = (gx.Ragged(np.ones((4000 * n, 4), "f"), np.arange(4001) * n) for n in (1, 700))
    optimizer, targets = gx.SGD(), np.zeros((4000, 4))
    net.learn(short, targets, optimizer=optimizer)
    with mock.patch("graphc.driver.pace.BLOCK_SECONDS", 1e9), interrupted_in_native_code():
        net.learn(long, targets)
    assert all(4000 <= slot.steps < 4020 for slot in optimizer._slots.values())


def test_threads_may_run_one_model(mode):
    net = mlp()
    expected = net.run(X, execution_mode="numpy")["y"]

    def work(i):
        close(net.run(X[i:], execution_mode=mode)["y"], expected[i:])
        for _ in range(30):
            close(net.run_one(X[i], execution_mode=mode)["y"], expected[i])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(7)))


def counting():
    net = gx.Composition()
    count = net.state("count", 0.0)
    net.node("y", count + net.input("x", ()))
    net.update(count, lambda count: count + 1)
    return net


def test_threads_lose_no_update_of_state(mode):
    net = counting()
    sharers = [net, net.select(outputs="y")] * 4
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda one: one.run(np.zeros(20), execution_mode=mode)["y"], sharers)
    assert sorted(np.concatenate(list(runs))) == list(range(160))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_while_a_thread_runs_a_stateful_model_can_run_it(mode, monkeypatch):
    net, evaluate = counting(), driver._evaluate
    begun, may_end = threading.Event(), threading.Event()

    def held_in_the_first_call(*arguments):
        if not begun.is_set():
            begun.set()
            assert may_end.wait(120)
        evaluate(*arguments)

    def run():
        assert net.run([0, 0], execution_mode=mode)["y"].tolist() == [0, 1]

    monkeypatch.setattr(driver, "_evaluate", held_in_the_first_call)
    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        assert begun.wait(60)
        child.start()
        child.join(60)
        child.kill()
        may_end.set()
    running.result()
    assert child.exitcode == 0


def test_threads_may_train_different_models(mode):
    def trained(seed):
        net = mlp(seed=seed)
        net.learn(X, Y, optimizer=gx.Adam(0.1), epochs=3, shuffle=True, execution_mode=mode)
        return net.state_dict()

    with ThreadPoolExecutor(3) as pool:
        for seed, weights in enumerate(pool.map(trained, range(3))):
            identical(weights, trained(seed))


def test_a_second_learn_on_the_same_weights_is_refused(mode):
    net, twin, errors = mlp(), mlp(), []
    part = net.select(outputs="hidden")

    def intrude(event):
        with ThreadPoolExecutor(1) as pool:
            attempt = pool.submit(part.learn, X, np.ones((7, 4)), execution_mode="numpy")
        errors.append(attempt.exception())

    net.learn(X, Y, epochs=2, callbacks={"epoch": intrude}, execution_mode=mode)
    assert ["already changing 'fc1.weight'" in str(error) for error in errors] == [True, True]
    twin.learn(X, Y, epochs=2, execution_mode=mode)
    identical(net.state_dict(), twin.state_dict())
    part.learn(X, np.ones((7, 4)), execution_mode="numpy")


def remembering():
    net = gx.Composition(dtype="float64", seed=3)
    x = net.input("x", 3)
    key = net.add("drop", gx.nn.Dropout(0.25))(net.add("encode", gx.nn.Linear(3, 4))(x))
    memory = net.add("memory", gx.nn.EpisodicMemory(5, {"key": 4, "value": 3}, {"key": 1.0}))
    recalled = memory(key=key, value=x)["value"]
    net.node("y", net.add("decode", gx.nn.Linear(7, 2))(gx.concat([key, recalled])))
    return net


CONTINUE = """
import sys, numpy as np, graphc as gx
folder, mode = sys.argv[1:]
net, data = gx.load(f"{folder}/net"), np.load(f"{folder}/data.npz")
net.learn(data["x"], data["y"], epochs=2, minibatch_size=2, shuffle=True, execution_mode=mode)
net.save(f"{folder}/net")
"""


def test_training_goes_on_in_a_new_process_and_another_mode(mode, tmp_path):
    first_mode = "torch-eager" if mode == "numpy" else "numpy"
    net, path = remembering(), tmp_path / "net"
    net.learn(
        X,
        Y,
        optimizer=gx.Adam(0.05),
        epochs=4,
        minibatch_size=2,
        shuffle=True,
        callbacks={"epoch": lambda event: event.epoch == 1 and net.save(path)},
        execution_mode=first_mode,
    )
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    subprocess.run([sys.executable, "-c", CONTINUE, tmp_path, mode], check=True)
    same_weights(gx.load(path).state_dict(), net.state_dict())
