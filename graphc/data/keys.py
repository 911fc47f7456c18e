"""The keys of noise and the orders of shuffling, as hashes of a seed and of counters.

Each function takes ints, or arrays of uint64 that broadcast together.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np

from graphc.ir.node import Array

Count = TypeVar("Count", int, Array)
_ALL_BITS = 2**64 - 1
_NOISE, _SHUFFLING = 1, 2


def _wrapped(x: Count) -> Count:
    """Arrays are uint64, and wrap by themselves. For one number, an int is far quicker."""
    return x & _ALL_BITS if isinstance(x, int) else x


def _hash(key: Any, word: Any) -> Any:
    """SplitMix64's output number `word` from the state `key`."""
    x = _wrapped(key + _wrapped((word + 1) * 0x9E3779B97F4A7C15))
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x ^= x >> shift
        x *= factor
        x = _wrapped(x)
    x ^= x >> 31
    return x


def _streams(seed: Any, purpose: int) -> Any:
    return _hash(_hash(0, seed), purpose)


_stream = functools.lru_cache(maxsize=64)(_streams)


def _epoch_keys(seed: int | Array, purpose: int, counter: int | Array) -> Any:
    stream = _stream(seed, purpose) if isinstance(seed, int) else _streams(seed, purpose)
    return _hash(stream, counter)


def step_keys(seed: int | Array, counter: int | Array, repeat: int | Array) -> Any:
    """The key of a step's noise. `repeat` counts the steps on a minibatch, or a run's repeats."""
    return _hash(_epoch_keys(seed, _NOISE, counter), repeat)


def example_keys(keys: int | Array, examples: Array) -> Array:
    """The int64 key of each example's noise, from that of its step and its int64 number."""
    found: Array = _hash(keys, examples.view(np.uint64)).view(np.int64)
    return found


def lone_noise_key(seed: int, counter: int) -> int:
    """That of an example that is all of its call's data, as 64 bits without a sign."""
    key: int = _hash(step_keys(seed, counter, 0), 0)
    return key


def permutations(seed: int | Array, counters: Array, count: int | Array) -> Array:
    """For each counter, the order of `count` examples. A row that is longer ends with anything."""
    keys = _epoch_keys(seed, _SHUFFLING, counters)[..., None]
    # Each index rides in the low bits of its hash, since a sort is far faster than argsort.
    low_bits: int | Array
    if isinstance(count, int):
        indices, low_bits = np.arange(count, dtype=np.uint64), (1 << count.bit_length()) - 1
        ranked = _hash(keys, indices)
        ranked &= _ALL_BITS - low_bits
        ranked |= indices
    else:
        indices, counts = np.arange(count.max(), dtype=np.uint64), count[..., None]
        low_bits = (1 << np.frexp(counts)[1].astype(np.uint64)) - 1
        ranked = np.where(indices < counts, _hash(keys, indices) & ~low_bits | indices, _ALL_BITS)
    ranked.sort(axis=-1)
    ranked &= low_bits
    order: Array = ranked.view(np.int64)
    return order
