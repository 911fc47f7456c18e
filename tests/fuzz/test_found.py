"""The smallest form of faults that random programs, or reading the passes, have turned up."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import check, close


def test_gradient_passes_a_while_loop_that_meets_weights_only_through_an_outer_carry(mode):
    net = gx.Composition(dtype="float64")
    xs, weight = net.input("xs", ("t",)), net.parameter("weight", 0.5)

    def step(carry, x):
        tripled, _ = gx.while_loop(lambda c: c < 9, lambda c: 3 * c, carry, max_steps=1)
        return tripled + weight * x, None

    net.node("y", gx.scan(step, 0.0, xs)[0])
    _, gradients = net.gradients([np.array([1.0, 2.0])], [0.0], execution_mode=mode)
    close(gradients["weight"], 2 * (5 * 0.5) * 5)  # y is 5 * weight


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_maximum_that_a_loop_stores_keeps_its_gradient(mode, keepdims):
    """The backward loop may round the product differently, and must still find the winner."""

    def peaks(weight, xs):
        def step(h, x):
            return gx.tanh(h + x), gx.max(h @ weight.T, keepdims=keepdims)

        return gx.scan(step, gx.ones(33), xs)[1]

    def reference(layer, xs):
        h, found = torch.ones(33, dtype=torch.float64), []
        for x in xs:
            found.append(layer(h).amax(0, keepdim=keepdims))
            h = torch.tanh(h + x)
        return torch.stack(found)

    def build(net):
        layer = net.add("layer", gx.nn.Linear(33, 17, bias=False))
        return layer.weight, torch.nn.Linear(33, 17, bias=False)

    check(mode, peaks, reference, ("full", 33), build=build)


def test_gradient_passes_a_carry_that_no_step_changes(mode):
    def kept(start, xs):
        return gx.scan(lambda carry, x: (carry, None), start, xs)[0]

    check(mode, kept, lambda start, xs: start, (3,), ("t",))


def test_a_loop_result_that_takes_no_gradient_cannot_make_one_nan(mode):
    def total(xs):
        def step(carry, x):
            return carry + x, gx.sqrt(x - x)  # whose slope is infinite

        last, zeros = gx.scan(step, 0.0, xs)
        return last + gx.stop_gradient(gx.sum(zeros))

    check(mode, total, torch.sum, ("t",))


def test_gradients_report_an_index_into_an_axis_that_is_empty_in_every_example(mode):
    net = gx.Composition(dtype="float64")
    xs = net.input("xs", ("t",)) * net.parameter("weight", 0.5)
    net.node("y", gx.tanh(xs[::-1] * gx.softmax(xs))[1:][0] + gx.softmax(xs[::2])[-1])
    with pytest.raises(gx.InputError, match="example 0"):
        net.gradients([np.zeros(0), np.zeros(0)], [1.0, 2.0], execution_mode=mode)


def test_a_sum_over_several_long_axes_keeps_its_digits(mode):
    net = gx.Composition()
    net.node("y", net.input("x", (65, 130)) * net.parameter("w", 1.0))
    x = np.full((40, 65, 130), 0.3, np.float32)
    _, gradients = net.gradients(x, x, loss=lambda y, _: gx.sum(y), execution_mode=mode)
    np.testing.assert_allclose(gradients["w"], 65 * 130 * 0.3, 2e-6)


def test_gradient_passes_two_carries_that_take_the_same_value(mode):
    def twins(start, xs):
        def step(carry, x):
            new = gx.tanh(carry[0] + 2 * carry[1] + x)
            return (new, new), (new, new)

        (first, second), (ys, same) = gx.scan(step, (start, start * start), xs)
        return first + 3 * second + gx.sum(ys * gx.sin(same), 0)

    def reference(start, xs):
        first, second, total = start, start * start, 0
        for x in xs:
            first = second = torch.tanh(first + 2 * second + x)
            total = total + first * first.sin()
        return first + 3 * second + total

    check(mode, twins, reference, (3,), ("t", 3))


def test_a_state_that_is_overwritten_and_never_read(mode):
    net = gx.Composition()
    x = net.node("y", 2 * net.input("x", 2))
    net.update(net.state("latest", np.zeros(2)), lambda old, new: new, x)
    net.run([[1, 2], [3, 4]], execution_mode=mode)
    assert net.state_dict()["latest"].tolist() == [6, 8]


def test_weights_that_only_an_unused_part_of_a_loop_reads(mode):
    net = gx.Composition(dtype="float64")
    used, unused = net.parameter("used", 1.0), net.parameter("unused", 3.0)
    fixed, x = net.parameter("fixed", 2.0, trainable=False), net.input("x", ("time",))
    net.node("y", gx.scan(lambda c, x: (c + used * x, gx.tanh(c * unused * fixed)), 0.0, x)[0])
    assert net.run([[1, 2]], execution_mode=mode)["y"] == 3
    net.learn([[1, 2]], [0], optimizer=gx.SGD(0.5, weight_decay=1), execution_mode=mode)
    assert net.state_dict() == {"used": 1 - 0.5 * (18 + 1), "unused": 3, "fixed": 2}
