"""Loops and branches, against the same code run on one PyTorch example at a time."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.limits import MAX_NESTING
from tests.helpers import check, close, eager_fold, eager_while, value_and_slope


def eager_scan(fn, carry, xs, reverse=False):
    """For one tensor of ys. A step on made-up zeros gives their shape where there are no rows."""
    parts = xs if isinstance(xs, tuple) else (xs,)

    def step(carry, rows):
        return fn(carry, tuple(rows) if isinstance(xs, tuple) else rows[0])

    order = range(len(parts[0]))
    if not order:
        _, y = step(carry, [x.sum(0) for x in parts])
        return carry, None if y is None else y[None][:0]
    ys = {}
    for i in reversed(order) if reverse else order:
        carry, ys[i] = step(carry, [x[i] for x in parts])
    return carry, None if ys[0] is None else torch.stack([ys[i] for i in order])


EAGER = SimpleNamespace(
    scan=eager_scan,
    while_loop=eager_while,
    fold=eager_fold,
    cond=lambda pred, if_true, if_false: if_true() if pred else if_false(),
    zeros=lambda shape: torch.zeros(shape, dtype=torch.float64),
    length=len,
    softmax=lambda x: x.softmax(-1),
    **{name: getattr(torch, name) for name in ("tanh", "log", "sqrt", "arange", "stack", "where")},
)
CASES = {}


def case(*shapes):
    def register(fn):
        CASES[fn.__name__] = (lambda *xs: fn(gx, *xs), lambda *xs: fn(EAGER, *xs), *shapes)

    return register


def recurrence(m, xs, w, **options):
    return m.scan(lambda h, x: (m.tanh(h @ w + x),) * 2, m.zeros(2), xs, **options)


def heap(m, xs):
    """Each row's children are the row before it and, from row 2, the one halfway back."""
    place = m.arange(m.length(xs))
    return m.stack([place - 1, m.where(place > 1, place // 2 - 1, -1)], 1)


@case(("t", 2), (2, 2))
def last_carry(m, xs, w):
    return recurrence(m, xs, w)[0]


@case(("t", 2), (2, 2))
def reverse_after_forward(m, xs, w):
    carry, ys = recurrence(m, recurrence(m, xs, w)[1], w, reverse=True)
    return ys * carry


@case((4, 2), (2, 2))
def fixed_length(m, xs, w):
    return recurrence(m, xs, w, reverse=True)[1]


@case(("t", 2), ("t",), (2,))
def tuples(m, xs, ys, start):
    def step(carry, row):
        (a, b), (x, y) = carry, row
        return (b * y, m.tanh(a + x)), a * b

    (a, b), products = m.scan(step, (start, start * 2), (xs, ys))
    return products + a - b


@case(("t", 2), (2, 2))
def scan_of_a_slice(m, xs, w):
    return recurrence(m, xs[1:] - xs[:-1], w)[1]


@case(("t", 2), ("s", 2))
def attention_in_scan(m, queries, keys):
    return m.scan(lambda h, q: (m.softmax(keys @ (q + h)) @ keys, h), m.zeros(2), queries)[1]


@case(("t", 2), ("s", 2))
def ragged_carry(m, xs, points):
    return m.scan(lambda p, x: (m.tanh(p * x + p.sum(0)), None), points, xs)[0]


@case(("t", 2), ("s", 2))
def ragged_ys(m, xs, points):
    return m.scan(lambda h, x: (h + x, points @ h), m.zeros(2), xs)[1].sum(0)


@case(("t", 2), ("s", 2))
def scan_in_scan(m, xs, others):
    def outer(h, x):
        h, ys = m.scan(lambda g, y: (m.tanh(g * x + y), g), h, others, reverse=True)
        return h, ys.sum(0)

    return m.scan(outer, m.zeros(2), xs)[1]


@case(("t", 2), (2,))
def cond_in_scan(m, xs, w):
    def step(h, x):
        return m.cond(x[0] > 0, lambda: h + m.log(x[0]) * w, lambda: h * x), h

    return m.scan(step, w, xs)[1]


@case(("t",), ())
def while_in_scan(m, xs, rate):
    def step(total, x):
        grown, steps = m.while_loop(lambda v: v < 2, lambda v: v + x * x + rate**2, x, max_steps=4)
        return m.tanh(total + grown), grown * steps

    total, ys = m.scan(step, m.zeros(()), xs)
    return ys + total


@case(("t", 2), (2, 2), ())
def scan_in_cond(m, xs, w, flag):
    return m.cond(flag > 0, lambda: recurrence(m, xs, w)[1], lambda: xs * flag)


@case(("t", 2), (2,))
def scan_in_while(m, xs, start):
    def body(v):
        return m.scan(lambda h, x: (h + 0.3 * m.tanh(x * v) ** 2, None), v + 0.4, xs)[0]

    return m.while_loop(lambda v: v.sum() < 2, body, start, max_steps=5)[0]


@case((), ())
def while_in_while(m, a, b):
    def body(v):
        return m.while_loop(lambda u: u < v + 0.5, lambda u: u + b * b, v, max_steps=3)[0]

    return m.while_loop(lambda v: v < 1, body, a, max_steps=4)[0]


@case(("t", 2))
def while_over_rows(m, xs):
    def body(carry):
        i, total = carry
        return i + 1, m.tanh(total + xs[i])

    start = 0, m.zeros(2)
    return m.while_loop(lambda carry: carry[0] < m.length(xs), body, start, max_steps=6)[0][1]


@case(("t", 2))
def ragged_while(m, xs):
    return m.while_loop(lambda p: (p * p).sum() > 1, lambda p: p * 0.7, xs, max_steps=5)[0]


@case((), ())
def cond_in_cond(m, x, y):
    return m.cond(
        x > 0,
        lambda: m.cond(y > 0, lambda: m.sqrt(x * y), lambda: m.log(-y)),
        lambda: m.sqrt(-x) * y,
    )


@case(("t", 2))
def index_guarded_by_cond(m, xs):
    return m.cond(m.length(xs) > 1, lambda: xs[-2] * xs[0], lambda: m.zeros(2))


@case(("t", 2), (2,))
def tree(m, xs, empty):
    return m.fold(lambda x, kids: m.tanh(x + kids[0] * kids.sum(0)), xs, heap(m, xs), empty)


@case((4, 2), (2,))
def fixed_dag(m, xs, w):
    children = np.array([[-1, -1, -1], [0, -1, 0], [-1, 0, -1], [2, 1, 0]])
    return m.fold(lambda x, kids: m.tanh(x * w + kids.sum(0)), xs, children, m.zeros(2))


@case(("t", 2), ("s", 2))
def control_in_fold(m, xs, others):
    def node(x, kids):
        start = m.cond(x[0] > 0, lambda: kids[0] + x, lambda: kids[1] - x)
        return m.scan(lambda h, y: (m.tanh(h + y), None), start, others)[0]

    return m.fold(node, xs, heap(m, xs), m.zeros(2))


@case(("t", 2), ("s", 2))
def fold_in_scan(m, xs, steps):
    def step(h, y):
        states = m.fold(lambda x, kids: m.tanh(x * y + kids.sum(0)), xs, heap(m, xs), h)
        return m.tanh(states.sum(0)), h

    return m.scan(step, m.zeros(2), steps)[1]


@case(("t",), ("s",))
def fold_of_ragged_states(m, xs, empty):
    return m.fold(lambda x, kids: m.tanh(x + kids.sum(0)), xs, heap(m, xs), empty).sum(1)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, mode):
    check(mode, *CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_as_a_nested_composition_in_a_branch_in_a_loop(name):
    fn, reference, *shapes = CASES[name]
    inner = gx.Composition(dtype="float64")
    inner.node("y", fn(*(inner.input(f"x{i}", shape) for i, shape in enumerate(shapes))))

    def twice(m, fn, flags, *xs):
        def step(total, flag):
            return m.cond(
                flag > 0, lambda: total + fn(*(x * flag for x in xs)), lambda: total
            ), None

        return m.scan(step, fn(*xs), flags)[0]

    check(
        "numpy",
        lambda part, *xs: twice(gx, lambda *args: part(*args)["y"], *xs),
        lambda _, *xs: twice(EAGER, reference, *xs),
        (2,),
        *shapes,
        build=lambda net: (net.add("layer", inner), torch.nn.Identity()),
    )


def test_a_running_sum_of_empty_rows(mode):
    net = gx.Composition()
    total, sums = gx.scan(lambda c, x: (c + x, c + x), 10, net.input("x", ("t",)))
    net.node("total", total)
    net.node("sums", sums)
    results = net.run([[1, 2], [], [4]], execution_mode=mode)
    close(results["total"], [13, 10, 14])
    assert [row.tolist() for row in results["sums"].to_list()] == [[11, 13], [], [14]]
    close(net.run([[], []], execution_mode=mode)["total"], [10, 10])


def test_each_example_stops_by_itself(mode):
    net = gx.Composition()
    drift = net.parameter("drift", [0.25, 0.5, 0.375, 0])[net.input("i", (), "int64")]
    total, steps = gx.while_loop(lambda v: v < 1, lambda v: v + drift, 0, max_steps=10)
    net.node("total", total)
    net.node("steps", steps)
    assert net.run(np.arange(4), execution_mode=mode)["steps"].tolist() == [4, 2, 3, 10]
    targets = {"total": np.zeros(4)}
    _, gradients = net.gradients(
        np.arange(4), targets, loss=lambda y, t: 4 * y, execution_mode=mode
    )
    close(gradients["drift"], [4, 2, 3, 10])


def test_max_steps_may_be_zero_or_differ_by_example(mode):
    net = gx.Composition()
    limit = net.input("limit", (), "int64")
    net.node("none", gx.while_loop(lambda v: True, lambda v: v + 1, limit, max_steps=0)[0])
    net.node("some", gx.while_loop(lambda v: True, lambda v: 2 * v, 1, max_steps=limit)[0])
    results = net.run([3, 0, 1], execution_mode=mode)
    assert (results["none"].tolist(), results["some"].tolist()) == ([3, 0, 1], [8, 1, 2])


def test_the_branch_not_taken_has_no_effect(mode):
    def fn(xs):
        return gx.stack([gx.cond(x > 0, lambda x=x: gx.log(x), lambda x=x: 3 * x) for x in xs])

    value, slope = value_and_slope(mode, fn, [0.0, 2.0, -1.0])
    close(value, [0, np.log(2), -3])
    close(slope, [3, 0.5, 3])


def test_weights_in_a_branch_that_no_example_takes_get_no_nan(mode):
    net = gx.Composition()
    x, w = net.input("x", 1), net.parameter("w", [0.0])
    net.node("y", gx.cond(x > 0, lambda: gx.sqrt(w) * x, lambda: x + w))
    _, gradients = net.gradients([[-1.0], [-2.0]], np.zeros((2, 1)), execution_mode=mode)
    close(gradients["w"], [-3])


def test_carries_nest_and_widen(mode):
    Pair = namedtuple("Pair", "count total")
    net = gx.Composition()

    def step(carry, row):
        pair = Pair(carry["pair"].count + 1, carry["pair"].total + row["x"])
        return {"seen": [row["x"][0] > 2, None], "pair": pair}, {"before": carry["pair"].count}

    start = {"pair": Pair(0, 0), "seen": [gx.asarray(False), None]}
    end, ys = gx.scan(step, start, {"x": net.input("x", ("t", 2))})
    net.node("count", end["pair"].count)
    net.node("total", end["pair"].total)
    net.node("seen", end["seen"][0])
    net.node("before", ys["before"])
    results = net.run([[[1, 2], [3, 4.5]], [[0, 1]]], execution_mode=mode)
    assert results["count"].dtype == np.int64
    assert results["count"].tolist() == [2, 1]
    assert results["total"].tolist() == [[4, 6.5], [0, 1]]
    assert results["seen"].tolist() == [True, False]
    assert results["before"].values.tolist() == [0, 1, 0]


def test_branches_may_give_numbers_and_tuples(mode):
    net = gx.Composition()
    x = net.input("x", 2)
    kind, y = gx.cond(x[0] > 0, lambda: (1, x), lambda: (2, 0))
    net.node("y", kind * gx.cond(x[0] > 0, lambda: [10, 10], lambda: [5 * x[1], 10]) + y)
    close(net.run([[1, 2], [-1, 2]], execution_mode=mode)["y"], [[11, 12], [20, 20]])


@pytest.mark.parametrize("bad", [[[-1], [1]], [[1], [-1]], [[-1], [-2]]])
def test_a_child_must_precede_its_parent(mode, bad):
    net = gx.Composition()
    children = net.input("children", ("n", 1), "int64")
    net.node("depth", gx.fold(lambda _, kids: kids[0] + 1, None, children, 0))
    assert net.run([[[-1], [0]]], execution_mode=mode)["depth"].values.tolist() == [1, 2]
    with pytest.raises(gx.InputError, match="example 1"):
        net.run([[[-1], [0]], bad], execution_mode=mode)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: gx.scan(lambda c, r: c + r, x[0], x), "must return a pair"),
        (lambda x: gx.scan(lambda c, r: (r, r), gx.zeros(2), x), r"float\[2\] into f32\[3\]"),
        (lambda x: gx.scan(lambda c, r: ((r, r), r), x[0], x), r"\(value, value\) where value"),
        (lambda x: gx.scan(lambda c, r: (c, r), 0, (x, x[1:])), "cannot run along both"),
        (lambda x: gx.scan(lambda c, r: (c, r), 0, x.sum()), "needs an axis"),
        (lambda x: gx.while_loop(lambda c: c > 0, abs, x, max_steps=2), "one element"),
        (lambda x: gx.cond(x.sum(), lambda: 1, lambda: 2), "not a boolean"),
        (lambda x: gx.cond(True, lambda: x, lambda: x[0]), "same shape"),
        (lambda x: gx.cond(True, lambda: (x, x), lambda: x), "Nest both"),
        (lambda x: gx.fold(lambda r, kids: r, x, x, x[0]), "must be integers"),
        (lambda x: gx.fold(lambda r, kids: r, x, x.argmax(1), x[0]), "number of columns"),
    ],
)
def test_shape_errors(fn, message):
    with pytest.raises(gx.ShapeError, match=message):
        fn(gx.Composition().input("x", ("t", 3)))


def test_what_cannot_stand_inside_control_flow():
    net = gx.Composition()
    x, h = net.input("x", 3), net.state("h", np.zeros(3))
    norm = net.add("norm", gx.nn.BatchNorm(3))
    for fn in (
        lambda: net.node("y", x),
        lambda: net.input("z", 3),
        lambda: net.update(h, lambda h: h + 1),
        lambda: norm(x),
    ):
        with pytest.raises(gx.TraceError, match="cannot stand inside `cond`"):
            gx.cond(x[0] > 0, fn, fn)
    assert net.node("y", x).shape == (3,)


def test_a_value_cannot_leak_out_of_its_region():
    net = gx.Composition()
    leaked = []
    gx.scan(lambda c, x: (c, leaked.append(x)), 0, net.input("x", 3))
    for use in (lambda x: x + 1, lambda x: net.node("y", x)):
        with pytest.raises(gx.TraceError, match="outside the loop or branch"):
            use(leaked[0])


def test_nesting_has_a_limit(mode):
    net = gx.Composition()
    x = net.input("x", ())

    def nest(depth):
        return gx.cond(x > depth, lambda: nest(depth - 1), lambda: x) if depth else -x

    net.node("y", nest(MAX_NESTING))
    assert net.run([99, 3], execution_mode=mode)["y"].tolist() == [-99, 3]
    with pytest.raises(gx.TraceError, match=f"limit of {MAX_NESTING}"):
        nest(MAX_NESTING + 1)


def test_a_zero_that_a_scan_collects_has_one_sign_in_every_mode(mode):
    net = gx.Composition()
    _, products = gx.scan(lambda h, v: (h + v, h * v), 0.0, net.input("x", ("time",)))
    net.node("y", 1 / products)
    assert net.run([[-1, 2]], execution_mode=mode)["y"].values.tolist() == [np.inf, -0.5]


def test_a_branch_and_its_condition_each_read_part_of_a_product(mode):
    def branching(x, w):
        return gx.cond((x @ w)[0] > 0, lambda: (gx.tanh(x) @ w)[1], lambda: x[0])

    def reference(x, w):
        return torch.where((x @ w)[0] > 0, (x.tanh() @ w)[1], x[0])

    check(mode, branching, reference, (3,), (3, 4))
