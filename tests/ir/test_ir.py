import numpy as np
import pytest

from graphc.ir import elementwise as ew
from graphc.ir.arrays import concat, contract, full, reduce, reshape, slice_axis
from graphc.ir.example import Capture, Named, new_scope
from graphc.ir.graph import captures, schedule, substitute, walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import axis_size, constant, iota, placeholder
from graphc.ir.loops import final, loop, new_round, round_rows, table
from graphc.ir.node import IRError
from graphc.ir.printer import format_graph
from graphc.ir.program import Output, Program
from graphc.ir.rows import depths, gather, inverse, offsets, owners, ranks, scatter
from graphc.ir.verifier import verify_graph, verify_program

N = axis_size("n")
X = placeholder("variable", "x", "float64", (N, 3))
W = placeholder("variable", "w", "float64", (2, 3))


def ints(*values):
    return constant(values, "int64")


def running_sums():
    """Row r + 1 of the table is row r plus `weight` times r."""
    round_ = new_round(3, iota(4), 3)
    rows, sums = round_rows(round_), table(round_, full([4], 0, "int64"))
    weight = constant(5, "int64") * 2
    region = loop(round_, {sums: scatter(gather(sums, rows) + weight * rows, rows + 1, 4)})
    return final(region, sums), weight


def test_equal_applications_are_one_node():
    assert ew.tanh(X) + 1 is ew.tanh(X) + 1
    assert X + 0.0 is not X + -0.0


def test_a_size_that_becomes_a_constant_becomes_fixed():
    (doubled,) = substitute([X * 2], {N: constant(5, "int64")})
    assert doubled.shape == (5, 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: X + W,
        lambda: X + iota(3),
        lambda: ew.exp(iota(3)),
        lambda: reshape(W, [5]),
        lambda: slice_axis(X, 0, 0, 1),
        lambda: concat([X, X], 0),
        lambda: contract(X, [0, 1], W, [1, 2], [0, 2]),
        lambda: reduce(X, "sum", [2]),
        lambda: gather(W, W),
        lambda: scatter(X, iota(2), 4),
    ],
)
def test_an_ill_typed_node_cannot_be_built(build):
    with pytest.raises(IRError):
        build()


def test_index_ops():
    starts, keys = offsets(ints(2, 0, 1)), ints(1, 0, 1, 0)
    rank = ranks(keys, ints(0, 2, 4))
    children = constant([[-1, -1], [-1, -1], [0, 1], [2, -1]], "int64")
    found = Interpreter([starts, owners(starts, 3), rank, inverse(rank), depths(children)])({})
    expected = [[0, 2, 2, 3], [0, 0, 2], [2, 0, 3, 1], [1, 3, 0, 2], [0, 0, 1, 2]]
    assert [array.tolist() for array in found] == expected


def test_a_loop_holds_only_what_depends_on_its_round():
    result, weight = running_sums()
    region = result.operands[0]
    assert weight in captures(region) and weight not in schedule(
        region.operands, region.operands[0]
    )
    np.testing.assert_array_equal(Interpreter([result])({})[0], [0, 0, 10, 30])


def test_depth_is_no_limit():
    x = W
    for _ in range(20_000):
        x = -x
    assert len(walk([x])) == 20_001


def test_printing_shows_types_and_ignores_tags():
    assert format_graph({"y": ew.tanh(W) * 2}) == (
        "%0: f64[2, 3] = placeholder(role='variable', name='w')\n"
        "%1: f64[2, 3] = tanh(%0)\n"
        "%2: f64[2, 3] = mul(%1, 2.0:f64)\n"
        "y = %2\n"
    )
    first, second = running_sums()[0], running_sums()[0]
    assert first is not second and format_graph({"y": first}) == format_graph({"y": second})


def test_the_verifier_rejects_what_type_rules_cannot_see():
    with pytest.raises(IRError, match="escapes"):
        verify_graph([Capture()(new_scope(), W)])
    with pytest.raises(IRError, match="two placeholders"):
        verify_graph([W, placeholder("variable", "w", "float64", (3,))])
    with pytest.raises(IRError, match="not batched"):
        verify_program(Program({"y": Output(Named("y")(W))}))
    with pytest.raises(IRError, match="changes its type"):
        verify_program(Program({}, {W: X}))
