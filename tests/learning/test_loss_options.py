"""Losses with options, and the denominators of their means, against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import graphc as gx
from graphc.data.working_set import WorkingSet
from graphc.nn import losses
from tests.models import close, same_weights
from tests.populations.alone import learn_both

RNG = np.random.default_rng(0)
X, LABELS = RNG.standard_normal((6, 2, 3)), np.array([[0, 2], [1, 1], [2, 0]] * 2)
SOFT = RNG.dirichlet(np.ones(3), (6, 2))
WEIGHT = np.array([0.5, 2.0, 0.0])
LENGTHS = [3, 0, 1, 5, 2]
WORDS = [RNG.standard_normal((n, 3)) for n in LENGTHS]
TAGS = [np.array(x, int) for x in ([0, 1, 2], [], [1], [2, 1, 0, 0, 1], [2, 2])]


def scaled(shape, last=lambda y: y, seed=0):
    net = gx.Composition(dtype="float64")
    net.node("y", last(net.input("x", shape) * net.parameter("w", [1.0, -2.0, 0.5 + seed])))
    return net


def check(net, x, targets, theirs, mode, **options):
    """`theirs` takes the product of the weight and all of the examples' rows."""
    weight = torch.tensor(net.state_dict()["w"], requires_grad=True)
    expected = theirs(weight * torch.tensor(np.concatenate(x) if type(x) is list else x))
    expected.backward()
    loss, gradients = net.gradients(x, targets, execution_mode=mode, **options)
    close(loss, expected.item())
    close(gradients["w"], weight.grad)
    options |= {"minibatch_size": len(x), "validation": (x, targets), "execution_mode": mode}
    history = net.learn(x, targets, optimizer=gx.SGD(0), **options)
    close(history.losses, [expected.item()])
    if options.get("reduction") != "sum":
        close([history.epoch_losses, history.validation_losses], [[expected.item()]] * 2)


ELEMENTWISE = {
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "poisson_nll": functional.poisson_nll_loss,
    "binary_cross_entropy_with_logits": functional.binary_cross_entropy_with_logits,
    "binary_cross_entropy": lambda y, t: functional.binary_cross_entropy(y.sigmoid(), t),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_nan_targets_count_for_nothing(name):
    targets = np.where(RNG.random(SOFT.shape) < 0.4, np.nan, SOFT)
    targets[1], last = np.nan, gx.sigmoid if name == "binary_cross_entropy" else lambda y: y
    kept, loss = ~np.isnan(targets), partial(getattr(losses, name), ignore_nan=True)
    theirs = lambda y: ELEMENTWISE[name](y[kept], torch.tensor(targets[kept]))  # noqa: E731
    check(scaled((2, 3), last), X, targets, theirs, "numpy", loss=loss)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("huber", {}),
        (partial(losses.huber, delta=0.3), {"delta": 0.3}),
        ("binary_cross_entropy_with_logits", {}),
        (
            partial(losses.binary_cross_entropy_with_logits, pos_weight=WEIGHT),
            {"pos_weight": WEIGHT},
        ),
    ],
)
def test_new_losses(loss, options):
    options = {name: x if name == "delta" else torch.tensor(x) for name, x in options.items()}
    function, x = ELEMENTWISE[loss if type(loss) is str else loss.func.__name__], X * [0, 1, 400]
    theirs = lambda y: function(y, torch.tensor(SOFT), **options)  # noqa: E731
    check(scaled((2, 3)), x, SOFT, theirs, "numpy", loss=loss)


def entropy(y, targets, weight=None, **options):
    targets = torch.tensor(targets)
    flat = targets.reshape(-1, 3) if targets.is_floating_point() else targets.ravel()
    weight = None if weight is None else torch.tensor(weight)
    return functional.cross_entropy(y.reshape(-1, 3), flat, weight, **options)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (LABELS, {"weight": WEIGHT}),
        (LABELS[:, 0], {"weight": WEIGHT}),
        (LABELS[:, 0], {"ignore_index": 1}),
        (np.where(LABELS == 0, -100, LABELS), {"ignore_index": -100}),
        (LABELS, {"label_smoothing": 0.2}),
        (SOFT, {"weight": WEIGHT, "label_smoothing": 0.2}),
    ],
)
def test_options_of_cross_entropy(targets, options):
    x, loss = X if targets.ndim > 1 else X[:, 0], partial(losses.cross_entropy, **options)
    theirs = partial(entropy, targets=targets, **options)
    check(scaled(x.shape[1:]), x, targets, theirs, "numpy", loss=loss)


@pytest.mark.parametrize("reduction", ["mean", "sum", "rows"])
def test_a_wrapped_loss_with_all_options(mode, reduction):
    options = {"weight": WEIGHT + 1, "ignore_index": 1, "label_smoothing": 0.1}
    chosen = "sum" if reduction == "sum" else "mean"
    theirs = partial(entropy, targets=LABELS[:, 0], reduction=chosen, **options)
    loss = lambda y, t: losses.cross_entropy(y, t, **options)  # noqa: E731
    check(scaled(3), X[:, 0], LABELS[:, 0], theirs, mode, loss=loss, reduction=reduction)


def test_missing_labels_and_distributions():
    kept, loss = LABELS != 1, partial(losses.cross_entropy, ignore_nan=True)
    theirs = partial(entropy, targets=LABELS, ignore_index=1)
    check(scaled((2, 3)), X, np.where(kept, LABELS, np.nan), theirs, "numpy", loss=loss)
    gaps = np.where(kept[..., None], SOFT, [np.nan, 0, 1])
    check(scaled((2, 3)), X, gaps, lambda y: entropy(y[kept], SOFT[kept]), "numpy", loss=loss)
    theirs = lambda y: functional.kl_div(y[kept], torch.tensor(SOFT[kept]), reduction="batchmean")  # noqa: E731
    check(scaled((2, 3)), X, gaps, theirs, "numpy", loss=partial(losses.kl_div, ignore_nan=True))


@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT + 1, "ignore_index": 2}])
def test_the_mean_over_rows(mode, options):
    theirs = partial(entropy, targets=np.concatenate(TAGS), **options)
    loss = partial(losses.cross_entropy, **options)
    check(scaled(("t", 3)), WORDS, TAGS, theirs, mode, loss=loss, reduction="rows")


def test_a_sequence_counts_once_unless_all_of_it_is_ignored():
    def theirs(y):
        pairs = list(zip(y.split(LENGTHS), TAGS, strict=True))
        return sum(entropy(*pairs[i], ignore_index=2) for i in (0, 2, 3)) / 4  # one is empty

    loss = partial(losses.cross_entropy, ignore_index=2)
    check(scaled(("t", 3)), WORDS, TAGS, theirs, "numpy", loss=loss)


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"loss": "sse"}, lambda y: (y**2).sum(1).mean()),
        ({"loss": lambda y, t: gx.mean(abs(y - t))}, lambda y: y.abs().mean()),
        ({"minimize": "y"}, lambda y: (y**2).mean() + y.sum(1).mean()),
    ],
)
def test_other_terms_by_rows(options, theirs):
    zeros = [0 * x for x in WORDS]
    check(scaled(("t", 3)), WORDS, zeros, theirs, "numpy", reduction="rows", **options)


def test_figures_do_not_depend_on_minibatches(monkeypatch):
    net, loss = scaled(("t", 3)), partial(losses.cross_entropy, ignore_index=1)
    theirs = partial(entropy, targets=np.concatenate(TAGS), ignore_index=1)
    options = {"loss": loss, "reduction": "rows", "execution_mode": "numpy"}
    expected = theirs(torch.tensor(np.concatenate(WORDS) * [1, -2, 0.5])).item()
    stream = [([x], [t]) for x, t in zip(WORDS, TAGS, strict=True) if len(x)]
    for given in (WORDS, TAGS), (stream,):
        history = net.learn(
            *given, optimizer=gx.SGD(0), epochs=3, retain={"losses": "run"}, **options
        )
        close([*history.epoch_losses, *history.losses], [expected] * 4)

    whole = net.gradients(WORDS, TAGS, **options)
    monkeypatch.setattr(WorkingSet, "cuts", lambda *_: np.array([0, 2, 4, 5]))
    check(net, WORDS, TAGS, theirs, "numpy", loss=loss, reduction="rows")
    found, gradients = gx.Population.repeat(net, 2).gradients(WORDS, TAGS, **options)
    close(found, [expected] * 2)
    same_weights({"w": gradients["w"][1]}, whole[1])


def test_members_pool_their_own_rows(mode):
    nets, loss = [scaled(("t", 3), seed=i) for i in range(2)], partial(losses.nll, ignore_index=1)
    x, y = gx.each([WORDS, WORDS[2:]]), gx.each([TAGS, TAGS[2:]])
    options = {"loss": loss, "reduction": "rows", "minibatch_size": 2, "epochs": 4}
    learn_both(nets, x, y, mode, **options)
    learn_both(nets, x, y, mode, validation=(x, y), retain={"losses": "run"}, **options)


def test_ignored_targets_are_not_blamed_for_divergence():
    options = {"loss": partial(losses.mse, ignore_nan=True), "execution_mode": "numpy"}
    targets, net = np.where(SOFT > 0.4, np.nan, SOFT), scaled((2, 3))
    for model in gx.Population([net]), net:
        with pytest.raises(gx.DivergenceError, match="learning rate"):
            model.learn(X, targets, optimizer=gx.SGD(1e200), **options)


@pytest.mark.parametrize(
    ("loss", "targets", "message"),
    [
        (partial(losses.cross_entropy, weight=[1, 2]), LABELS, "one weight for each class"),
        (partial(losses.cross_entropy, weight=[1, -2, 1]), LABELS, "at least 0, not -2"),
        (partial(losses.cross_entropy, label_smoothing=2), LABELS, "label_smoothing"),
        (partial(losses.cross_entropy, ignore_index=0.5), LABELS, "whole number"),
        (partial(losses.cross_entropy, ignore_index=0), SOFT, "for class indices"),
        (partial(losses.cross_entropy, ignore_index=-1), LABELS - 2, "example 0.*holds -2"),
        (partial(losses.cross_entropy, ignore_nan=True), LABELS / 2, "example 1.*whole number"),
        (partial(losses.huber, delta=0), SOFT, "above 0"),
        ("binary_cross_entropy_with_logits", -SOFT, "between 0 and 1"),
        (partial(functional.cross_entropy, ignore_index=0), LABELS, "PyTorch's"),
    ],
)
def test_bad_options(loss, targets, message):
    with pytest.raises(gx.InputError, match=message):
        scaled((2, 3)).learn(X, targets, loss=loss, execution_mode="numpy")
