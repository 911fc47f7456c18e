"""Arithmetic across several vectors, and across their lanes."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.llvm.emit.builder import Value
from graphc.llvm.emit.elementwise import combine


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << (n - 1).bit_length()


def joined(values: list[Value], kind: str) -> Value:
    """Pairwise, which keeps the chain of dependent operations short."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(kind, joined(values[:half], kind), joined(values[half:], kind))


def lane_totals(vectors: list[Value], kind: str) -> Value:
    """A vector whose lane `i` combines the lanes of `vectors[i]`. Pairs share each shuffle.

    Near lanes meet first, so that the slow shuffles between far ones are the fewest.
    """
    count, width = power_of_two(len(vectors)), vectors[0].width
    vectors = vectors + vectors[-1:] * (count - len(vectors))
    for bit in (1 << i for i in range(width.bit_length() - 1)):
        own = [lane + width * bool(lane & bit) for lane in range(width)]
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)  # the last meets itself
        vectors = [
            combine(kind, a.shuffle(own, b), a.shuffle([lane ^ bit for lane in own], b))
            for a, b in pairs
        ]
    return vectors[0].shuffle(range(count))


def transposed(runs: Sequence[Value]) -> list[Value]:
    """Vectors of which the `i`th has lane `i` of each run. No run is longer than they are.

    The runs are first laid side by side, so that no shuffle crosses from one's place to another's.
    """
    size, width = runs[0].width, len(runs)
    vectors = [runs[0].fn.join(runs[i::size]) for i in range(size)]
    half = size // 2
    low = [s + i + side for s in range(0, width, size) for i in range(half) for side in (0, width)]
    for _ in range(size.bit_length() - 1):
        vectors = [
            a.shuffle([lane + offset for lane in low], b)
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
            for offset in (0, half)
        ]
    return vectors
