"""A native ensemble gives each member the bits that it gets alone, whatever the threads."""

import _thread
import platform
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import graphc as gx
from graphc.driver.backends import Backend
from graphc.driver.ensembles import InTurn
from graphc.ir.ensemble import Blocks
from graphc.ir.leaves import EXAMPLES, lengths_column
from graphc.ir.program import Column
from graphc.llvm import backend
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.runtime import jit, session, threads
from tests.llvm.hostile import hostile_memory
from tests.llvm.models import normal, perceptron, pooled_sequences


class _Found(Exception):
    pass


def program_of(call):
    """The program that a call would compile."""

    def found(self, program):
        raise _Found(program)

    with mock.patch.object(Backend, "compile", found), pytest.raises(_Found) as caught:
        call()
    return caught.value.args[0]


def made_up(program, members, passes=2, longest=3, *, shared=()):
    """Variables and blocks of uneven lengths, in which every member has its own of everything."""
    rng = np.random.default_rng(members)

    def values(name, node, *leading):
        shape = [*leading, *(dim for dim in node.shape if isinstance(dim, int))]
        x = rng.uniform(0 if "<" in name or "var" in name else -0.3, 0.3, shape)
        return x.astype(node.dtype)

    steps = rng.integers(0, longest + 1, (members, passes))
    is_taken = np.arange(longest) < steps[..., None]
    counts = rng.integers(min(2, program.examples), program.examples + 1, is_taken.shape) * is_taken
    edges = {EXAMPLES: np.concatenate([[0], np.cumsum(counts)])}
    lengths = rng.integers(1, 9, counts.sum())
    for axis in program.placeholders("size").keys() - {EXAMPLES}:
        edges[axis] = np.concatenate([[0], np.cumsum(lengths)])[edges[EXAMPLES]]
    places = longest * np.arange(members * passes).reshape(members, passes, 1)
    cuts = {axis: x[places + np.arange(longest + 1)] for axis, x in edges.items()}
    data, starts = {}, {}
    for name, node in program.placeholders("data").items():
        is_lengths = name in map(lengths_column, edges)
        data[name] = Column(lengths if is_lengths else values(name, node, edges[node.op.axis][-1]))
        starts[name] = cuts[node.op.axis][..., 0]
    scalars = {
        name: rng.uniform(0.01, 0.1, (members, 1, 1) if i % 2 else (1, passes, longest))
        for i, name in enumerate(program.placeholders("step"))
    }
    variables = {
        name: values(name, node, 1 if name in shared else members)
        for name, node in program.placeholders("variable").items()
    }
    bounds = {axis: x - x[..., :1] for axis, x in cuts.items()}
    return variables, Blocks(steps, bounds, data, starts, scalars)


def bits(program, blocks, outcome):
    """All that an outcome promises."""
    found = [outcome.completed, *(outcome.variables[name] for name in sorted(outcome.variables))]
    passes, before = blocks.steps.shape[1], np.cumsum(blocks.steps, 1) - blocks.steps
    given = np.clip(outcome.completed[:, None] + 1 - before, 0, blocks.steps)
    for name, (_, axis) in program.outputs.items():
        for (member, number), steps in np.ndenumerate(given):
            if axis is None:
                found.append(outcome.outputs[name][member, number, :steps])
            else:
                start = blocks.output_offsets(axis)[member * passes + number]
                rows = blocks.bounds[axis][member, number, steps]
                found.append(outcome.outputs[name][start : start + rows])
    return [(x.shape, x.tobytes()) for x in found]


def one_at_a_time(program):
    return backend.ensemble_of(StepPlan(program, jit.target()))


def check(program, *calls):
    ensemble = one_at_a_time(program)
    alone = InTurn(program, backend.compile_program(program))
    for variables, blocks in calls:
        expected = alone.run(variables, blocks)
        assert bits(program, blocks, ensemble.run(variables, blocks)) == bits(
            program, blocks, expected
        )
    return expected


def first(named):
    return next(iter(named.values()))


def dense_step(widths, size, **options):
    net, x, y = perceptron(widths), normal(size, widths[0]), normal(size, widths[-1])
    return program_of(lambda: net.learn(x, y, minibatch_size=size, **options))


def test_weights_in_panels_and_their_moments(isa, three_threads):
    if isa == "neon" and platform.machine() == "x86_64":
        pytest.skip("the emulator runs only a step")
    program = dense_step((21, 70, 3), 4, optimizer=gx.Adam())
    check(program, made_up(program, 7))


@pytest.mark.parametrize("count", [2, 4])
def test_a_few_large_members_share_their_kernels(count, many_cores, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", count)
    program = dense_step((130, 150, 9), 64)
    assert backend.compile_program(program).uses_threads
    check(program, *(made_up(program, members) for members in (1, 2, 3, 5)))


def test_ragged_data_and_loops_in_arenas_that_grow(three_threads):
    net, x = pooled_sequences(3, 5), [normal(2, 3)] * 40
    program = program_of(lambda: net.learn(x, normal(40, 5), minibatch_size=40))
    with hostile_memory():
        check(program, made_up(program, 2), made_up(program, 8))


@pytest.mark.parametrize(("dtype", "unused"), [("float32", 0), ("float64", 0), ("float64", 999)])
def test_rows_that_are_listed_by_index(dtype, unused, three_threads):
    program = dense_step((21, 3), 4)
    variables, blocks = made_up(program, 9)
    for name, (source, _) in blocks.data.items():
        rows = np.random.default_rng(0).permutation(len(source) + unused)[: len(source)]
        blocks.data[name] = Column(np.zeros((len(source) + unused, source.shape[1]), dtype), rows)
        blocks.data[name].source[rows] = source
    check(program, (variables, blocks))


def test_a_member_that_halts_stops_alone(three_threads):
    program = dense_step((2, 10, 1), 1)
    variables, blocks = made_up(program, 200, passes=4)
    first(blocks.data).source[::25] = np.nan
    outcome = check(program, (variables, blocks))
    assert 20 < np.sum(outcome.completed < blocks.steps.sum(1)) < 100


def test_shared_weights_and_those_that_are_not_finite(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 1)
    net = perceptron((64, 256, 256), activation=gx.relu)
    program = program_of(lambda: net.run(normal(16, 64), minibatch_size=16))
    assert "2.weight" in backend.compile_program(program).trusted_weights
    variables, blocks = made_up(program, 4, shared=["0.weight"])
    variables["0.bias"] -= 0.5  # most of the hidden units are then 0
    variables["2.weight"][2:, 5] = np.inf
    outcome = check(program, made_up(program, 3, shared=["0.weight"]), (variables, blocks))
    assert np.isnan(first(outcome.outputs)[-1, 5])


def test_what_is_shared_is_not_expanded():
    program, members, steps = dense_step((50, 2), 1), 500, 2000
    variables, _ = made_up(program, members)
    columns = program.placeholders("data")
    blocks = Blocks(
        np.full((members, 1), steps),
        {EXAMPLES: np.arange(steps + 1)[None, None]},
        {name: Column(normal(steps, x.shape[1])) for name, x in columns.items()},
        dict.fromkeys(columns, np.zeros((1, 1), np.int64)),
        dict.fromkeys(program.placeholders("step"), np.broadcast_to(1e-3, (members, 1, steps))),
    )
    ensemble = one_at_a_time(program)
    ensemble.run(variables, blocks._replace(steps=blocks.steps[:9]))
    tracemalloc.start()
    outcome = ensemble.run(variables, blocks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (outcome.completed == steps).all()
    assert peak < 1.2 * sum(x.nbytes for x in outcome.outputs.values())


def test_ctrl_c_stops_every_thread_in_an_endless_loop(three_threads, ctrl_c):
    net = gx.Composition()
    x = net.input("x", ())
    net.node("y", gx.while_loop(lambda x: x > 0, lambda x: x * x / x, x, max_steps=2**60)[0])
    program = program_of(lambda: net.run(normal(1)))
    ensemble, (variables, blocks) = one_at_a_time(program), made_up(program, 12)
    for endless in (slice(None), slice(-3, None)):
        first(blocks.data).source[:] = -1
        first(blocks.data).source[endless] = 1
        threading.Timer(0.05, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            ensemble.run(variables, blocks)
    first(blocks.data).source[:] = -1
    assert (first(ensemble.run(variables, blocks).outputs) == -1).all()


def test_a_thread_that_gets_no_arena_fails_the_call(three_threads):
    net = pooled_sequences(3, 5)
    program = program_of(lambda: net.run([normal(2, 3)] * 4))
    ensemble, call = one_at_a_time(program), made_up(program, 8)
    with (
        mock.patch.object(session.NativeSession, "_grow", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        ensemble.run(*call)
    assert (ensemble.run(*call).completed == call[1].steps.sum(1)).all()
