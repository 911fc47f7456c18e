"""What is compiled, and how rarely Python is entered."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import graphc as gx
from graphc.driver import compiled, pace
from graphc.driver.backends import Backend
from graphc.driver.query import QUERIES
from graphc.driver.runner import Runner
from graphc.passes import Batcher
from tests.models import data, identical, mlp


@pytest.fixture
def programs(monkeypatch):
    made, compile_program = [], Backend.compile

    def counted(backend, program):
        made.append(program)
        return compile_program(backend, program)

    monkeypatch.setattr(Backend, "compile", counted)
    return made


def test_new_sizes_rates_and_lambdas_compile_nothing(mode, programs):
    net = mlp()
    options = {"minibatch_size": 4, "retain": {"losses": "trial"}, "execution_mode": mode}
    for count, rate in [(9, 0.1), (5, 0.2), (1, 0.3)]:
        history = net.learn(
            *data(count),
            loss=lambda output, target: gx.sum(abs(output - target)),
            optimizer=gx.Adam(rate, rates={"fc1": rate / 2}),
            max_grad_norm=rate,
            epochs=3,
            **options,
        )
        assert len(history.losses) == 3 * count
    net.optimizer.lr = 0.5
    net.learn(*data(), loss=lambda y, t: gx.sum(abs(y - t)), max_grad_norm=1, **options)
    assert len(programs) == 1


def test_new_lengths_compile_nothing(mode, programs):
    net = gx.Composition()
    net.node("total", gx.scan(lambda c, x: (c + x, c), 0.0, net.input("x", ("time",)))[0])
    for length in (10, 10_000):
        assert net.run([np.ones(length)], execution_mode=mode)["total"] == length
    assert len(programs) == 1


def test_a_loss_with_control_flow_and_noise_is_compiled_once(programs):
    def loss(output, target):
        error = gx.sum(output - target) + gx.random.normal(())
        return gx.cond(error > 0, lambda: error, lambda: -error)

    net = mlp()
    losses = [net.gradients(*data(), loss=loss, execution_mode="numpy")[0] for _ in range(2)]
    assert losses[0] == losses[1] and len(programs) == 1


def test_what_is_not_retained_is_not_an_output(programs):
    mlp().learn(data()[0], np.full((7, 2), 0.5), loss="cross_entropy", execution_mode="numpy")
    mlp().learn(data()[0], np.zeros(7), loss="cross_entropy", execution_mode="numpy")
    assert [list(program.outputs) for program in programs] == [["loss"], ["loss"]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_blocks_span_epochs(mode, monkeypatch, shuffle):
    blocks, block = [], compiled.Compiled.block
    monkeypatch.setattr(pace, "BLOCK_SECONDS", 1e9)
    monkeypatch.setattr(compiled.Compiled, "block", lambda *x: blocks.append(x) or block(*x))
    history = mlp().learn(*data(4), epochs=25, shuffle=shuffle, execution_mode=mode)
    assert len(history.epoch_losses) == 25
    assert len(blocks) == 2  # the first measures the pace


def test_a_dropped_model_frees_its_weights_and_sessions(mode, monkeypatch):
    parts, start = [], Runner.__init__
    monkeypatch.setattr(
        Runner, "__init__", lambda x, *a: (start(x, *a), parts.append(x.session))[0]
    )
    net = mlp()
    net.learn(*data(), optimizer=gx.Adam(), execution_mode=mode)
    net.run_one(data()[0][0], execution_mode=mode)
    assert len(parts) == 2
    parts += [net, net._model, net.optimizer, *net._model.arrays().values()]
    references = list(map(weakref.ref, parts))
    del net
    parts.clear()
    gc.collect()
    assert [part for reference in references if (part := reference()) is not None] == []


def test_programs_of_dropped_models_are_freed_in_time(programs):
    for width in range(1, 50):
        net = gx.Composition()
        net.node("y", 2 * net.input("x", width))
        net.run(np.ones((1, width)), execution_mode="numpy")
    references = list(map(weakref.ref, programs))
    programs.clear()
    gc.collect()
    assert references[0]() is None and references[-1]() is not None


def recurrent(seed, *, bias=0.5, dtype="float64", trainable=True):
    net = gx.Composition(seed=seed, dtype=dtype)
    cell, x = net.add("cell", gx.nn.Linear(2, 2)), net.input("x", ("time", 2))
    gain, total = net.parameter("gain", 1.0, trainable=trainable), net.state("total", np.zeros(2))
    h, _ = gx.scan(lambda h, x: (gx.tanh(cell(h) + x + bias), h), total, x)
    y = net.node("y", gx.cond(h[0] > 0, lambda: gain * h, lambda: -h) + gx.random.normal(2))
    net.update(total, lambda total, y: 0.5 * total + y, y)
    return net


def whole_day(net, mode):
    x, y = [np.ones((length, 2)) for length in (3, 1, 2)], np.zeros((3, 2))
    options = {"optimizer": gx.Adam(0.1), "minibatch_size": 2, "validation": (x, y)}
    losses = net.learn(x, y, epochs=2, execution_mode=mode, **options).losses
    return {"losses": losses, **net.run(x, execution_mode=mode), **net.state_dict()}


def test_a_second_composition_of_a_graph_plans_nothing(mode, programs, monkeypatch):
    alone = whole_day(recurrent(2), mode)
    QUERIES.clear()
    whole_day(recurrent(1), mode)
    programs.clear()
    monkeypatch.setattr(Batcher, "__init__", None)
    for net in recurrent(2), pickle.loads(pickle.dumps(recurrent(2))):
        identical(whole_day(net, mode), alone)
    assert not programs


@pytest.mark.parametrize("change", [{"bias": 0.25}, {"dtype": "float32"}, {"trainable": False}])
def test_a_graph_that_differs_has_its_own_programs(mode, change):
    alone = whole_day(recurrent(1, **change), mode)
    QUERIES.clear()
    whole_day(recurrent(1), mode)
    identical(whole_day(recurrent(1, **change), mode), alone)


def test_a_new_node_compiles_nothing_for_the_old_ones(programs):
    net = mlp()
    net.run(data()[0], outputs="y")
    net.node("other", net.parameter("unused", 0.0, trainable=False) + 1)
    net.run(data()[0], outputs="y")
    assert len(programs) == 1
