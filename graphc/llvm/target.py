"""What code is generated for: the facts about a CPU that schedules depend on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

L1_BYTES, L2_BYTES = 32 << 10, 512 << 10
"""Low guesses, true of nearly every CPU. Reading the real sizes would tie the bits to the host."""
LINE_BYTES = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    """In LLVM's syntax: `+avx2,-avx512f`."""
    most_vector_bytes: int = 64

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_zen(self) -> bool:
        return self.cpu.startswith("znver")

    @property
    def vector_bytes(self) -> int:
        widest = 64 if self.has("avx512f") else 32 if self.has("avx") else 16
        return min(widest, self.most_vector_bytes)

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.is_arm else 16

    @property
    def load_cycles(self) -> float:
        """Of a vector, on a scale where a multiply-add takes half a cycle."""
        return 0.55 if self.is_x86 else 1.0

    @property
    def loads_lag(self) -> bool:
        """Whether multiply-adds that each load a vector fall far short of their peak.

        They do with AVX-512 on Intel's cores before Sapphire Rapids, which brought FP16.
        """
        keeps_up = self.is_zen or self.has("avx512fp16")
        return self.has("avx512f") and not keeps_up

    @property
    def wide_vectors_lag(self) -> bool:
        """Whether 512-bit instructions give their results later than 256-bit ones."""
        return self.has("avx512f") and self.cpu != "znver5"

    @property
    def loop_alignment(self) -> int:
        """Zen fetches a loop line by line, and one line more slows it on a shared core."""
        return LINE_BYTES if self.is_zen else 1

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or self.is_arm

    def machine(self, element_bytes: int) -> Machine:
        lanes = self.vector_bytes // element_bytes
        return Machine(element_bytes, lanes, self.registers, self.load_cycles, self.loads_lag)


class Machine(NamedTuple):
    """A target as one program sees it, given the precision that it mostly computes in."""

    element_bytes: int
    lanes: int
    registers: int
    load_cycles: float
    loads_lag: bool = False

    @property
    def vector_bytes(self) -> int:
        return self.lanes * self.element_bytes


_X86 = "x86_64-unknown-linux-gnu"
INSTRUCTION_SETS = {
    "sse2": Target(_X86, "x86-64", "+sse2"),
    "avx2": Target(_X86, "x86-64-v3", "+avx,+avx2,+fma"),
    "avx512": Target(_X86, "x86-64-v4", "+avx,+avx2,+fma,+avx512f"),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
"""The families that `GRAPHC_ISA` can choose instead of the host's own CPU."""
