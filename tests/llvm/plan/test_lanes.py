"""What holds of the plans for many members, whatever widths are chosen."""

from unittest import mock

import numpy as np
import pytest

import graphc as gx
from graphc.llvm import backend
from graphc.llvm.plan import lanes
from graphc.llvm.plan.describe import describe
from graphc.llvm.plan.formulas import AXES, stride
from graphc.llvm.plan.statements import Repeat
from graphc.llvm.runtime import jit, threads
from tests.llvm.models import CPUS, normal, perceptron
from tests.llvm.runtime.test_ensemble import dense_step, program_of


def plan_for(program, members, cpu="haswell", cores=2):
    """For members who differ in all that they can, but for the number of examples in a step."""
    names = (name for role in ("variable", "data", "step") for name in program.placeholders(role))
    return lanes.plan_ensemble(program, members, {*names, "trial"}, CPUS[cpu], cores)


def bandit_step():
    net = gx.Composition()
    rate, choices = net.parameter("rate", 0.5), net.input("choice", ("trial",), "int64")

    def trial(values, choice):
        change = rate * (1 - values[choice]) * gx.one_hot(choice, 3)
        return values + change, -gx.log_softmax(values)[choice]

    net.node("nll", gx.scan(trial, gx.zeros(3), choices)[1])
    return program_of(lambda: net.learn([[0, 1]], minimize="nll"))


@pytest.mark.parametrize("cpu", ["haswell", "znver5", "arm"])
@pytest.mark.parametrize("make", [lambda: dense_step((2, 10, 1), 1), bandit_step])
def test_a_small_model_has_whole_vectors_of_members(make, cpu):
    plan = plan_for(make(), 1000, cpu)
    assert plan.lanes.width % plan.machine.lanes == 0
    assert plan.machine.vector_bytes == plan.machine.core.vector_bytes
    wide = [x for x in plan.nests if x.domain and x.domain[-1].stop == plan.lanes.width]
    assert len(wide) > len(plan.nests) / 2
    for kernel in wide:
        simd, last = plan.nests[kernel][0].simd, len(kernel.domain) - 1
        assert (simd.axis, simd.across) == (last, False)
        for load in [*kernel.loads, *kernel.places]:
            assert stride(load.operands[0], AXES[last], simd.lanes) in (0, 1)


def test_a_scan_of_unlike_lengths_stays_in_registers():
    net = gx.Composition()
    decay, x = net.parameter("decay", 0.5), net.input("x", ("trial",))
    net.node("y", gx.scan(lambda h, x: (decay * h + x, h * h), 0.0, x)[1])
    plan = plan_for(program_of(lambda: net.learn([[0.0, 1]], minimize="y")), 1000)
    assert plan.lanes
    assert not any(isinstance(statement, Repeat) for statement in plan.schedule.statements)


def test_updates_are_made_in_place_with_no_masked_store():
    plan = plan_for(dense_step((2, 10, 1), 1), 1000)
    weights = {x for x in plan.schedule.variables.values() if x.dtype == "float32"}
    assert all(x.is_in_place for x in plan.nests if not weights.isdisjoint(x.writes))
    assert "maskmov" not in jit.assembly(backend.step_module(plan))


def test_a_lone_member_and_large_ones_go_one_at_a_time_after_one_plan():
    small, large = dense_step((2, 10, 1), 1), dense_step((784, 256, 10), 32)
    with mock.patch.object(lanes, "vectorize", side_effect=AssertionError):
        assert plan_for(small, 1).lanes is plan_for(large, 1000).lanes is None


@pytest.mark.parametrize(("members", "cores"), [(40, 2), (100, 4), (500, 32)])
def test_few_members_leave_few_cores_idle(members, cores):
    plan = plan_for(dense_step((2, 10, 1), 1), members, cores=cores)
    assert members / plan.lanes.width > cores / 2


def test_many_members_have_one_plan():
    program = dense_step((2, 10, 1), 1)
    assert describe(plan_for(program, 1000)) == describe(plan_for(program, 100_000))


def test_no_bit_depends_on_threads_or_on_a_neighbour_that_diverges(many_cores, monkeypatch):
    def learned(count, first_rate):
        monkeypatch.setattr(threads, "_chosen", count)
        population = gx.Population.repeat(perceptron((2, 3, 1), activation=gx.relu), 600)
        rates = gx.each([first_rate, *np.linspace(0.01, 0.1, 599)])
        options = {"optimizer": gx.SGD(rates, weight_decay=0.1), "shuffle": True, "epochs": 2}
        histories = population.learn(normal(99, 2), normal(99, 1), **options)
        arrays = [histories.epoch_losses, *population.state_dict().values()]
        return b"".join(x[1:].tobytes() for x in arrays)

    with pytest.warns(match="diverged"):
        disturbed = learned(3, 1e30)
    assert disturbed == learned(1, 0.01)
