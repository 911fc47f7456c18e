"""Every primitive against the interpreter, at its edges, in few programs to compile little."""

import numpy as np
import pytest

from graphc.ir import along, arrays, attention, derivatives, example, indexed, loops, rows
from graphc.ir import elementwise as ew
from graphc.ir.interpreter import InterpretedProgram
from graphc.ir.leaves import EXAMPLES, Placeholder, axis_size, constant, iota, placeholder
from graphc.ir.node import Op
from graphc.ir.program import Block, Column, Fma, Gradient, Output, Program
from graphc.ir.sliding import Sliding
from graphc.passes import prepare
from graphc.torch import compile_program
from graphc.torch.lowering import ELEMENTWISE, LOWERINGS
from graphc.torch.sliding import Convolve

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
N = axis_size(EXAMPLES)
EDGES = {
    "float64": [0, 1, -1, 0.1, -2.5, 3, 7.75, 3e9, -1e17, 1e30, np.inf, -np.inf, np.nan],
    "int64": [0, 1, -1, 2, 7, -7, 31, 63, 2**40 + 1, -(2**63), 2**63 - 1, 0x5851F42D4C957F2D, -3],
    "bool": [True, False, False, True, True, False, True, False, False, True, True, True, False],
}
EDGES["float32"] = EDGES["float64"]


def subclasses(kind):
    return {x for child in kind.__subclasses__() for x in (child, *subclasses(child))}


def test_every_op_has_a_lowering_or_a_stage():
    staged = {Placeholder, Gradient, rows.Depths}
    absent = {rows.Indices, along.Along, Sliding, Fma}  # base classes, and LLVM mode's own
    elsewhere = (derivatives.__name__, example.__name__, indexed.__name__, loops.__name__)
    elsewhere += (attention.__name__,)
    ops = {op for op in subclasses(Op) if op.__module__.startswith("graphc.ir")}
    batched = {op for op in ops if op.__module__ not in elsewhere}
    assert {*batched, Convolve} == {*LOWERINGS, *staged, *absent}
    assert set(ELEMENTWISE) == set(ew.RULES)


def evaluate(executable, nodes, data, variables):
    count = len(next(iter(data.values())))
    columns = {name: Column(array) for name, array in data.items()}
    results = {
        name: np.zeros((count, *x.shape[1:]) if x.shape[:1] == (N,) else (1, *x.shape), x.dtype)
        for name, x in nodes.items()
    }
    session = executable.start()
    session.write(variables)
    session.run(Block(1, {EXAMPLES: np.array([0, count])}, columns, {}), results)
    return results


def compare(nodes, datasets, variables, compiled, device):
    outputs = {k: Output(x, EXAMPLES if x.shape[:1] == (N,) else None) for k, x in nodes.items()}
    program = Program(outputs)
    reference = InterpretedProgram(prepare(program, differentiate=True))
    executable = compile_program(program, compiled=compiled, device=device)
    read = {name: variables[name] for name in reference.program.placeholders("variable")}
    for data in datasets:
        expected = evaluate(reference, nodes, data, read)
        for name, found in evaluate(executable, nodes, data, variables).items():
            if found.dtype.kind == "f":
                tolerance = 1e-12 if found.dtype == np.float64 else 1e-5
                np.testing.assert_allclose(found, expected[name], tolerance, 1e-15, err_msg=name)
            else:
                np.testing.assert_array_equal(found, expected[name], err_msg=name)


def column(name, dtype, *shape):
    return placeholder("data", name, dtype, (N, *shape), EXAMPLES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_elementwise_values(compiled, device):
    data, nodes = {}, {}
    for dtype, edges in EDGES.items():
        left, right = np.meshgrid(*[np.array(edges, dtype)] * 2)
        data[f"x {dtype}"], data[f"y {dtype}"] = left.ravel(), right.ravel()
        x, y = column(f"x {dtype}", dtype), column(f"y {dtype}", dtype)
        for name, rules in ew.RULES.items():
            operands = [column("x bool", "bool"), x, y][-len(rules.slopes) :]
            if dtype in rules.accepts and dtype != "float32":
                nodes[f"{name} {dtype}"] = ew.Elementwise(name)(*operands)
        nodes |= {f"{dtype} to {to}": ew.cast(x, to) for to in EDGES if to != dtype}
        if dtype == "float64":
            nodes["NaN survives"] = x * 0 + (y - y)
    hashed = (iota(N) + 3) * constant(0x5851F42D4C957F2D, "int64") * -0x61C8864680B583EB
    nodes["hash"] = ew.bit_xor(hashed, ew.shift_right(hashed, 31))
    nodes["hash overflows"] = hashed < 0
    compare(nodes, [data], {}, compiled, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_elementwise_gradients(compiled, device):
    points = np.array([0.0, 0.5, 2.0, 2.0, 0.0, 3.0]), np.array([0.0, 0.5, 0.0, 1.5, 2.0, -2.0])
    loss, leaves, variables = constant(0, "float64"), {}, {}
    for name, rules in ew.RULES.items():
        if "float64" in rules.accepts and name not in ew.COMPARISONS:
            operands = []
            for i, point in enumerate(points[: len(rules.slopes)]):
                variables[f"{name} {i}"] = point + (name in ("div", "mod", "floordiv")) * 0.3
                operands.append(placeholder("variable", f"{name} {i}", "float64", (6,)))
                leaves[f"{name} {i}"] = operands[-1]
            operands = [operands[0] < 1, *operands] if name == "where" else operands
            loss += arrays.reduce(
                ew.Elementwise(name)(*operands) * column("g", "float64", 6), "sum"
            )
    nodes = {name: Gradient()(loss, leaf) for name, leaf in leaves.items()}
    compare(nodes, [{"g": np.array([[1.0] * 6, [-3.0] * 6])}], variables, compiled, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_arrays_and_rows(compiled, device):
    weight = placeholder("variable", "w", "float64", (4, 3))
    key = column("key", "int64")
    x = column("x", "float64", 3) * rows.gather(weight, key)
    cube = arrays.reshape(arrays.concat([x, x * x], 1), (N, 2, 3))
    counts = rows.scatter(arrays.full([N], 1, "int64"), key, 4)
    starts = rows.offsets(counts)
    ranks = rows.ranks(key, starts)
    nodes = {
        "transpose": arrays.transpose(cube, [0, 2, 1]),
        "slice": arrays.slice_axis(cube * 2, 2, 1, 3),
        "broadcast": arrays.broadcast(rows.row(weight, 1), (N, 3)),
        "product": arrays.contract(cube, [0, 1, 2], weight, [3, 2], [0, 3, 1]),
        "batched product": arrays.contract(cube, [0, 1, 2], cube, [0, 3, 2], [0, 3, 1]),
        "row dots": arrays.contract(x, [0, 1], x + 1, [0, 1], [0]),
        "product over rows": arrays.contract(x, [0, 1], cube, [0, 2, 3], [2, 1, 3]),
        "integer product": arrays.contract(key, [0], key, [0], []),
        "gather by a matrix": rows.gather(
            weight, arrays.broadcast(arrays.reshape(key, (N, 1)), (N, 2))
        ),
        "any": rows.scatter(key > 1, key, 4),
        "offsets": starts,
        "owners": rows.owners(starts, N),
        "ranks": ranks,
        "inverse": rows.inverse(ranks),
        "window": arrays.reduce(rows.window(starts, constant(0, "int64")), "sum"),
        "depths": rows.depths(arrays.reshape(ew.minimum(iota(N) - 1, key), (N, 1))),
    }
    for kind in ("sum", "max", "min"):
        nodes[f"{kind} of rows"] = arrays.reduce(x, kind, [0])
        nodes[f"{kind} of integers"] = arrays.reduce(key, kind)
        nodes[f"{kind} by key"] = rows.scatter(x, key, 4, kind)
        nodes[f"{kind} of integers by key"] = rows.scatter(key, key, 4, kind)
    floats = [node for node in nodes.values() if node.dtype == "float64"]
    terms = [arrays.reduce(ew.sigmoid(node) * (-1) ** i, "sum") for i, node in enumerate(floats)]
    nodes["gradient"] = Gradient()(sum(terms[1:], terms[0]), weight)
    # Key 0 has a tie, key 1 no rows, and key 2 a lone maximum of 0.
    keys = np.array([3, 0, 2, 0, 0, 2, 3])
    values = np.array(
        [[1, 2, 3], [2, 2, 1], [0, 0, 0], [2, 2, 1], [1, 2, -1], [-1, -2, -3], [5, 1, 3]]
    )
    datasets = [{"key": keys[:count], "x": values[:count]} for count in (7, 3, 1, 0)]
    compare(nodes, datasets, {"w": np.arange(1, 13).reshape(4, 3) / 16}, compiled, device)


def test_the_gradient_is_torchs_own(monkeypatch):
    monkeypatch.setattr(ew.Elementwise, "pull_back", None)
    weight = placeholder("variable", "w", "float64", ())
    nodes = {"slope": Gradient()(ew.tanh(weight), weight)}
    executable = compile_program(Program({"slope": Output(nodes["slope"])}), compiled=False)
    found = evaluate(executable, nodes, {"unused": np.zeros(1)}, {"w": np.array(1.0)})
    assert found["slope"][0] == pytest.approx(1 - np.tanh(1) ** 2)
