"""Which minibatch size a program is tuned for, so that many sizes take few compilations."""

from __future__ import annotations

from graphc.driver.backends import Backend, ExecutionMode
from graphc.driver.cache import ModelCache
from graphc.driver.query import Query

_OWN_PROGRAMS = 2
_LONG_CALL_STEPS = 1000
_SMALLEST_SHARED = 32


def tuned_size(cache: ModelCache, query: Query, backend: Backend, size: int, steps: int) -> int:
    """The size to compile for, to take `steps` steps on minibatches of `size` examples.

    Code for 1 takes exactly one example, and any other takes any number. Tiles that fit a small
    size save up to a third of a step, so a query's first sizes and those of long calls get their
    own code. The rest share that of a power of two.
    """
    if size == 1 or backend.mode is not ExecutionMode.LLVM:  # no other mode tunes
        return min(size, 2)
    own: set[int] = cache.get(("tuned sizes", query), set)
    if len(own) < _OWN_PROGRAMS or steps >= _LONG_CALL_STEPS:
        own.add(size)
    return size if size in own else max(_SMALLEST_SHARED, 1 << (size - 1).bit_length())
