"""A derivative that would miss a path is refused, and one that has no path is zeros."""

import numpy as np
import pytest

import graphc as gx
from tests.derivatives.test_meaning import X, start, value_of
from tests.helpers import close


@pytest.mark.parametrize(
    ("used", "variable"),
    [
        (lambda x, w: x[:2], lambda x, w: x[0]),
        (lambda x, w: x[0] * x[1], lambda x, w: x[1:]),
        (lambda x, w: x[[2, 0]], lambda x, w: x[2]),
        (lambda x, w: x * w, lambda x, w: gx.concat([x, w])),
        (lambda x, w: x[0] * x[1], lambda x, w: gx.stack([x[0], x[1]])),
    ],
)
def test_a_variable_that_overlaps_or_joins_what_was_used_is_refused(used, variable):
    _, x, w = start()
    with pytest.raises(gx.TraceError, match="not computed from this"):
        gx.hessian(gx.sum(gx.sin(used(x, w))), variable(x, w))


def test_other_parts_of_what_was_used_have_no_slope():
    net, x, w = start()
    for variable in x[2], x[1:][1], gx.concat([x[2:], w]):
        assert not value_of(net, gx.grad(gx.sum(x[:2] ** 2), variable)).any()


def energy_model(is_named, through):
    net, x, _ = start()
    z, prior = gx.zeros(3), gx.zeros(3)
    z = net.node("z", z) if is_named else z
    h = net.node("h", through(z + net.node("drive", 2 * x) + prior))
    net.node("force", gx.grad(gx.sum(h**3), z))
    return net


@pytest.mark.parametrize(
    "through", [lambda x: x, lambda x: gx.scan(lambda c, x: (c, x + c), 0.0, x)[1]]
)
def test_a_node_that_a_derivative_has_copied_is_refused(through):
    net, options = energy_model(False, through), {"execution_mode": "numpy"}
    for call in lambda: net.jacobian(X, "force", "h", **options), lambda: net.select("h"):
        with pytest.raises(gx.InputError, match=r"a copy of 'h'.*Name that variable"):
            call()
    expected = 12 * X[:, None] * np.eye(3)
    close(net.jacobian(X, "force", "drive", **options), expected)
    close(energy_model(True, through).jacobian(X, "force", "h", **options), expected)


def test_a_jacobian_by_a_constant_that_was_named_after_use_is_refused():
    net = gx.Composition()
    x, gain = net.input("x", 2), gx.asarray([2.0, 3.0])
    net.node("y", x * gain)
    net.node("gain", gain)
    with pytest.raises(gx.InputError, match="read without that name"):
        net.jacobian(np.ones((1, 2)), "y", "gain")
