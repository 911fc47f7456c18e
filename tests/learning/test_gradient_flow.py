"""A call of `learn` that could change nothing is refused, with the cause."""

import numpy as np
import pytest

import graphc as gx


def diffusion(w, x):
    def step(evidence):
        return evidence + w[0] + 0.1 * gx.random.normal()

    return gx.while_loop(lambda evidence: abs(evidence) < 1, step, x, max_steps=50)


def model(compute, trainable=True):
    net = gx.Composition(dtype="float64")
    net.node("y", compute(net.parameter("w", [0.3, 0.2], trainable=trainable), net.input("x", ())))
    return net


CAUSES = {
    "count of steps": lambda w, x: diffusion(w, x)[1],
    "argmax": lambda w, x: gx.argmax(gx.softmax(w * x)),
    "argmin": lambda w, x: gx.asarray([4.0, 5.0])[gx.argmin(w * x)],
    "comparison": lambda w, x: gx.where(w[0] * x > 0.1, 2.0, x),
    "only through a comparison,": lambda w, x: gx.cond(w[0] > x, lambda: x, lambda: -x),
    "through a comparison": lambda w, x: gx.random.bernoulli(gx.sigmoid(w[0] + x)),
    "stop_gradient": lambda w, x: gx.stop_gradient(w[0]) * x,
    "`sign`": lambda w, x: gx.sign(w[0] - x),
    "through `sign`": lambda w, x: gx.scan(lambda c, v: (c + gx.sign(v), c), x, w)[0],
    "`//`": lambda w, x: (w[0] + x) // 0.1,
    "conversion to int64": lambda w, x: (w[0] * x).astype("int64"),
    "node that depends on a trainable weight: 'w'": lambda w, x: 2 * x,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_no_gradient_reaches_any_weight(mode, cause):
    net = model(CAUSES[cause])
    with pytest.raises(gx.InputError, match=f"nothing to learn.*'y'.*{cause}"):
        net.learn([0.5, 0.1], [1, 2], optimizer=gx.AdamW(), execution_mode=mode)
    assert isinstance(net.optimizer, gx.SGD)
    assert net.gradients([0.5, 0.1], [1, 2], execution_mode=mode)[1]["w"].tolist() == [0, 0]


def test_there_is_no_trainable_weight(mode):
    with pytest.raises(gx.InputError, match="Every weight is frozen: 'w'"):
        model(lambda w, x: w[0] * x, trainable=False).learn([([1], [1])], execution_mode=mode)
    net = gx.Composition()
    net.node("y", net.input("x", ()))
    with pytest.raises(gx.InputError, match="has no weights"):
        net.learn([1], [1], execution_mode=mode)


@pytest.mark.parametrize(
    "compute",
    [
        lambda w, x: diffusion(w, x)[0],
        lambda w, x: w[gx.argmax(w * x)],
        lambda w, x: w[0] + gx.stop_gradient(gx.sign(w[0]) - w[0]),
        lambda w, x: gx.sign(w[1]) * w[0],
    ],
)
def test_one_way_to_one_weight_is_enough(mode, compute):
    net = model(compute)
    net.learn([0.5], [5], execution_mode=mode)
    assert net.state_dict()["w"][0] > 0.3


def test_a_state_that_changes_is_enough(mode):
    net = gx.Composition()
    x, trace = net.input("x", ()), net.state("trace", 0.0)
    net.node("y", trace)
    net.update(trace, lambda trace: trace + x)
    np.testing.assert_array_equal(net.learn([1, 2], [3, 3], execution_mode=mode).losses, [9, 4])
    with pytest.raises(gx.InputError, match="no state changes"):
        net.learn([1, 2], [3, 3], update_state=False, execution_mode=mode)


def test_a_loss_that_ignores_the_output():
    with pytest.raises(gx.InputError, match="must compute with its first argument"):
        model(lambda w, x: w[0] * x).learn([1], [1], loss=lambda y, t: t * t)
