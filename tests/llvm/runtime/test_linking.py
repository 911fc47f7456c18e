"""The JIT may map code, constants and the C library at any distance from each other."""

import itertools
import subprocess
import sys

import lief
import pytest

from graphc.ir import elementwise
from graphc.ir.elementwise import cast
from graphc.ir.leaves import EXAMPLES, axis_size, placeholder
from graphc.ir.program import Output, Program
from graphc.llvm.emit.pool import pool_module
from graphc.llvm.emit.step import step_module
from graphc.llvm.plan.machine import INSTRUCTION_SETS, Target
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.runtime import borrowing, jit
from tests.llvm.models import perceptron, plan_of, pooled_sequences

FAR_APART = """
import ctypes, mmap, numpy as np, graphc as gx

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

def reserve(size):
    address = libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    assert ctypes.c_long(address).value != -1
    return address

def check(factor):
    net = gx.Composition()
    net.node("y", gx.tanh(factor * net.input("x", 3)) % 0.7)
    assert np.allclose(net.run([[0, 1, 2]])["y"], np.tanh([0, factor, 2 * factor]) % 0.7, 0, 1e-6)
    return net

kept, pages = [check(0.05)], [reserve(mmap.PAGESIZE) for _ in range(28)]
near, far = reserve(3 << 30), reserve(3 << 30)  # as two large arrays would lie
for free in range(8):
    for size in (mmap.PAGESIZE << bits for bits in (16, 12, 8, 4, 0)):
        while abs((address := reserve(size)) - near) < abs(address - far):
            pass  # until the near side of the arrays is full
    for _ in range(free):
        libc.munmap(pages.pop(), mmap.PAGESIZE)
    kept.append(check(0.1 * (free + 1)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fills the address space as Linux maps it")
def test_code_may_lie_gigabytes_from_its_constants():
    done = subprocess.run([sys.executable, "-c", FAR_APART], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_code_with_other_addresses_is_not_taken_from_the_cache(compilations, monkeypatch):
    perceptron((2, 2)).run([[0, 1]])
    monkeypatch.setitem(jit._ADDRESSING, "reloc", "default")
    perceptron((2, 2)).run([[0, 1]])
    assert len(compilations) == 2


def every_function(dtype):
    """LLVM turns some of these into calls of the C library, and some powers into other calls."""
    x, y = (placeholder("data", name, dtype, (axis_size(EXAMPLES), 5), EXAMPLES) for name in "xy")
    unary = ["exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf"]
    unary += ["expm1", "lgamma", "floor", "ceil", "rint"]
    nodes = [getattr(elementwise, name)(x) for name in unary]
    pairs = [(x, y), (2.0, x), (10.0, x), (x, 0.5), (x, 7.0), (x, 1 / 3)]
    pairs.append((2.0, cast(x < y, dtype)))
    for name, operands in itertools.product(["pow", "mod", "floordiv"], pairs):
        nodes.append(elementwise.ELEMENTWISE[name](*operands))
    return Program({str(i): Output(node, EXAMPLES) for i, node in enumerate(nodes)}, examples=1)


def objects(target):
    """Of the pool, the borrower, and steps with loops, threads, an arena and a large stack."""
    plans = [StepPlan(every_function(dtype), target) for dtype in ("float32", "float64")]
    for net in pooled_sequences(8, 32), perceptron((784, 64)):
        plans.append(plan_of(net, target, loss="mse", minibatch_size=32))
    modules = [pool_module(target), borrowing._module(target), *map(step_module, plans)]
    return [jit.object_code(module) for module in modules]


def relocations(binary):
    """The kind of each, and the name of its symbol if that lies outside the object."""
    for relocation in binary.relocations:
        symbol = relocation.symbol
        if isinstance(binary, lief.MachO.Binary):
            kind = lief.MachO.ARM64_RELOCATION(int(relocation.type)).name
            section = symbol.numberof_sections
            if kind == "BRANCH26" and section == 1:  # within __text, which is mapped in one piece
                continue
            name = symbol.name.removeprefix("_")
        elif isinstance(binary, lief.ELF.Binary):
            kind, section, name = relocation.type.name, symbol.shndx, symbol.name
        else:
            kind, section, name = relocation.type.name, symbol.section_idx, symbol.name
        yield kind, None if section else name


MATH = {name + f for name in ("sin", "cos", "pow", "exp2", "fmod", "rint") for f in ("", "f")}
C_LIBRARY = MATH | {"memset", "memcpy", "memmove"}
GLIBC = C_LIBRARY | {"usleep", "exp10", "exp10f", "sincos", "sincosf"}
LIBSYSTEM = C_LIBRARY | {"usleep", "bzero", "__exp10", "__exp10f"}
WINDOWS = C_LIBRARY | {"Sleep", "__chkstk"}
"""From ucrtbase and kernel32, which Python loads. None exports `_fltused`, so none may use it."""

MACH_O = {"GOT_LOAD_PAGE21", "GOT_LOAD_PAGEOFF12"}
"""The JIT puts the table of whole addresses that these load from at the end of the code."""
ARM_ELF = {f"AARCH64_MOVW_UABS_{part}" for part in ("G0_NC", "G1_NC", "G2_NC", "G3")}
ARM_ELF |= {"AARCH64_CALL26", "AARCH64_JUMP26"}
"""In ELF, but not in Mach-O, the JIT gives a branch that falls short a stub."""


def windows(name):
    return INSTRUCTION_SETS[name]._replace(triple="x86_64-pc-windows-msvc")


PLATFORMS = {
    "macos": (Target("arm64-apple-darwin24.0.0", "apple-m1", ""), MACH_O, LIBSYSTEM),
    "windows-sse2": (windows("sse2"), {"AMD64_ADDR64"}, WINDOWS),
    "windows-avx512": (windows("avx512"), {"AMD64_ADDR64"}, WINDOWS),
    "linux-x86": (INSTRUCTION_SETS["avx2"], {"X86_64_64"}, GLIBC),
    "linux-arm": (INSTRUCTION_SETS["neon"], ARM_ELF, GLIBC),
}


@pytest.mark.parametrize(("target", "reaching", "exported"), PLATFORMS.values(), ids=PLATFORMS)
def test_every_relocation_reaches_any_address(tmp_path, target, reaching, exported):
    found = set()
    for number, code in enumerate(objects(target)):
        (path := tmp_path / f"{number}.o").write_bytes(code)
        found.update(relocations(lief.parse(path)))
    kinds, names = map(set, zip(*found, strict=True))
    assert kinds <= reaching
    assert {None, "pow", "fmodf"} <= names <= {None, *exported}
