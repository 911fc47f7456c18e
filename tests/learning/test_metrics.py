"""`metrics` and `restore_best`."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import graphc as gx
from graphc.driver.pace import Pace
from graphc.populations.runner import MemberRunner
from tests.models import by_hand, close, data, identical, mlp, predicted, same_weights
from tests.populations.alone import by_member, learn_both, mlps, restless, sequences

X, Y = data(7)
WORST = {"worst": lambda output, target: gx.max(abs(output - target)), "mae": "l1"}


@pytest.fixture(params=[1, 5, 1000])
def block_steps(request, monkeypatch):
    for pace in Pace, MemberRunner:
        monkeypatch.setattr(pace, "fitting_steps", lambda *_: request.param)


def test_metrics_are_means_over_each_epochs_examples(mode, block_steps):
    net, options = mlp(), {"epochs": 3, "minibatch_size": 3, "execution_mode": mode}
    steps = by_hand(net.state_dict(), X, Y, epochs=3, size=3)
    history = net.learn(X, Y, optimizer=gx.SGD(0.1), metrics=WORST, **options)
    gaps = abs(np.concatenate([step.output for step in steps]).reshape(3, 7, 2) - Y)
    same_weights(history.metrics, {"worst": gaps.max(2).mean(1), "mae": gaps.mean((1, 2))})
    same_weights(net.state_dict(), steps[-1].weights)
    assert history.validation_metrics == {}


def test_validation_metrics_show_everywhere(capsys):
    net, (x, y) = mlp(), data(5, seed=1)
    options = {"loss": "cross_entropy", "validation": (x, y.argmax(1)), "execution_mode": "numpy"}
    history = net.learn(X, Y.argmax(1), metrics="accuracy", epochs=2, progress=True, **options)
    expected = np.mean(predicted(net, x)[1].argmax(1) == y.argmax(1))
    assert pickle.loads(pickle.dumps(history)).validation_metrics["accuracy"][1] == expected
    assert "accuracy=" in capsys.readouterr().err and "validation_accuracy=" in repr(history)
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert history.plot(ax=ax) is ax
    lines = {line.get_label(): line.get_ydata() for line in ax.figure.axes[1].lines}
    assert lines["validation accuracy"][1] == expected and len(lines["accuracy"]) == 2


def passing(shape):
    net = gx.Composition(dtype="float64")
    net.node("y", net.input("x", shape) * net.parameter("w", 1.0))
    return net


SCORES = [[0.1, 0.7, 0.2], [0.6, 0.3, 0.1], [0.2, 0.2, 0.6]]


@pytest.mark.parametrize(
    ("shape", "outputs", "targets", "loss", "expected"),
    [
        (3, SCORES, [1, 2, 2], "cross_entropy", 2 / 3),
        (3, SCORES, np.eye(3)[[1, 2, 2]], "mse", 2 / 3),
        (3, SCORES, np.eye(3)[[1, 2, 2]], "binary_cross_entropy", 7 / 9),
        (3, SCORES, [1, -1, 0], partial(gx.nn.losses.cross_entropy, ignore_index=-1), 1 / 2),
        (1, [0.2, -0.2, 0.4], [1, 0, 0], "binary_cross_entropy_with_logits", 2 / 3),
        ((), [0.2, 0.7, 0.4], [1, np.nan, 0], partial(gx.nn.losses.mse, ignore_nan=True), 1 / 2),
        (("t", 3), [SCORES, SCORES[:1]], [[1, 2, 2], [0]], "cross_entropy", 1 / 3),
    ],
)
def test_accuracy_follows_the_loss(shape, outputs, targets, loss, expected):
    options = {"optimizer": gx.SGD(0), "minibatch_size": 2, "execution_mode": "numpy"}
    history = passing(shape).learn(outputs, targets, loss=loss, metrics="accuracy", **options)
    close(history.metrics["accuracy"], [expected])


def test_several_targets():
    targets, metrics = {"y": Y, "hidden": np.zeros((7, 4))}, {"mae": "l1", "one": {"y": "l1"}}
    net = mlp()
    found = net.learn(X, targets, optimizer=gx.SGD(0), metrics=metrics, execution_mode="numpy")
    hidden, y = (abs(x).mean() for x in map(np.subtract, predicted(net, X), (0, Y)))
    same_weights(found.metrics, {"mae/y": [y], "mae/hidden": [hidden], "one": [y]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "acuracy"}, "Did you mean 'accuracy'"),
        ({"metrics": gx.nn.losses.l1}, "dict of functions by name"),
        ({"metrics": {"loss": "l1"}}, "another name"),
        ({"metrics": {"gap": {"z": "l1"}}}, "unknown target"),
        ({"metrics": {"gap": lambda y, t: y - t}}, "metric 'gap'.*must be a scalar"),
        ({"metrics": "accuracy", "targets": None, "minimize": "y"}, "compare outputs with targets"),
    ],
)
def test_bad_metrics(options, message):
    with pytest.raises(gx.GraphcError, match=message):
        mlp().learn(X, **{"targets": Y, **options}, execution_mode="numpy")


def test_the_metrics_of_members(mode):
    x, y = by_member(data, [7, 4, 5])
    learn_both(mlps(), x, y, mode, metrics=WORST, epochs=4, minibatch_size=2)
    learn_both(mlps(), x, y, mode, metrics=WORST, epochs=2, minibatch_size=2, validation=(X, Y))


def test_a_populations_frame_bar_and_plot(capsys):
    options = {"epochs": 2, "validation": (X, Y), "progress": True, "execution_mode": "numpy"}
    histories = gx.Population(mlps()).learn(X, Y, metrics=WORST, **options)
    frame = histories.to_frame()
    assert frame["worst"].tolist() == [x for own in histories for x in own.metrics["worst"]]
    assert frame["validation_mae"].iloc[-1] == histories[2].validation_metrics["mae"][1]
    assert "median worst=" in capsys.readouterr().err
    ax = histories.plot(ax=pytest.importorskip("matplotlib.figure").Figure().subplots())
    close(ax.figure.axes[1].lines[0].get_ydata(), np.median(histories.metrics["worst"], axis=0))


@pytest.mark.parametrize("validation", [None, sequences(4, seed=1)])
def test_restore_best(block_steps, validation):
    net, given = restless(0), sequences(4)
    net.optimizer, twin, seen = gx.SGD(0.5), copy.deepcopy(net), []
    options = {"epochs": 8, "minibatch_size": 2, "shuffle": True, "validation": validation}
    options |= {"execution_mode": "numpy"}
    keep = {"epoch": lambda event: seen.append(twin.state_dict())}
    history = twin.learn(*given, optimizer=gx.SGD(0.5), callbacks=keep, **options)
    best = np.argmin(history.validation_losses if validation else history.epoch_losses)
    assert best < 7
    close(net.learn(*given, restore_best=True, **options).losses, history.losses)
    identical(net.state_dict(), seen[best])


def test_learning_goes_on_from_the_best(mode):
    net = mlp()
    steps = by_hand(net.state_dict(), X, Y, epochs=40, size=7, reduction="sum")
    options = {"minibatch_size": 7, "reduction": "sum", "execution_mode": mode}
    net.learn(X, Y, optimizer=gx.SGD(0.1), epochs=40, restore_best=True, **options)
    best = min(steps, key=lambda step: step.loss)
    same_weights(net.state_dict(), best.weights)
    close(net.learn(X, Y, **options).epoch_losses, [np.mean((predicted_by(best.weights) - Y) ** 2)])


def predicted_by(weights):
    net = mlp()
    net.load_state_dict(weights)
    return predicted(net, X)[1]


@pytest.mark.parametrize("options", [{}, {"validation": data(3, seed=5), "patience": 2}])
def test_each_member_has_its_own_best(mode, block_steps, options):
    x, y = by_member(data, [7, 4, 5])
    options = {"epochs": 9, "minibatch_size": 2, "shuffle": True, "restore_best": True, **options}
    learn_both(mlps(), x, y, mode, numbers={"lr": gx.each([0.05, 0.5, 0.7])}, **options)
