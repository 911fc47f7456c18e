"""How metrics read their targets, and what the losses' options refuse."""

from functools import partial

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.driver.pace import Pace
from graphc.nn import losses
from tests.helpers import Module, close
from tests.learning.test_metrics import passing
from tests.models import data, mlp, predicted, same_weights

EYE, NAN = np.eye(3), np.nan
LOGITS = np.array([[1.0, 2, -1], [-1, -2, -3]])
PADDED = partial(losses.cross_entropy, ignore_index=-1)


def measured(shape, outputs, targets, loss, metric="accuracy", mode="numpy"):
    options = {"optimizer": gx.SGD(0), "minibatch_size": 2, "execution_mode": mode}
    history = passing(shape).learn(outputs, targets, loss=loss, metrics=metric, **options)
    return history.metrics[metric][0]


def weighted(output, target):
    return losses.binary_cross_entropy_with_logits(output, target, pos_weight=2)


def masked(output, target):
    return gx.sum((output - gx.where(target == target, target, output)) ** 2)


@pytest.mark.parametrize(
    ("shape", "outputs", "targets", "loss", "expected"),
    [
        (3, LOGITS, [[1, 1, 0], [0, 1, 0]], weighted, 5 / 6),
        (1, [0.2, -0.2], [1, 0], weighted, 1),
        (3, EYE, [0, 2, -1], lambda y, t: 2 * PADDED(y, t), 1 / 2),
        (3, LOGITS, [[1, 1, 0], [0, 1, 1]], "mse", 1 / 2),
        (3, EYE, [[1, 0, 0], [0, 0, 0], [0, 0, 0]], "cross_entropy", 1),
        (3, EYE, [[1, 0, 0], [NAN, 0, 1], [0, 1, 0]], masked, 1 / 2),
        (("t",), [[1, 2], [3, 1, 2]], [[0, 1], [0, 0, 1]], "cross_entropy", 1 / 2),
    ],
)
def test_accuracy(shape, outputs, targets, loss, expected):
    close(measured(shape, outputs, targets, loss), expected)


@pytest.mark.parametrize("loss", ["cross_entropy", PADDED])
def test_an_empty_sequence_has_no_accuracy(mode, loss):
    outputs, labels = [EYE, EYE[:0], EYE[:2]], [[0, 1, 2], [], [0, 0]]
    close(measured(("t", 3), outputs, labels, loss, mode=mode), 3 / 4)


def test_named_metrics_ignore_what_the_loss_does():
    close(measured(2, [[1, 2]], [[4, NAN]], partial(losses.mse, ignore_nan=True), "l1"), 3)
    smooth = partial(PADDED, label_smoothing=0.5)
    close(measured(3, EYE, [0, 1, -1], smooth, "cross_entropy"), np.log(np.e + 2) - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((), [0.3, -0.3], [1, -1], "mse"), "example 1: the 'accuracy' of one output.*holds -1"),
        ((1, [1.0], [1], lambda y, t: losses.mse(y * 9, t)), "a logit or a probability"),
        ((3, EYE, [0, 1, 2], "cross_entropy", "l1"), "'l1' needs a target in the shape"),
        ((3, EYE, EYE, "mse", {"validation_loss": "l1"}), "another name"),
        ((3, EYE, EYE, "mse", {"gap": "l1", "validation_gap": "mse"}), "another name"),
        ((3, EYE, [0, 1, -100], "cross_entropy"), "holds -100.*ignore_index"),
        ((3, EYE, [0, 1, NAN], "cross_entropy"), "ignore_nan=True"),
        ((2, [[1, 2]], [[4, NAN]], "mse"), "ignore_nan=True"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(gx.GraphcError, match=message):
        measured(*arguments)


@pytest.mark.parametrize(("width", "shape"), [(1, 3), (3, (3, 1))])
def test_pos_weight_must_fit_the_output(width, shape):
    loss = partial(losses.binary_cross_entropy_with_logits, pos_weight=np.ones(shape))
    with pytest.raises(gx.InputError, match="`pos_weight` is"):
        measured(width, np.ones((1, width)), np.ones((1, width)), loss)


@pytest.mark.parametrize("reduction", ["mean", "rows", "sum"])
@pytest.mark.parametrize(
    ("loss", "targets"),
    [("cross_entropy", [1, 1]), (PADDED, [1, -1]), ("kl_div", [[0, 1], [0.5, 0.5, 0]])],
)
def test_a_choice_among_rows_counts_once(loss, targets, reduction):
    weight = torch.nn.Parameter(torch.ones(()))
    reference = Module(lambda module, xs: [x * module.w for x in xs], w=weight)
    options = {"loss": loss, "reduction": reduction, "minibatch_size": 2, "modes": "numpy"}
    scores = [[1.0, 2], [3.0, 1, 2]]
    gx.testing.assert_equivalent(passing(("t",)), scores, targets, reference=reference, **options)


def test_a_metrics_bits_do_not_depend_on_where_blocks_end(monkeypatch):
    def errors(steps):
        monkeypatch.setattr(Pace, "fitting_steps", lambda *_: steps)
        x, y = data(3)
        history = mlp().learn(x, y, metrics="l1", epochs=12, execution_mode="numpy")
        return history.metrics["l1"].tolist()

    assert errors(1) == errors(7) == errors(1000)


@pytest.mark.parametrize(
    ("metrics", "held_out", "names"),
    [
        ("l1", ["y"], ["l1/y"]),
        ({"a": {"y": "l1"}, "b": {"hidden": "l1"}}, ["y"], ["a"]),
        ("l1", [], []),
    ],
)
def test_validation_may_leave_out_a_metrics_target(metrics, held_out, names):
    (x, y), net = data(3), mlp()
    targets = {"y": y, "hidden": np.zeros((3, 4))}
    options = {"validation": (x, {name: targets[name] for name in held_out} or None)}
    options |= {"optimizer": gx.SGD(0), "minimize": "y", "execution_mode": "numpy"}
    history = net.learn(x, targets, metrics=metrics, **options)
    error = abs(predicted(net, x)[1] - y).mean()
    same_weights(history.validation_metrics, {name: [error] for name in names})
    assert history.metrics.keys() >= set(names)


def test_a_callback_may_change_a_metrics_function_but_not_the_names():
    def learn(**changes):
        metrics = {"a": lambda y, t: y[0] * 0}
        options = {"callbacks": {"epoch": lambda _: metrics.update(changes)}, "epochs": 2}
        return mlp().learn(*data(3), metrics=metrics, execution_mode="numpy", **options)

    assert learn(a=lambda y, t: y[0] * 0 + 1).metrics["a"].tolist() == [0, 1]
    with pytest.raises(gx.InputError, match=r"from \['a'\] to \['a', 'b'\]"):
        learn(b="l1")


def test_a_metrics_name_stays_text_in_the_plot(tmp_path):
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    metrics = {"$a_^$": "l1", "_b": "mse"}
    history = mlp().learn(*data(3), metrics=metrics, execution_mode="numpy")
    legend = history.plot(tmp_path / "curves.svg", ax=ax).figure.axes[1].get_legend()
    assert [text.get_text() for text in legend.get_texts()][-2:] == list(metrics)


def test_class_weights_in_another_order_are_refused():
    labels = [0, 1, 1, 2]
    weights = 1 / pytest.importorskip("pandas").Series(labels).value_counts()

    def loss(weight):
        weighted = partial(losses.cross_entropy, weight=weight)
        return passing(3).gradients(
            EYE[[0, 0, 0, 0]], labels, loss=weighted, execution_mode="numpy"
        )

    close(loss(weights.sort_index())[0], np.log(np.e + 2) - 1 / 3)
    for weight in weights, weights.to_dict():
        with pytest.raises(gx.InputError, match="order of the classes"):
            loss(weight)
