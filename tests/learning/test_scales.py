"""Every scale of `retain`, `sync` and `callbacks`, against a loop written by hand."""

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.driver import pace
from tests.models import (
    by_hand,
    close,
    constant,
    data,
    forward,
    identical,
    mlp,
    same_weights,
    visiting_orders,
)

SCALES = [scale.value for scale in gx.LearningScale]
X, Y = data(7)
EPOCHS, SIZE, REPEATS = 2, 3, 2
START = mlp().state_dict()


@pytest.fixture(scope="module")
def shared():
    return mlp()


@pytest.fixture
def net(shared):
    """One composition for the module, so that each program is compiled once."""
    shared.load_state_dict(START)
    shared._model.epochs = 0
    shared._values.clear()
    return shared


def learn(net, mode, feed="arrays", **options):
    options |= {"epochs": EPOCHS, "optimizations_per_minibatch": REPEATS, "execution_mode": mode}
    if feed == "iterable":
        pairs = [(X[i : i + SIZE], Y[i : i + SIZE]) for i in range(0, len(X), SIZE)]
        return net.learn(pairs, optimizer=gx.SGD(0.1), **options)
    options |= {"minibatch_size": SIZE, "shuffle": feed == "shuffled"}
    return net.learn(X, Y, optimizer=gx.SGD(0.1), **options)


def expected_steps(feed="arrays"):
    orders = visiting_orders(len(X), EPOCHS) if feed == "shuffled" else None
    return by_hand(START, X, Y, epochs=EPOCHS, size=SIZE, repeats=REPEATS, orders=orders)


def expected_losses(steps, scale):
    if scale == "trial":
        return np.concatenate([step.losses for step in steps if step.ends_minibatch])
    if scale in ("epoch", "run"):
        examples = np.concatenate([step.losses for step in steps])
        return examples.reshape(EPOCHS if scale == "epoch" else 1, -1).mean(1)
    span = {"optimization_step": 1, "minibatch": REPEATS}
    return np.reshape([step.loss for step in steps], (-1, span[scale])).mean(1)


def expected_batches(steps, scale, value):
    kept = [step for step in steps if step.ends_minibatch or scale == "optimization_step"]
    if scale not in ("epoch", "run"):
        return [value(step) for step in kept]
    batches = []
    for epoch in range(EPOCHS)[-1 if scale == "run" else 0 :]:
        ours = [step for step in kept if step.epoch == epoch]
        rows = np.concatenate([step.rows for step in ours])
        batches += np.split(np.concatenate([value(step) for step in ours])[rows.argsort()], [3, 6])
    return batches


@pytest.mark.parametrize("feed", ["arrays", "shuffled", "iterable"])
@pytest.mark.parametrize("scale", SCALES)
def test_retain(net, mode, scale, feed):
    retain = dict.fromkeys(["losses", "outputs", "targets"], scale)
    history, steps = learn(net, mode, feed, retain=retain), expected_steps(feed)
    close(history.losses, expected_losses(steps, scale))
    close(history.epoch_losses, expected_losses(steps, "epoch"))
    close(history.outputs["y"], np.concatenate(expected_batches(steps, scale, lambda s: s.output)))
    close(history.targets["y"], np.concatenate(expected_batches(steps, scale, lambda s: Y[s.rows])))
    same_weights(net.state_dict(), steps[-1].weights)


@pytest.mark.parametrize("scale", SCALES)
def test_batched_results(net, mode, scale):
    history = learn(net, mode, "shuffled", retain={"outputs": scale}, batched_results=True)
    expected = expected_batches(expected_steps("shuffled"), scale, lambda step: step.output)
    for found, wanted in zip(history.outputs["y"], expected, strict=True):
        close(found, wanted)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("most", [1, 5, 7])
def test_results_do_not_depend_on_blocks(mode, monkeypatch, scale, most, net):
    def results():
        net.load_state_dict(START)
        net._model.epochs = 0
        retain = dict.fromkeys(["losses", "outputs"], scale)
        options = {"minibatch_size": SIZE, "optimizations_per_minibatch": REPEATS, "shuffle": True}
        history = net.learn(
            X, Y, optimizer=gx.Adam(0.1), epochs=3, retain=retain, execution_mode=mode, **options
        )
        losses = {"losses": history.losses, "epochs": history.epoch_losses}
        return losses | history.outputs | net.state_dict()

    expected = results()
    monkeypatch.setattr(pace, "BLOCK_STEPS", most)
    identical(results(), expected)


def test_defaults_and_nothing_retained(net, mode):
    history = learn(net, mode)
    close(history.losses, expected_losses(expected_steps(), "minibatch"))
    assert history.outputs == history.targets == net.values == {}
    history = learn(net, mode, retain={"losses": None})
    assert (len(history.losses), len(history.epoch_losses)) == (0, EPOCHS)


def test_a_call_overrides_the_constructor_key_by_key(mode):
    net = mlp(retain={"losses": gx.LearningScale.EPOCH, "targets": "RUN"}, sync={"values": "run"})
    history = learn(net, mode, retain={"losses": "run"})
    close(history.losses, expected_losses(expected_steps(), "run"))
    close(history.targets["y"], Y)
    close(net.values["x"], X[6:])


@pytest.mark.parametrize("feed", ["arrays", "iterable"])
@pytest.mark.parametrize("scale", [*SCALES, None])
def test_sync(net, mode, scale, feed):
    seen = []
    look = {"before_minibatch": lambda event: seen.append((net.state_dict(), net.values))}
    learn(net, mode, feed, sync={"parameters": scale, "values": scale}, callbacks=look)

    def check(weights, values, step):
        same_weights(weights, step.weights if step else START)
        assert set(values) == ({"x", "hidden", "y"} if step else set())
        if step:
            close(values["x"], X[step.rows])
            close(values["hidden"], step.hidden)
            close(values["y"], step.output)

    synced, ends = None, [step for step in expected_steps() if step.ends_minibatch]
    for (weights, values), step in zip(seen, ends, strict=True):
        check(weights, values, synced)
        if scale in SCALES[:3] or (scale == "epoch" and step.ends_epoch):
            synced = step
    same_weights(net.state_dict(), ends[-1].weights)
    if scale:
        check(net.state_dict(), net.values, ends[-1])


@pytest.mark.parametrize("feed", ["arrays", "iterable"])
@pytest.mark.parametrize("scale", SCALES)
def test_callbacks(net, mode, scale, feed):
    seen, steps = [], expected_steps()
    learn(net, mode, feed, callbacks={scale: lambda event: seen.append((event, net.state_dict()))})
    due = {
        "optimization_step": steps,
        "trial": [step for step in steps if step.ends_minibatch for _ in step.rows],
        "minibatch": [step for step in steps if step.ends_minibatch],
        "epoch": [step for step in steps if step.ends_epoch],
        "run": steps[-1:],
    }[scale]
    close([event.loss for event, _ in seen], expected_losses(steps, scale))
    for (event, weights), step in zip(seen, due, strict=True):
        assert (event.epoch, event.minibatch) == (step.epoch, step.minibatch)
        same_weights(weights, step.weights)


def test_callbacks_nest_and_see_the_history_so_far(net):
    seen = []
    moments = ["run", "epoch", "minibatch", "optimization_step", "before_minibatch"]
    callbacks = {m: lambda e, m=m: seen.append(f"{m[0]}{len(e.history.losses)}") for m in moments}
    net.learn(X, Y, minibatch_size=4, callbacks=callbacks, execution_mode="numpy")
    assert seen == ["b0", "o1", "m1", "b1", "o2", "m2", "e2", "r2"]


@pytest.mark.parametrize("feed", ["arrays", "iterable"])
@pytest.mark.parametrize("moment", ["before_minibatch", "optimization_step", "trial", "minibatch"])
def test_stop_ends_after_the_current_minibatch(net, mode, moment, feed):
    def stop(event):
        if (event.epoch, event.minibatch) == (1, 1):
            event.stop()

    history, steps = learn(net, mode, feed, callbacks={moment: stop}), expected_steps()[:10]
    close(history.losses, expected_losses(steps, "minibatch"))
    close(history.epoch_losses[1], np.mean([step.loss for step in steps[6:]]))
    same_weights(net.state_dict(), steps[-1].weights)


@pytest.mark.parametrize("feed", ["arrays", "iterable"])
def test_stopping_at_an_epochs_last_minibatch_ends_that_epoch(net, feed):
    epochs = []
    callbacks = {"minibatch": lambda e: e.minibatch == 2 and e.stop(), "epoch": epochs.append}
    history = learn(net, "numpy", feed, callbacks=callbacks, validation=(X, Y))
    assert len(epochs) == len(history.epoch_losses) == len(history.validation_losses) == 1


def test_a_failing_callback_loses_no_training(net, mode):
    with pytest.raises(ZeroDivisionError):
        learn(net, mode, sync={"parameters": None}, callbacks={"epoch": lambda event: 1 / 0})
    same_weights(net.state_dict(), expected_steps()[5].weights)


@pytest.mark.parametrize("sync", [{}, {"parameters": None}])
def test_weights_loaded_by_a_callback_are_used_and_kept(net, mode, sync):
    history = learn(net, mode, sync=sync, callbacks={"epoch": lambda e: net.load_state_dict(START)})
    close(history.losses, np.tile(expected_losses(expected_steps()[:6], "minibatch"), 2))
    same_weights(net.state_dict(), START)


@pytest.mark.parametrize("sync", [{}, {"parameters": None}])
def test_validation(net, mode, sync):
    x, y = data(5, seed=1)
    history, expected = learn(net, mode, validation=(x, y), sync=sync), []
    for step in expected_steps()[5::6]:
        weights = {name: torch.tensor(array) for name, array in step.weights.items()}
        expected.append(((forward(weights, x)[1].numpy() - y) ** 2).mean())
    close(history.validation_losses, expected)
    close(history.epoch_losses, expected_losses(expected_steps(), "epoch"))


def test_patience(mode):
    """The weight goes 0.5, 0.75, 0.875, ... so the training loss goes 1, 1/4, 1/16, ..."""

    def epochs(**options):
        options |= {"optimizer": gx.SGD(0.25), "epochs": 20, "execution_mode": mode}
        return len(constant().learn([0], [1], **options).epoch_losses)

    assert epochs(patience=1) == 20
    assert epochs(patience=2, min_delta=0.1) == 5
    assert epochs(patience=3, validation=([0], [0.75])) == 5


def test_compiled_torch_keeps_every_scale():
    net, steps, seen = mlp(), expected_steps("shuffled"), []
    history = learn(
        net,
        "torch",
        "shuffled",
        retain={"losses": "trial", "outputs": "epoch"},
        sync={"values": "epoch"},
        callbacks={"epoch": lambda event: seen.append(net.values["hidden"])},
    )
    close(history.losses, expected_losses(steps, "trial"))
    close(
        history.outputs["y"], np.concatenate(expected_batches(steps, "epoch", lambda s: s.output))
    )
    close(seen, [step.hidden for step in steps if step.ends_epoch])
    same_weights(net.state_dict(), steps[-1].weights)


def test_ragged_outputs_are_retained_in_the_order_of_the_data(mode):
    net = gx.Composition(dtype="float64")
    net.node("y", net.input("x", ("time",)) * net.parameter("w", 2.0))
    rows = [[1.0, 2.0], [], [3.0], [4.0, 5.0, 6.0], [7.0]]
    retain = {"outputs": "run", "targets": "epoch"}
    options = {"minibatch_size": 2, "shuffle": True, "optimizations_per_minibatch": 2}
    net.optimizer.lr = 0
    history = net.learn(rows, rows, epochs=2, retain=retain, execution_mode=mode, **options)
    assert [x.tolist() for x in history.outputs["y"]] == [[2 * x for x in row] for row in rows]
    assert [x.tolist() for x in history.targets["y"]] == rows + rows
