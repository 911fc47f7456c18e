"""What is compiled, and how rarely Python is entered."""

import gc
import weakref

import numpy as np
import pytest

import graphc as gx
from graphc.learning import compiled
from tests.learning.models import data, mlp


@pytest.fixture
def programs(monkeypatch):
    made, compile_program = [], compiled._executable

    def counted(program, backend):
        made.append(program)
        return compile_program(program, backend)

    monkeypatch.setattr(compiled, "_executable", counted)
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
    monkeypatch.setattr(compiled, "BLOCK_SECONDS", 1e9)
    monkeypatch.setattr(compiled.Compiled, "block", lambda *x: blocks.append(x) or block(*x))
    history = mlp().learn(*data(4), epochs=25, shuffle=shuffle, execution_mode=mode)
    assert len(history.epoch_losses) == 25
    assert len(blocks) == 2  # the first measures the pace


def test_a_dropped_model_frees_its_weights_and_programs(mode):
    net = mlp()
    net.learn(*data(), optimizer=gx.Adam(), execution_mode=mode)
    net.run_one(data()[0][0], execution_mode=mode)
    steps = [x for x in net._cache._entries.values() if isinstance(x, compiled.Compiled)]
    assert len(steps) == 2
    parts = [net, net._model, net.optimizer, *steps, *(step.executable for step in steps)]
    parts += [variable.array for variable in net._model.variables.values()]
    references = list(map(weakref.ref, parts))
    del net, steps, parts
    gc.collect()
    assert [part for reference in references if (part := reference()) is not None] == []
