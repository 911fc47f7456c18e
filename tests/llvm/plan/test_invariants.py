"""What holds of every plan, whatever is chosen. `test_choices.py` has the choices."""

import re
from pathlib import Path

import pytest

import graphc as gx
from graphc.llvm.plan.machine import Machine
from graphc.llvm.plan.statements import Halt
from graphc.llvm.plan.tiling import register_tile
from tests.llvm.models import (
    CPUS,
    attention,
    normal,
    perceptron,
    plan_of,
    pooled_sequences,
    schedule_of,
)


@pytest.mark.parametrize(("part", "later"), [("plan", "emit|runtime"), ("emit", "runtime")])
def test_a_stage_needs_no_later_one_and_no_llvm(part, later):
    for path in Path(gx.__path__[0], "llvm", part).glob("*.py"):
        assert not re.search(rf"llvmlite\.|import llvmlite|llvm\.({later})", path.read_text()), path


@pytest.mark.parametrize("cpu", CPUS)
def test_a_tile_fits_the_registers_and_hides_latency(cpu):
    core = CPUS[cpu].core
    for rows in (2, 3, 20, 24, 26, 37, 256):
        for vectors in (3, 5, 7, 19, 128):
            height, width = register_tile(rows, vectors, Machine(core, 4, core.vector_bytes // 4))
            assert height == 1 or height * width + width + 1 <= core.registers
            assert height <= rows and width <= vectors
            assert height * width >= 6


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("net", "size"),
    [(perceptron((784, 150, 10)), 32), (pooled_sequences(8, 32), 16), (attention(16), 8)],
)
def test_every_plan_is_sound(cpu, net, size):
    plan = plan_of(net, CPUS[cpu], loss="mse", minibatch_size=size)
    statements, variables = plan.schedule.statements, set(plan.schedule.variables.values())
    halt = next(i for i, statement in enumerate(statements) if isinstance(statement, Halt))
    assert not any(variables.intersection(x.writes) for x in statements[:halt])
    assert not any(x in plan.memory.allocations for x in statements[halt:])
    for kernel, nests in plan.nests.items():
        assert not (kernel.collides and any(nest.is_shared for nest in nests))
        assert len(nests) == 1 or all(nest.in_order for nest in nests)


def test_a_layer_is_one_kernel_forward_and_its_update_rides_on_the_gradient():
    lines = schedule_of(perceptron((784, 256, 10)), loss="mse", minibatch_size=32).splitlines()
    forward, update = (line for line in lines if "0.weight" in line)
    assert re.match(r"for \[~32, 256\] over \[784\].*threads: tanh\d+ <- .*0\.bias", forward)
    assert re.match(r"for \[256, 784\] over \[~32\].*threads: 0\.weight", update)


def test_a_tiny_model_uses_no_threads():
    assert not plan_of(perceptron((2, 10, 1)), loss="mse").uses_threads


@pytest.mark.parametrize("optimizer", [gx.Adam(), gx.SGD(0.1, momentum=0.9)])
def test_a_weight_that_is_used_twice_changes_in_place_with_its_moments(optimizer):
    net = gx.Composition()
    weight = net.parameter("w", [[0.5, 1.0], [2.0, 0.1]])
    net.node("y", weight @ gx.tanh(weight @ net.input("x", 2)))
    _, updates = schedule_of(net, loss="mse", optimizer=optimizer).split("halt if")
    assert sum(" of w>" in line for line in updates.splitlines()) == 1


def test_only_the_recurrent_product_stays_in_a_loop():
    schedule = schedule_of(pooled_sequences(8, 32), loss="mse", minibatch_size=16)
    products = [line for line in schedule.splitlines() if line[0] == " " and " over " in line]
    assert len(products) == 2  # one forward, one backward
    assert not any("weight_ih" in line for line in products)


def test_each_loop_of_the_ir_is_scheduled_once():
    net = gx.Composition()
    weight = net.parameter("w", [0.5, 2.0])

    def nest(depth, h):
        if not depth:
            return gx.tanh(h * weight)
        return gx.while_loop(lambda c: c[0] > 0, lambda c: nest(depth - 1, c), h, max_steps=2)[0]

    net.node("y", nest(3, net.input("x", 2)))
    loops = re.findall(r"= (?:loop|iterate)\b", net.explain("ir", loss="mse"))
    repeats = re.findall(r"^ *repeat", schedule_of(net, loss="mse"), re.MULTILINE)
    assert len(repeats) == len(loops) > 3


def test_a_gradient_that_is_repacked_is_stored_only_once():
    schedule = schedule_of(perceptron((784, 256, 10)), loss="mse", minibatch_size=32)
    (backward,) = re.findall(r"for \[~32, 256\] over \[10\].*: (.*) <-", schedule)
    assert re.fullmatch(r"repack\d+", backward)


def recomputing(net, weight, minibatch, **options):
    """The kernels that read a weight without a sum of their own over its inputs."""
    inputs = net.state_dict()[weight].shape[1]
    lines = schedule_of(net, minibatch_size=minibatch, **options).splitlines()
    return [x for x in lines if weight in x.partition("<-")[2] and f"over [{inputs}]" not in x]


@pytest.mark.parametrize("activation", [gx.relu, gx.tanh])
def test_a_product_is_not_recomputed_inside_the_next(activation):
    assert not recomputing(perceptron((8, 128, 8), activation=activation), "0.weight", 1 << 15)


def test_large_attention_stores_its_scores_and_their_exponentials(stored_scores):
    net = gx.Composition()
    x = net.input("x", (256, 8))
    net.node("y", gx.softmax(x @ x.T) @ x)
    schedule = schedule_of(net, minibatch_size=64)
    assert re.search(r"for \[~64, 256, 256\] over \[8\].*: contract\d+ <-", schedule)
    assert re.search(r"for \[~64, 256, 256\] .*: exp\d+", schedule)


def test_two_indices_find_an_element_without_visiting_its_row():
    net = gx.Composition()
    table, at = net.parameter("table", normal(50, 70)), net.input("at", (9, 2), "int64")
    net.node("y", table[at[:, 0], at[:, 1]])
    assert "70]" not in schedule_of(net, minibatch_size=4)
