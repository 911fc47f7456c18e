"""What code is generated for, and the one table of facts about CPUs that plans depend on."""

from __future__ import annotations

from typing import NamedTuple

L1_BYTES, L2_BYTES = 32 << 10, 512 << 10
"""Low guesses, true of nearly every CPU. Reading the real sizes would tie the bits to the host."""
UNCACHED_BYTES = 2 * L2_BYTES
"""Next to nothing of a larger array stays in a core's own cache from one pass to the next."""
LINE_BYTES = 64
MOST_THREADS = 256


class Core(NamedTuple):
    """One kind of CPU core. Each is taken to finish two multiply-adds of vectors a cycle."""

    vector_bytes: int
    registers: int
    load_cycles: float
    """Of a vector."""
    prompt_bytes: int
    """The widest vector whose divisions and sums of lanes take no longer than a narrower one's."""
    splits_indexed_loads: bool
    """Whether it issues a multiply-add in two parts if its operand's address has an index."""
    densest_skipped: float = 0.65
    """The share of non-zeros above which skipping zeros does not pay, whatever `cost` guesses.

    It loads a vector for each multiply-add, which suffers where two threads share a core, and far
    more with AVX-512 on Intel's older cores.
    """


# fmt: off
_CORES = {
    # (start of the CPU's name, feature): the first row that fits counts.
    ("znver5", "avx512f"):    Core(64, 32, 0.55, 64, False),
    ("znver",  "avx512f"):    Core(64, 32, 0.55, 32, False),
    ("",       "avx512fp16"): Core(64, 32, 0.55, 32, True),   # Intel, from Sapphire Rapids
    ("",       "avx512f"):    Core(64, 32, 0.55, 32, True, densest_skipped=0.39),
    ("znver",  "avx"):        Core(32, 16, 0.55, 32, False),
    ("",       "avx"):        Core(32, 16, 0.55, 32, True),
    ("",       "neon"):       Core(16, 32, 1.00, 16, False),
    ("",       ""):           Core(16, 16, 0.55, 16, True),
}
# fmt: on


class Target(NamedTuple):
    """A CPU and its system, as LLVM names them."""

    triple: str
    cpu: str
    features: str
    """Such as `+avx2,-avx512f`."""

    def has(self, feature: str) -> bool:
        is_implied = not feature or (feature == "neon" and self.is_arm)
        return is_implied or f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def core(self) -> Core:
        return next(x for (cpu, f), x in _CORES.items() if self.cpu.startswith(cpu) and self.has(f))


class Machine(NamedTuple):
    """A core as one program uses it: with vectors of so many of its usual elements."""

    core: Core
    element_bytes: int
    lanes: int

    @property
    def vector_bytes(self) -> int:
        return self.lanes * self.element_bytes

    def vectors(self, elements: int) -> int:
        """How many cover so many elements."""
        return -(-elements // self.lanes)


_X86 = "x86_64-unknown-linux-gnu"
INSTRUCTION_SETS = {
    "sse2": Target(_X86, "x86-64", "+sse2"),
    "avx2": Target(_X86, "x86-64-v3", "+avx,+avx2,+fma"),
    "avx512": Target(_X86, "x86-64-v4", "+avx,+avx2,+fma,+avx512f"),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
"""The families that `GRAPHC_ISA` can choose instead of the host's own CPU."""
