"""The shape of what the passes produce. The equivalence and fuzz suites check the values."""

import numpy as np
import pytest

from graphc import passes
from graphc.ir import elementwise as ew
from graphc.ir.arrays import Contract, concat, contract, full, reduce, slice_axis, transpose
from graphc.ir.example import Capture, Carry, Named, Scan, new_scope, results
from graphc.ir.graph import schedule, walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import EXAMPLES, axis_size, constant, placeholder
from graphc.ir.loops import Loop, changes
from graphc.ir.node import IRError
from graphc.ir.program import Gradient, Output, Program
from graphc.ir.rows import gather
from graphc.passes.autodiff import differentiate
from graphc.passes.simplify import simplify
from graphc.passes.trim import trim

A, B = (placeholder("variable", name, "float64", (4, 4)) for name in "ab")
TIME = axis_size("time")
ZEROS = full([4], 0, "float64")


def times(matrix, vector):
    return contract(matrix, [0, 1], vector, [1], [0])


def products(nodes):
    return sum(isinstance(node.op, Contract) for node in nodes)


def recurrence(start=ZEROS, reverse=False):
    """The last of h = tanh(A x + B h), with a second carry that nothing reads."""
    xs, scope = placeholder("data", "x", "float64", (TIME, 4)), new_scope()
    a, b, rows = (Capture()(scope, node) for node in (A, B, xs))
    h, unread = (Carry(i)(scope, start) for i in range(2))
    new = ew.tanh(times(a, gather(rows, scope)) + times(b, h))
    return results(Scan(2, reverse)(scope, TIME, h, unread, new, ew.exp(unread)))[0]


def minibatch_sum(node):
    return reduce(passes.Batcher(axis_size(EXAMPLES), differentiable=True).rows(node), "sum")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (A * 1 + 0, A),
        (A * (constant(2, "float64") + 1), A * 3),
        (A + full([4, 4], 2, "float64"), A + 2),
        (ew.where(constant(False, "bool"), A, B), B),
        (ew.power(A, 2), A * A),
        (transpose(transpose(A, [1, 0]), [1, 0]), A),
        (slice_axis(concat([A, B], 0), 0, 4, 8), B),
        (A * 0, A * 0),  # A may hold NaN
    ],
)
def test_simplify(before, after):
    assert simplify([before]) == [after]


def test_what_is_the_same_for_all_examples_is_computed_once():
    x = placeholder("data", "x", "float64", (4,))
    batcher = passes.Batcher(axis_size(EXAMPLES), differentiable=False)
    batched = batcher.rows(times(ew.exp(A), x))
    assert batched.shape == (axis_size(EXAMPLES), 4)
    assert ew.exp(A) in walk([batched])


def test_a_ragged_value_is_flat_rows():
    x = placeholder("data", "x", "float64", (TIME, 4))
    assert passes.Batcher(axis_size(EXAMPLES), differentiable=False).rows(x * 2).shape == (TIME, 4)


def test_gradients_add_up_over_uses_and_stop_where_told():
    loss = reduce(A * A + A * ew.stop_gradient(B), "sum")
    a, b = np.arange(16.0).reshape(4, 4), np.full((4, 4), 3.0)
    of_a, of_b = Interpreter(differentiate([Gradient()(loss, A), Gradient()(loss, B)]))(
        {A: a, B: b}
    )
    np.testing.assert_array_equal(of_a, 2 * a + b)
    np.testing.assert_array_equal(of_b, 0)
    assert passes.reached(loss) == {A}


@pytest.mark.parametrize(
    ("spans", "columns"),
    [([(1, 3)], 2), ([(0, 1), (2, 3)], 3), ([(0, 1), (3, 4)], 4), ([(2, 2)], 4)],
)
def test_a_product_computes_only_the_columns_that_are_read(spans, columns):
    both = contract(A, [0, 1], B, [1, 2], [0, 2]) + contract(A, [0, 1], B, [2, 1], [0, 2])
    roots = simplify(trim([slice_axis(both, 1, *span) for span in spans]))
    assert [x.shape for x in walk(roots) if isinstance(x.op, Contract)] == [(4, columns)] * 2
    a, b = np.random.default_rng(0).standard_normal((2, 4, 4))
    for found, span in zip(Interpreter(roots)({A: a, B: b}), spans, strict=True):
        np.testing.assert_allclose(found, (a @ b + a @ b.T)[:, slice(*span)])


def test_input_products_and_weight_gradients_leave_the_loop():
    loss = minibatch_sum(recurrence())
    program = Program({name: Output(Gradient()(loss, w)) for name, w in {"a": A, "b": B}.items()})
    steps = schedule(passes.prepare(program, differentiate=True).roots)
    forward, backward = (step for step in steps if isinstance(step.op, Loop))
    assert len(changes(forward)) == 1
    assert [products(schedule(x.operands, x.operands[0])) for x in (forward, backward)] == [1, 1]


def test_loops_are_merged_unless_one_needs_the_other():
    def loops(node):
        program = Program({"y": Output(minibatch_sum(node))})
        merged = passes.prepare(program, differentiate=False, own=(passes.merge_loops,))
        return sum(isinstance(step.op, Loop) for step in schedule(merged.roots))

    assert loops(recurrence() * recurrence(reverse=True)) == 1
    assert loops(recurrence(start=recurrence())) == 2
    assert loops(recurrence(start=recurrence()) + recurrence(start=recurrence(reverse=True))) == 2


def test_a_pass_that_breaks_the_program_is_named(monkeypatch):
    def vandalize(roots):
        return [Named("oops")(root) for root in roots]

    monkeypatch.setattr(passes, "OPTIMIZE", (vandalize,))
    with pytest.raises(IRError, match="`vandalize` broke"):
        passes.prepare(Program({"y": Output(A)}), differentiate=False)
