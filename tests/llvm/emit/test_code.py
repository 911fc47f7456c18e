"""What holds of the generated code, on any host."""

import re

import pytest

import graphc as gx
from graphc.ir.along import Along
from graphc.ir.elementwise import RULES
from graphc.ir.rows import Indices
from graphc.llvm.emit.elementwise import EMITTERS
from graphc.llvm.emit.routines import ROUTINES
from graphc.llvm.emit.step import step_module
from graphc.llvm.runtime import jit
from tests.llvm.models import CPUS, perceptron, plan_of, pooled_sequences


def code(net, cpu, minibatch):
    return step_module(plan_of(net, CPUS[cpu], loss="mse", minibatch_size=minibatch))


def test_every_op_has_a_lowering():
    assert EMITTERS.keys() == RULES.keys()
    routines = {op.__name__.lower() for kind in (Indices, Along) for op in kind.__subclasses__()}
    assert routines - {"window", "live"} == ROUTINES.keys() - {"compact"}


def test_arithmetic_is_generated_vector_code():
    text = str(code(perceptron((64, 32, 10)), "haswell", 32))
    assert "<8 x float>" in text
    for name in re.findall(r"^declare .*@([\w.]+)\(", text, re.MULTILINE):
        assert re.match(r"llvm\.(fma|fabs|copysign|memset|prefetch|x86)", name)
    assert not re.search(r"\b(fast|nnan|ninf)\b", text)


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [("x86-64", r"mulps"), ("znver5", r"vfmadd\w+ps.*zmm"), ("arm", r"fmla\s+v\d+\.4s")],
)
def test_each_cpu_gets_its_own_vectors(cpu, instruction):
    assembly = jit.assembly(code(pooled_sequences(8, 32), cpu, 16))
    assert re.search(instruction, assembly)
    assert cpu != "x86-64" or "ymm" not in assembly


def test_a_tiny_step_gets_no_vectors_that_lag():
    assert "zmm" not in jit.assembly(code(perceptron((2, 10, 1)), "skylake-avx512", 1))


@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512"])
def test_a_product_keeps_its_totals_in_registers(cpu):
    assembly = jit.assembly(code(perceptron((784, 1024, 150, 37)), cpu, 256))
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1$", assembly, re.MULTILINE)
    products = [body for _, body in loops if body.count("vfmadd") >= 8 and "vmul" not in body]
    assert len(products) >= 6
    assert not any(re.search(r"vmov\w+\t%[yz]mm\d+, \d*\(%rsp\)", body) for body in products)


def test_a_skipping_loop_addresses_its_vectors_without_an_index():
    plan = plan_of(perceptron((784, 256)), CPUS["skylake-avx512"], minibatch_size=32)
    assembly = jit.assembly(step_module(plan))
    loops = re.findall(r"tzcnt.*?\n\tj", assembly, re.DOTALL)
    addresses = [x for loop in loops for x in re.findall(r"vfmadd\w+\s+\S*\((\S+)\)", loop)]
    assert addresses and not any("," in address for address in addresses)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHC_ISA", "mmx")
    with pytest.raises(gx.BackendError, match="GRAPHC_ISA is 'mmx'"):
        perceptron((2, 2)).run([[0, 1]])
