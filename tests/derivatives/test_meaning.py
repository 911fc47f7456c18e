"""What a derivative is taken with respect to, against arithmetic."""

import pickle
import re
from unittest import mock

import numpy as np
import pytest

import graphc as gx
from graphc.driver.query import QUERIES, query_for
from graphc.ir.elementwise import RULES
from tests.fuzz.slopes import checked_slopes
from tests.helpers import close

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]])
W = np.array([0.3, -0.2, 0.7])
ONES = np.ones_like(X)


def start():
    net = gx.Composition(dtype="float64")
    return net, net.input("x", 3), net.parameter("w", W)


def value_of(net, value, inputs=X, mode="numpy"):
    """As a copy that was saved and loaded gives it."""
    net.node(name := f"result {len(net.nodes)}", value)
    return pickle.loads(pickle.dumps(net)).run(inputs, outputs=name, execution_mode=mode)[name]


def test_a_weights_derivative_is_each_examples_own(mode):
    net, x, w = start()
    slopes = gx.stack([gx.grad(gx.sum(x * w) ** 2, w), gx.grad(gx.sum(w**3), w)])
    expected = np.stack([2 * (X @ W)[:, None] * X, 3 * W**2 * ONES], 1)
    close(value_of(net, slopes, mode=mode), expected)


def test_trees_nest_as_y_and_then_as_x():
    net, x, w = start()
    scale = net.parameter("scale", 2.0)
    blocks = gx.hessian(scale**2 * gx.sum(x * w**2), {"scale": scale, "rest": (w, x)})
    close(value_of(net, blocks["scale"]["scale"]), 2 * X @ W**2)
    close(value_of(net, blocks["rest"][0]["scale"]), 8 * X * W)
    close(value_of(net, blocks["rest"][1]["rest"][0]), np.diag(8 * W) * np.ones((2, 1, 1)))


def test_one_variable_may_be_computed_from_another():
    net, x, _ = start()
    h = gx.sin(x)
    by_x, by_h = gx.grad(gx.sum(h * x), (x, h))
    close(value_of(net, by_x), np.cos(X) * X + np.sin(X))
    close(value_of(net, by_h), X)


def test_an_outer_variable_may_lie_on_an_inner_derivatives_path():
    net, x, _ = start()
    h = 2 * x
    close(value_of(net, gx.grad(gx.sum(gx.grad(gx.sum(h**3), x)), h)), 12 * 2 * X)


def test_any_order():
    net, x, _ = start()
    value = gx.sin(2 * x)
    for _ in range(5):
        value = gx.grad(gx.sum(value), x)
    close(value_of(net, value), 32 * np.cos(2 * X))


def test_stop_gradient_holds_at_every_order():
    net, x, _ = start()
    slope = gx.grad(gx.sum(x**2 * gx.stop_gradient(x)), x)
    close(value_of(net, slope), 2 * X**2)
    close(value_of(net, gx.grad(gx.sum(slope), x)), 2 * X)


def test_a_state_and_a_stopped_value_can_be_variables():
    net, x, _ = start()
    state, held = net.state("s", W), gx.stop_gradient(x)
    by_state, by_held = gx.grad(gx.sum(state**2 * held * x), (state, held))
    close(value_of(net, by_state), 2 * W * X**2)
    close(value_of(net, by_held), W**2 * X)


def test_zeros_where_y_does_not_depend_on_x():
    net, x, w = start()
    q, p = x[0], x[1]
    close(value_of(net, gx.grad(gx.sum(x), w)), 0 * X)
    close(value_of(net, gx.stack(gx.grad(q**2, (q, p)))), 2 * X[:, :2] * [1, 0])
    close(value_of(net, gx.hessian(gx.sum(x * w), x)), np.zeros((2, 3, 3)))


def test_a_while_loop_without_weights_is_differentiated():
    net, x, _ = start()
    power, _ = gx.while_loop(
        lambda p: p[0] < 3, lambda p: (p[0] + 1, p[1] * x), (0, x), max_steps=9
    )
    close(value_of(net, gx.grad(gx.sum(power[1]), x)), 4 * X**3)


def test_equal_values_are_told_apart():
    net, x, _ = start()
    a, b = x * 1, x * 1
    y = net.node("y", gx.sum(gx.sin(a) * gx.sin(b) ** 2))
    slope = gx.grad(y, a)
    close(value_of(net, slope), np.cos(X) * np.sin(X) ** 2)
    close(value_of(net, gx.grad(gx.sum(slope), b)), 2 * np.cos(X) ** 2 * np.sin(X))
    close(value_of(net, gx.grad(y, x)), 3 * np.cos(X) * np.sin(X) ** 2)


def test_equal_constants_are_told_apart_through_a_loop():
    net, x, _ = start()
    h, c, unused = gx.zeros(()), gx.zeros(()), gx.zeros(())
    (last, _), _ = gx.scan(
        lambda hc, x: ((hc[0] * x + hc[1], gx.maximum(hc[1], -1)), None), (h, c), x
    )
    y = net.node("y", gx.where(x[0] > 9, 0.0, last + 0.0))
    expected = np.stack([X.prod(1), X[:, 1] * X[:, 2] + X[:, 2] + 1, [0, 0]], 1)
    close(value_of(net, gx.stack(gx.grad(y, (h, c, unused)))), expected)


def test_descent_from_zeros_beside_other_zeros():
    net, x, _ = start()
    z, prior = gx.zeros(3), gx.zeros(3)
    for _ in range(3):
        z = z - 0.25 * gx.grad(gx.sum((z - x - prior) ** 2), z)
    close(value_of(net, z), X * (1 - 0.5**3))


@pytest.mark.parametrize(
    "variable", [lambda x: x[0], lambda x: x.reshape(1, 3), lambda x: gx.sin(x), lambda x: x[::-1]]
)
def test_a_value_that_only_holds_the_same_numbers_is_refused(variable):
    _, x, _ = start()
    with pytest.raises(gx.TraceError, match=r"test_meaning.py:\d+: .*not computed from this"):
        gx.grad(gx.sum(gx.sin(x)), variable(x))


def test_a_value_may_be_named_after_it_was_used():
    net, x, _ = start()
    h = gx.sin(x)
    y = net.node("y", gx.sum(h**2))
    early = gx.grad(y, h)
    net.node("h", h)
    close(value_of(net, early), 2 * np.sin(X))
    close(value_of(net, gx.grad(y, h)), 2 * np.sin(X))


def test_a_nested_composition_keeps_its_partial_derivatives():
    inner = gx.Composition(dtype="float64")
    a, b = inner.input("a", 3), inner.input("b", 3)
    inner.node("slope", gx.grad(gx.sum(a**2 * b**3), a))
    net, x, _ = start()
    part, first, second = net.add("part", inner), x * 1, x * 1
    close(value_of(net, part(x, x)["slope"]), 2 * X**4)
    close(value_of(net, gx.grad(gx.sum(part(first, second)["slope"]), second)), 6 * X**3)


def test_in_a_body_the_carry_is_held_and_what_it_closes_over_is_not(mode):
    net, x, w = start()
    squares = w**2

    def step(carry, row):
        y = carry * gx.sum(squares) * row
        return y, (gx.grad(y, w), gx.grad(y, carry), gx.grad(y, row))

    _, (by_w, by_carry, by_row) = gx.scan(step, w[0], x)
    total = W @ W
    carries = W[0] * np.cumprod(np.c_[[1, 1], X[:, :2] * total], 1)
    expected = [2 * W * (carries * X)[..., None], total * X[..., None], total * carries[..., None]]
    slopes = gx.concat([by_w, by_carry[:, None], by_row[:, None]], 1)
    close(value_of(net, slopes, mode=mode), np.concatenate(expected, 2))


def test_a_jacobian_on_two_ragged_axes():
    net = gx.Composition(dtype="float64")
    xs = net.input("xs", ("t",))
    _, sums = gx.scan(lambda total, x: (total + x**2,) * 2, 0.0, xs)
    slopes = gx.jacobian(sums, xs)
    assert slopes.shape == ("t", "t")
    data = [np.array([1.0, 2, 3]), np.zeros(0), np.array([4.0])]
    found = value_of(net, slopes @ xs, data).to_list()
    for ours, x in zip(found, data, strict=True):
        close(ours, np.cumsum(2 * x * x))


def test_a_gradient_penalty_in_a_loss(mode):
    net, x, w = start()
    net.node("y", gx.sum(gx.sin(x * w)))

    def loss(output, target):
        return gx.sum(gx.grad(output, x) ** 2)

    found, gradients = net.gradients(X, np.zeros(2), loss=loss, execution_mode=mode)
    slopes = W * np.cos(X * W)
    close(found, (slopes**2).sum(1).mean())
    close(gradients["w"], (2 * slopes * (np.cos(X * W) - W * X * np.sin(X * W))).mean(0))


def test_a_constant_variable_of_a_loss_may_change():
    net, x, w = start()
    net.node("y", gx.sum(x * w))
    for number in 1.0, 2.0, 3.0:

        def loss(output, target, number=number):
            at = gx.asarray(number)
            return gx.grad(output * at**2, at)

        found, _ = net.gradients(X, np.zeros(2), loss=loss, execution_mode="numpy")
        close(found, 2 * number * (X @ W).mean())


def test_a_branch_that_nobody_takes_spoils_no_gradient_of_a_derivative():
    net, x, w = start()
    y = gx.cond(x[0] > 9, lambda: gx.sum(gx.sqrt(w) * x**2), lambda: gx.sum(w * x**2))
    net.node("slope", gx.sum(gx.grad(y, x)))
    _, gradients = net.gradients(X, np.zeros(2), loss=lambda y, _: y, execution_mode="numpy")
    close(gradients["w"], 2 * X.mean(0))


def test_an_index_that_only_a_derivative_reads_is_checked():
    net, x, _ = start()
    rows = net.input("rows", 2, "int64")
    y, _ = gx.scan(lambda total, row: (total + x[row] ** 2, None), 0.0, rows)
    net.node("slope", gx.grad(y, x))
    with pytest.raises(gx.InputError, match="example 1: the index into `x`"):
        net.run({"x": X, "rows": [[0, 1], [2, 3]]}, execution_mode="numpy")


def test_a_batch_norm_is_differentiated_only_while_it_uses_running_statistics():
    net, x, w = start()
    h = net.add("norm", gx.nn.BatchNorm(3, eps=0))(x * w)
    net.node("through", gx.grad(gx.sum(h**2), x))
    net.node("after", gx.grad(gx.sum(h**2), h))
    close(net.run(X, execution_mode="numpy")["through"], 2 * X * W**2)
    loss, _ = net.gradients(X, {"after": 0 * X}, execution_mode="numpy")
    close(loss, 4)
    with pytest.raises(gx.TraceError, match=r"test_meaning.py:\d+: .*batch norm"):
        net.learn(X, {"through": X}, minibatch_size=2, execution_mode="numpy")


def test_errors_name_the_type_and_the_remedy():
    _, x, _ = start()
    with pytest.raises(gx.ShapeError, match=r"(?s)scalar .* not f64\[3\].*jacobian"):
        gx.grad(x, x)
    with pytest.raises(gx.ShapeError, match=r"(?s)respect to i64\[\].*astype"):
        gx.grad(x[0], gx.argmax(x))
    with pytest.raises(gx.TraceError, match="ndarray"):
        gx.grad(x[0], W)
    with pytest.raises(gx.TraceError, match="Call the function"):
        gx.grad(gx.sum, x)
    carries = []
    last, _ = gx.scan(lambda carry, row: (carries.append(carry) or carry * row, None), 1.0, x)
    with pytest.raises(gx.TraceError, match="outside the loop"):
        gx.grad(last, carries[-1])
    with pytest.raises(gx.TraceError, match="two compositions"):
        gx.grad(x[0], start()[1])


def test_a_derivative_reads_its_nodes_in_a_summary_and_a_drawing():
    net, x, w = start()
    h = net.node("h", gx.tanh(x * w))
    net.node("slope", gx.grad(net.node("energy", gx.sum(h**2)), h))
    assert net.outputs == ["slope"] and "energy" in str(net).split("slope")[1]
    assert "perturbed(" in net.explain("graph")
    assert net.draw().source.count("->") == 5
    close(net.select("h", "slope").run(X, execution_mode="numpy")["slope"], 2 * X)


@pytest.mark.parametrize("stands", ["inside", "outside"])
def test_a_slope_that_all_examples_share_is_no_nan_where_nobody_takes_its_branch(stands):
    net, x, w = start()
    scale = net.parameter("scale", 0.0)

    def unsafe():
        return gx.sum(x / scale + gx.sqrt(w))

    def total_slope(y):
        return gx.sum(sum(gx.grad(y, (x, w))))

    if stands == "inside":
        slope = gx.cond(scale > 0, lambda: total_slope(unsafe()), lambda: 0.0)
    else:
        slope = total_slope(gx.cond(scale > 0, unsafe, lambda: 0.0))
    net.node("y", slope + scale + gx.sum(w))
    _, gradients = net.gradients(X, minimize="y", execution_mode="numpy")
    close(gradients["scale"], 1)
    close(gradients["w"], np.ones(3))


def test_a_weight_is_not_copied_for_each_step_of_each_example():
    net = gx.Composition()
    cell, xs = net.add("cell", gx.nn.RNNCell(7, 5)), net.input("xs", ("t", 7))
    last, _ = gx.scan(lambda h, x: (cell(x, h), None), gx.zeros(5), xs)
    net.node("slope", gx.grad(gx.sum(last), cell.weight_ih))
    assert not re.search(r"5, 7\] = gather", net.explain("ir"))


def test_a_nan_that_arises_in_a_derivative_is_traced_to_its_op():
    net, x, w = start()
    net.node("slope", gx.grad(gx.sum(gx.sqrt((x * w) ** 2)), x))
    with pytest.raises(gx.DivergenceError, match=r"example 1 arose in the derivative of `sqrt`"):
        net.learn(X * [[1], [0]], minimize="slope", minibatch_size=2, execution_mode="numpy")


def test_an_update_can_descend_a_gradient():
    net, x, _ = start()
    fast, expected = net.state("fast", W), W
    net.node("y", fast @ x)
    net.update(fast, lambda old, x: old - 0.1 * gx.grad((old @ x - 1) ** 2, old), x)
    net.run(X, minibatch_size=2, execution_mode="numpy")
    for row in X:
        expected = expected - 0.2 * (expected @ row - 1) * row
    close(net.state_dict()["fast"], expected)


def test_added_zeros_give_the_effect_of_each_steps_state():
    net, x, _ = start()
    nudges = gx.zeros(3)
    last, _ = gx.scan(lambda h, row: (h * row[0] + row[1], None), 1.0, (x, nudges))
    close(value_of(net, gx.grad(last, nudges)), np.c_[X[:, 1] * X[:, 2], X[:, 2], [1, 1]])


def test_minibatches_allow_for_the_rounds_that_a_derivative_keeps():
    net = gx.Composition()
    x = net.input("x", 4096)
    last, _ = gx.while_loop(lambda h: h[0] > 0, gx.sin, x, max_steps=1000)
    net.node("last", last)
    net.node("slope", gx.grad(gx.sum(last), x))
    sizes = [query_for(net._cache, [name]).working_set.minibatch_size for name in net.nodes]
    assert sizes[1] * 10 < sizes[0]


def test_the_fuzzers_finite_differences_catch_a_slightly_wrong_slope():
    def found():
        net, x, _ = start()
        return value_of(net, checked_slopes(lambda z: gx.sum(gx.tanh(z * x)), x))

    close(found(), X / np.cosh(X * X) ** 2)
    QUERIES.clear()
    wrong = RULES["tanh"]._replace(slopes=(lambda g, out, x: g * (1.001 - out * out),))
    with mock.patch.dict(RULES, tanh=wrong):
        assert np.isnan(found()).all()
