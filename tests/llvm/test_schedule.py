"""What the backend decides, as `explain` shows it."""

import re
from dataclasses import replace
from unittest import mock

import pytest

import graphc as gx
from graphc.ir.elementwise import RULES
from graphc.ir.rows import Indices
from graphc.llvm import jit, runtime, tiling
from graphc.llvm.elementwise import EMITTERS
from graphc.llvm.fetching import Stream
from graphc.llvm.routines import ROUTINES
from graphc.llvm.target import INSTRUCTION_SETS, Machine
from graphc.llvm.tiling import register_tile
from tests.llvm.models import normal, perceptron, pooled_sequences


def learning_step(net, stage, **options):
    return net.explain(stage, loss="mse", **options)


def test_every_op_has_a_lowering():
    assert EMITTERS.keys() == RULES.keys()
    index_ops = {op.__name__.lower() for op in Indices.__subclasses__()}
    assert index_ops - {"window", "live"} == ROUTINES.keys() - {"compact"}


@pytest.mark.parametrize(
    "machine", [Machine(*sizes, 0.5) for sizes in [(4, 4, 16), (4, 8, 16), (8, 8, 32)]]
)
def test_a_tile_fits_the_registers_and_hides_latency(machine):
    for rows in (2, 3, 20, 24, 32, 256):
        for columns in (37, 53, 150, 1024):
            height, vectors = register_tile(rows, columns, machine)
            assert height == 1 or height * vectors + vectors + 1 <= machine.registers
            assert height <= rows
            assert height * vectors >= 6


def test_a_layer_is_one_kernel_forward_and_its_update_rides_on_the_gradient():
    lines = learning_step(perceptron((784, 256, 10)), "schedule", minibatch_size=32).splitlines()
    forward, update = (line for line in lines if "0.weight" in line)
    assert re.match(r"for \[~32, 256\] over \[784\].*threads: tanh\d+ <- .*0\.bias", forward)
    assert re.match(r"for \[256, 784\] over \[~32\].*threads: 0\.weight <- ", update)
    assert lines.index(update) > next(i for i, line in enumerate(lines) if line.startswith("halt"))


@pytest.mark.parametrize("optimizer", [gx.Adam(), gx.SGD(0.1, momentum=0.9)])
def test_a_weight_that_is_used_twice_changes_in_place_with_its_moments(optimizer):
    net = gx.Composition()
    weight = net.parameter("w", [[0.5, 1.0], [2.0, 0.1]])
    net.node("y", weight @ gx.tanh(weight @ net.input("x", 2)))
    _, updates = learning_step(net, "schedule", optimizer=optimizer).split("halt if")
    assert sum(" of w>" in line for line in updates.splitlines()) == 1


@pytest.mark.parametrize("per_step", [1, 6, 16, 24, 64])
def test_a_stream_fetches_each_cache_line_once(per_step):
    stream = Stream(factor=0, lead=0, per_step=per_step)
    fetched = [line for step in range(8) for line in stream.lines(step, element_bytes=4)]
    assert fetched == list(range(0, 8 * per_step, 16))


@pytest.mark.parametrize(("widths", "is_fetched"), [((64, 3), True), ((9, 64, 3), False)])
def test_short_rows_are_fetched_ahead_only_from_the_data(widths, is_fetched):
    assert ("llvm.prefetch" in perceptron(widths).explain("llvm", minibatch_size=70)) == is_fetched


@pytest.mark.parametrize(("columns", "is_fetched"), [(200, False), (531, True)])
def test_only_a_large_matrix_is_fetched_ahead(columns, is_fetched):
    code = perceptron((523, columns)).explain("llvm", minibatch_size=70)
    with mock.patch.object(tiling, "next_panel", lambda *_: ()):
        without = perceptron((523, columns)).explain("llvm", minibatch_size=70)
    assert (code.count("llvm.prefetch") > without.count("llvm.prefetch")) == is_fetched


@pytest.mark.parametrize(
    ("name", "cpu", "more", "limit"),
    [
        ("avx2", "haswell", "", "65%"),
        ("avx512", "skylake-avx512", "", "39%"),
        ("avx512", "icelake-server", "", "39%"),
        ("avx512", "sapphirerapids", ",+avx512fp16", "65%"),
        ("avx512", "znver4", "", "65%"),
        ("avx512", "znver5", "", "65%"),
    ],
)
def test_a_core_whose_loads_lag_needs_more_zeros(monkeypatch, name, cpu, more, limit):
    family = INSTRUCTION_SETS[name]
    target = replace(family, cpu=cpu, features=family.features + more)
    monkeypatch.setattr(jit, "target", lambda: target)
    assert f"up to {limit} full" in perceptron((784, 256)).explain("schedule", minibatch_size=32)


@pytest.mark.parametrize(("name", "tall"), [("avx2", "3x4"), ("avx512", "3x8")])
def test_adjacent_inputs_may_skip_together(monkeypatch, name, tall):
    monkeypatch.setattr(jit, "target", lambda: INSTRUCTION_SETS[name])
    net = perceptron((784, 256, 256), activation=gx.relu)
    updates = learning_step(net, "schedule", minibatch_size=32).split("halt if")[1]
    assert re.search(rf"or {tall}/1x8 past zeros.*: 0\.weight", updates)
    assert re.search(r"or 1x8 past zeros.*: 2\.weight", updates)


@pytest.mark.parametrize("minibatch", [32, 256])
@pytest.mark.parametrize("cpu", ["x86-64-v3", "znver3"])
def test_a_tall_tile_that_needs_every_register_spills_none(monkeypatch, cpu, minibatch):
    monkeypatch.setattr(jit, "target", lambda: replace(INSTRUCTION_SETS["avx2"], cpu=cpu))
    assembly = learning_step(perceptron((784, 256)), "assembly", minibatch_size=minibatch)
    loops = re.findall(r"(\.LBB\w+):\n((?:\t[^j].*\n)+)\tjne\t\1\n", assembly)
    tall = [body for _, body in loops if body.count("vbroadcast") == 3 and "tzcnt" in body]
    assert len(tall) == 2
    assert not any(re.search(r"ymm\d+, \d*\(%rsp\)", body) for body in tall)


def test_a_skipping_loop_addresses_its_vectors_without_an_index(monkeypatch):
    target = replace(INSTRUCTION_SETS["avx512"], cpu="skylake-avx512")
    monkeypatch.setattr(jit, "target", lambda: target)
    code = perceptron((784, 256)).explain("assembly", minibatch_size=32)
    loops = re.findall(r"tzcnt.*?\n\tj", code, re.DOTALL)
    addresses = [x for loop in loops for x in re.findall(r"vfmadd\w+\s+\S*\((\S+)\)", loop)]
    assert addresses and not any("," in address for address in addresses)


@pytest.mark.parametrize(
    ("cpu", "width", "minibatch", "is_narrow"),
    [
        ("skylake-avx512", 10, 1, True),
        ("skylake-avx512", 10, 2, True),
        ("skylake-avx512", 10, 24, False),
        ("skylake-avx512", 150, 1, False),
        ("znver5", 10, 1, False),
    ],
)
def test_a_tiny_step_avoids_512_bit_vectors_that_lag(monkeypatch, cpu, width, minibatch, is_narrow):
    monkeypatch.setattr(jit, "target", lambda: replace(INSTRUCTION_SETS["avx512"], cpu=cpu))
    assembly = learning_step(perceptron((2, width, 1)), "assembly", minibatch_size=minibatch)
    assert ("zmm" not in assembly) == is_narrow


def test_threads_share_the_pairs_of_two_ragged_axes():
    net = gx.Composition()
    x = net.input("x", ("word", 16))
    net.node("y", gx.softmax(x @ x.T) @ x)
    lines = net.explain("schedule", minibatch_size=8).splitlines()
    (scores,) = (line for line in lines if "over [16]" in line)
    assert scores.startswith("for [~8, ~32, ~32]") and "threads" in scores


def test_a_tiny_model_uses_no_threads():
    assert "threads" not in learning_step(perceptron((2, 10, 1)), "schedule")


def test_only_the_recurrent_product_stays_in_a_loop():
    schedule = learning_step(pooled_sequences(8, 32), "schedule", minibatch_size=16)
    products = [line for line in schedule.splitlines() if line[0] == " " and " over " in line]
    assert len(products) == 2  # one forward, one backward
    assert not any("weight_ih" in line for line in products)


def test_arithmetic_is_generated_vector_code():
    text = learning_step(perceptron((64, 32, 10)), "llvm", minibatch_size=32)
    assert f"<{jit.target().vector_bytes // 4} x float>" in text
    called = re.findall(r"^declare .*@([\w.]+)\(", text, re.MULTILINE)
    assert all(
        re.match(r"llvm\.(fma|fabs|copysign|memset|prefetch|x86|aarch64)", name) for name in called
    )
    assert not re.search(r"\b(fast|nnan|ninf)\b", text)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("sse2", r"mulps"), ("avx512", r"vfmadd\w+ps.*zmm"), ("neon", r"fmla\s+v\d+\.4s")],
)
def test_compiles_for_other_cpus(monkeypatch, name, instruction):
    target = INSTRUCTION_SETS[name]
    monkeypatch.setattr(jit, "target", lambda: target)
    assembly = learning_step(pooled_sequences(8, 32), "assembly", minibatch_size=16)
    assert re.search(instruction, assembly)
    assert name != "sse2" or "ymm" not in assembly
    assert jit.object_code(runtime.pool_module(target)).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["avx2", "avx512"])
@pytest.mark.parametrize("widths", [(784, 1024, 10), (784, 150, 53, 37, 10)])
def test_a_product_keeps_its_totals_in_registers(monkeypatch, name, widths):
    monkeypatch.setattr(jit, "target", lambda: INSTRUCTION_SETS[name])
    assembly = learning_step(perceptron(widths), "assembly", minibatch_size=256)
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1$", assembly, re.MULTILINE)
    products = [body for _, body in loops if body.count("vfmadd") >= 24 and "vmul" not in body]
    assert len(products) >= 3
    assert not any(re.search(r"vmov\w+\t%[yz]mm\d+, \d*\(%rsp\)", body) for body in products)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHC_ISA", "mmx")
    with pytest.raises(gx.BackendError, match="GRAPHC_ISA is 'mmx'"):
        perceptron((2, 2)).run([[0, 1]])


def test_each_loop_of_the_ir_is_scheduled_once():
    net = gx.Composition()
    weight = net.parameter("w", [0.5, 2.0])

    def nest(depth, h):
        if not depth:
            return gx.tanh(h * weight)
        return gx.while_loop(lambda c: c[0] > 0, lambda c: nest(depth - 1, c), h, max_steps=2)[0]

    net.node("y", nest(3, net.input("x", 2)))
    loops = re.findall(r"= (?:loop|iterate)\b", learning_step(net, "ir"))
    repeats = re.findall(r"^ *repeat", learning_step(net, "schedule"), re.MULTILINE)
    assert len(repeats) == len(loops) > 3


def test_a_gradient_that_is_repacked_is_stored_only_once():
    schedule = learning_step(perceptron((784, 256, 10)), "schedule", minibatch_size=32)
    (backward,) = re.findall(r"for \[~32, 256\] over \[10\].*: (.*) <-", schedule)
    assert re.fullmatch(r"repack\d+", backward)


def recomputing(net, weight, minibatch, **options):
    """The kernels that read a weight without a sum of their own over its inputs."""
    inputs = net.state_dict()[weight].shape[1]
    lines = net.explain("schedule", minibatch_size=minibatch, **options).splitlines()
    return [x for x in lines if weight in x.partition("<-")[2] and f"over [{inputs}]" not in x]


@pytest.mark.parametrize(
    ("inputs", "width", "minibatch", "is_recomputed"),
    [(9, 64, 4096, True), (9, 64, 32, False), (13, 64, 4096, False), (9, 1024, 4096, False)],
)
def test_only_many_rows_through_a_small_matrix_are_recomputed(
    inputs, width, minibatch, is_recomputed
):
    net = gx.Composition()
    points = net.add("fc", gx.nn.Linear(inputs, width))(net.input("x", ("point", inputs)))
    net.node("y", gx.max(gx.relu(points), axis=0))
    assert bool(recomputing(net, "fc.weight", minibatch)) == is_recomputed


@pytest.mark.parametrize("activation", [gx.relu, gx.tanh])
def test_a_product_is_not_recomputed_inside_the_next(activation):
    assert not recomputing(perceptron((8, 128, 8), activation=activation), "0.weight", 1 << 15)


def test_large_attention_stores_its_scores_and_their_exponentials():
    net = gx.Composition()
    x = net.input("x", (256, 8))
    net.node("y", gx.softmax(x @ x.T) @ x)
    schedule = net.explain("schedule", minibatch_size=64)
    assert re.search(r"for \[~64, 256, 256\] over \[8\].*: contract\d+ <-", schedule)
    assert re.search(r"for \[~64, 256, 256\] .*: exp\d+", schedule)


def test_two_indices_find_an_element_without_visiting_its_row():
    net = gx.Composition()
    table, at = net.parameter("table", normal(50, 70)), net.input("at", (9, 2), "int64")
    net.node("y", table[at[:, 0], at[:, 1]])
    assert "70]" not in net.explain("schedule", minibatch_size=4)


def first_layer(monkeypatch, widths, minibatch, isa="avx512"):
    """The lines of its forward product and of its update."""
    monkeypatch.setattr(jit, "target", lambda: INSTRUCTION_SETS[isa])
    schedule = learning_step(perceptron(widths), "schedule", minibatch_size=minibatch)
    return [line for line in schedule.splitlines() if "0.weight" in line]


@pytest.mark.parametrize("minibatch", [24, 64, 128])
@pytest.mark.parametrize("width", [37, 53])
def test_a_narrow_first_layer_lies_in_two_panels(monkeypatch, width, minibatch):
    forward, update = first_layer(monkeypatch, (784, width, 10), minibatch)
    assert re.search(r"along axis 1 tile \dx2 threads", forward)
    assert re.search(r"along axis 0 tile \dx2 threads", update)


@pytest.mark.parametrize(("width", "minibatch"), [(10, 24), (37, 1), (37, 1000)])
def test_a_weight_that_would_waste_lanes_lies_along_its_inputs(monkeypatch, width, minibatch):
    *_, update = first_layer(monkeypatch, (784, width, 10), minibatch)
    assert update.startswith(f"for [{width}, 784]") and "along axis 1" in update


@pytest.mark.parametrize(
    ("inputs", "width", "minibatch", "is_copied"),
    [
        (784, 150, 256, False),
        (784, 1024, 256, True),
        (784, 1024, 128, False),
        (1024, 150, 256, True),
        (1024, 150, 32, False),
    ],
)
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_an_update_copies_its_inputs_only_where_that_pays(
    monkeypatch, isa, inputs, width, minibatch, is_copied
):
    _, update = first_layer(monkeypatch, (inputs, width), minibatch, isa)
    assert ("input:x" not in update) == is_copied


@pytest.mark.parametrize(("inputs", "tile"), [(53, "1x7"), (784, "3x3")])
def test_a_few_rows_share_one_pass_over_a_weight_beyond_the_l1_cache(monkeypatch, inputs, tile):
    forward, _ = first_layer(monkeypatch, (inputs, 53), 3, "avx2")
    assert f"over [{inputs}] vectors along axis 1 tile {tile}" in forward


def test_two_examples_go_through_a_narrow_weight_in_one_pass_each_way(monkeypatch):
    forward, update = first_layer(monkeypatch, (784, 37), 2, "avx2")
    assert "tile 2x5" in forward and "tile 1x5" in update
    assert "repack" not in update


@pytest.mark.parametrize("minibatch", [128, 1000])
def test_an_update_follows_its_weights_panels(monkeypatch, minibatch):
    _, update = first_layer(monkeypatch, (784, 53, 10), minibatch, "avx2")
    assert update.startswith("for [53, 784]") and "along axis 0" in update


@pytest.mark.parametrize("minibatch", [26, 37, 38])
def test_a_tile_is_not_flattened_to_save_an_edge(monkeypatch, minibatch):
    forward, _ = first_layer(monkeypatch, (784, 768, 10), minibatch, "avx2")
    assert re.search(r"tile [4-6]x", forward)


def test_the_chunks_of_a_gradient_lie_as_its_weight_does(monkeypatch):
    monkeypatch.setattr(jit, "target", lambda: INSTRUCTION_SETS["avx2"])
    schedule = learning_step(perceptron((48, 64, 10)), "schedule", minibatch_size=2048)
    assert "for [~8, 64, 48] over [~256] vectors along axis 1" in schedule
    assert "for [64, 48] over [~8] vectors along axis 0" in schedule
