"""In a vectorized program, each lane gets what its member would get alone."""

import importlib
import pkgutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import graphc as gx
import graphc.ir
from graphc.driver.backends import Backend, ExecutionMode
from graphc.driver.ensembles import InTurn
from graphc.driver.widths import cpu_width
from graphc.ir import arrays, elementwise, leaves, program, rows
from graphc.ir.graph import walk
from graphc.ir.interpreter import InterpreterSession
from graphc.ir.node import Op
from graphc.passes import prepare
from graphc.passes.vectorize import RULES, Lanes, vectorize
from tests.fuzz.campaign import Campaign, case_at
from tests.fuzz.members import NUMPY, Members, Recording, joined, members_of, promised

BEFORE_BATCHING = {"attention", "derivatives", "example", "indexed"}
OWN_LENGTHS = (3, 0, 5, 1, 2), (6, 2, 2), (1, 1, 2, 4)


def test_every_primitive_has_a_rule():
    names = {x.name for x in pkgutil.iter_modules(graphc.ir.__path__)} - BEFORE_BATCHING
    modules = [importlib.import_module(f"graphc.ir.{name}") for name in names]
    kinds = {x for m in modules for x in vars(m).values() if isinstance(x, type)}
    ops = {x for x in kinds if issubclass(x, Op) and x.__module__.split(".")[-1] in names}
    primitives = {x for x in ops if ops.isdisjoint(x.__subclasses__())}
    assert primitives - {program.Gradient} == RULES.keys()


def classifier(net, lengths, rng):
    h = net.add("embed", gx.nn.Embedding(7, 4))(net.input("x", (), "int64"))
    h = net.add("norm", gx.nn.BatchNorm(4))(h + 0.1 * gx.random.normal(4))
    net.node("y", net.add("out", gx.nn.Linear(4, 3))(gx.tanh(h)))
    count = 3 * len(lengths) - len(lengths) % 2
    return rng.integers(0, 7, count), rng.integers(0, 3, count), "cross_entropy"


def lookup(net, lengths, rng):
    h = net.add("embed", gx.nn.Embedding(7, 4))(net.input("x", (), "int64"))
    net.node("y", net.add("out", gx.nn.Linear(4, 3))(h))
    return rng.integers(0, 7, len(lengths)), rng.integers(0, 3, len(lengths)), "cross_entropy"


def _sequences(lengths, rng):
    return [rng.standard_normal((n, 2)) for n in lengths], rng.standard_normal((len(lengths), 2))


def _cell(net):
    layer = net.add("cell", gx.nn.Linear(2, 2))
    return lambda x: gx.tanh(layer(x))


def recurrent(net, lengths, rng):
    cell, x = _cell(net), net.input("x", ("t", 2))
    last, states = gx.scan(lambda h, x: (cell(h + x), h), gx.zeros(2), x, reverse=True)
    net.node("y", last + gx.sum(states, 0))
    return *_sequences(lengths, rng), "mse"


def attention(net, lengths, rng):
    x = _cell(net)(net.input("x", ("t", 2)))
    net.node("y", gx.sum(gx.softmax(x @ x.T) @ x, 0))
    return *_sequences(lengths, rng), "mse"


def fused(net, lengths, rng):
    x = _cell(net)(net.input("x", ("t", 2)))

    def step(h, _):
        h = gx.sum(gx.scaled_dot_product_attention(x + h, x, x, ~(x[:, 0] > 0.5), True), 0)
        return h, h

    net.node("y", gx.scan(step, gx.sum(gx.scaled_dot_product_attention(x, x, x), 0), x)[0])
    return *_sequences(lengths, rng), "mse"


def ordered(net, lengths, rng):
    x = _cell(net)(net.input("x", ("t", 2)))
    net.node("y", gx.sum(gx.sort(x, 0) * gx.cumsum(x, 0), 0))
    return *_sequences(lengths, rng), "mse"


def tree(net, lengths, rng):
    cell, x, children = _cell(net), net.input("x", ("t", 2)), net.input("c", ("t", 2), "int64")
    states = gx.fold(lambda x, below: cell(x + gx.sum(below, 0)), x, children, gx.zeros(2))
    net.node("y", gx.sum(states, 0))
    x, y = _sequences(lengths, rng)
    children = [rng.integers(-1, np.arange(n)[:, None], (n, 2)) for n in lengths]
    return {"x": x, "c": children}, y, "mse"


def settling(net, lengths, rng):
    cell, x = _cell(net), net.input("x", 2)
    h, _ = gx.while_loop(lambda h: gx.sum(h * h) < 9, lambda h: 2 * h + cell(h), x, max_steps=6)
    h = gx.cond(x[0] > 0, lambda: cell(h) * gx.sqrt(x[0]), lambda: h)
    trace = net.state("trace", np.zeros(2))
    net.node("y", h + trace)
    net.update(trace, lambda old, x: 0.5 * old + x, x)
    return *rng.standard_normal((2, len(lengths), 2)), "mse"


MODELS = classifier, recurrent, attention, fused, ordered, tree, settling


def recorded(model, lengths, seed, size=3):
    net = gx.Composition(seed=seed)
    x, y, loss = model(net, lengths, np.random.default_rng(seed))
    options = {"optimizer": gx.Adam(0.01 * (1 + seed), eps=1e-3), "epochs": 2, "shuffle": True}
    options |= {"minibatch_size": size, "retain": {"outputs": "run"}, "execution_mode": "numpy"}
    return Recording(lambda: net.learn(x, y, loss=loss, **options))


def vectorized_in(mode, members):
    """LLVM mode might choose to take a member at a time."""
    return members.in_lanes(Lanes(4)) if mode == "llvm" else members.in_mode(mode)


def unlike(model, size=3):
    """Members that differ in everything. The last halts in its second step."""
    members = [recorded(model, lengths, seed, size) for seed, lengths in enumerate(OWN_LENGTHS)]
    for key in members[-1].steps[0]:
        if key[0] == "step":
            members[-1].steps[0][key] *= np.nan
    return members


@pytest.mark.parametrize("model", MODELS)
def test_members_that_differ_in_everything(model):
    members = Members(unlike(model))
    assert members.expected[2, "completed"] == 1
    members.in_mode("numpy")
    members.in_mode("torch-eager")
    if model in (fused, ordered, tree):  # other tests have the rest, which take long to compile
        members.in_lanes(Lanes(2))


def test_one_example_a_step_has_the_same_row_in_all_lanes():
    members = Members(unlike(recurrent, size=1))
    members.in_lanes(Lanes(4))
    nodes = walk(vectorize(members.program, Lanes(4), members.varying).roots)
    indices = [x.operands[1] for x in nodes if isinstance(x.op, rows.Gather | rows.Scatter)]
    in_loops = [index for index in indices if index.free]
    assert in_loops and all(4 not in index.shape for index in in_loops)


@pytest.mark.parametrize(("model", "size"), [(lookup, 5), (recurrent, 1)])
def test_compiled_torch(model, size):
    Members(unlike(model, size)).in_mode("torch")


@pytest.mark.parametrize("number", range(12))
def test_random_programs(number):
    case = case_at(Campaign(seed=1), number)
    if members := members_of(replace(case, examples=min(case.examples, 9))):
        vectorized_in(("numpy", "torch-eager", "numpy", "llvm")[number % 4], members)


@pytest.mark.parametrize("model", MODELS)
def test_no_bit_depends_on_a_neighbour(model):
    varying, variables, blocks = joined(members := unlike(model), 2)
    step = members[0].program
    ensemble = NUMPY.compile_ensemble(step, 3, varying)
    sound = promised(step, blocks, ensemble.run(variables, blocks))
    for number, x in enumerate(x for x in variables.values() if x.dtype.kind == "f"):
        x[1:2] = np.inf if number % 2 else np.nan
    spoiled = promised(step, blocks, ensemble.run(variables, blocks))
    assert spoiled[1, "completed"] == 0 < sound[1, "completed"]
    for key in (key for key in sound if key[0] != 1):
        np.testing.assert_array_equal(spoiled[key], sound[key], strict=True)


def test_no_loop_runs_for_a_lane_that_has_halted(mode):
    """The second member halts on its first example. Its second would never end."""

    def member(values):
        net = gx.Composition()
        x = net.input("x", ())
        _, steps = gx.while_loop(lambda h: h > 0, lambda h: h - 1, x, max_steps=2**60)
        net.node("y", net.parameter("w", 1.0) * x + steps)
        return Recording(lambda: net.learn(np.array(values), np.zeros(3), execution_mode="numpy"))

    members = Members([member([2.0, 3.0, 1.0]), member([np.nan, np.inf, np.inf])], longest=3)
    assert [members.expected[i, "completed"] for i in range(2)] == [3, 0]
    vectorized_in(mode, members)


def test_a_long_segment_is_added_accurately(mode):
    def member(lengths):
        net = gx.Composition()
        net.node("y", gx.sum(net.input("x", ("t",))))
        return Recording(lambda: net.run([np.full(n, 0.1) for n in lengths], execution_mode=mode))

    members = Members([member([200_000, 3]), member([5, 100_000])])
    (name,) = members.program.outputs
    np.testing.assert_allclose(members.expected[0, name], [20_000, 0.3], rtol=1e-6)
    vectorized_in(mode, members)


def dense(widths, examples=4, **options):
    net = gx.Composition()
    h = net.input("x", widths[0])
    for number, pair in enumerate(pairwise(widths)):
        h = net.add(f"layer{number}", gx.nn.Linear(*pair))(gx.tanh(h))
    net.node("y", h)
    x, y = np.ones((examples, widths[0])), np.zeros(examples, int)
    options |= {"loss": "cross_entropy", "execution_mode": "numpy"}
    return Recording(lambda: net.learn(x, y, **options))


def test_what_is_shared_is_computed_once_and_members_add_no_nodes():
    step = dense((5, 6, 3), minibatch_size=4).program
    few, many = (walk(vectorize(step, Lanes(n, first=True), ()).roots) for n in (7, 10_000))
    assert len(few) == len(many)
    shapes = {x.shape[1:] for x in many if elementwise.is_a(x, "tanh")}
    assert shapes == {(5,), (leaves.axis_size(leaves.EXAMPLES), 6)}
    plain = walk(prepare(step, differentiate=True).roots)
    assert [sum(isinstance(x.op, arrays.Contract) for x in xs) for xs in (many, plain)] == [5, 5]


def test_a_cpu_takes_a_large_models_members_in_equal_groups():
    assert cpu_width(dense((2, 10, 2)).program, 10_000) == 10_000
    large = dense((784, 256, 10), minibatch_size=4).program
    assert [cpu_width(large, members) for members in (1, 10, 12, 1000)] == [1, 10, 6, 10]


def test_a_step_of_fixed_shapes_never_waits_for_the_device():
    members = Members(unlike(classifier))
    backend = Backend(ExecutionMode.TORCH_EAGER)
    step = vectorize(members.program, Lanes(3, first=True), members.varying)
    assert backend.compile(step).pipeline.only_launches


def test_brief_passes_are_one_block_and_the_session_is_kept(monkeypatch):
    member, calls, run = dense((2, 3, 2), epochs=50), [], InterpreterSession.run
    _, variables, blocks = joined([member], longest=4)
    monkeypatch.setattr(InterpreterSession, "run", lambda x, *a: calls.append(x) or run(x, *a))
    ensemble = InTurn(member.program, NUMPY.compile(member.program))
    assert [ensemble.run(variables, blocks).completed for _ in range(2)] == [200, 200]
    assert len(calls) == 2 and calls[0] is calls[1]
