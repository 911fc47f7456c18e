"""Settings in which small models get the schedules of large ones."""

import contextlib
from unittest import mock

from graphc.llvm.emit import skipping
from graphc.llvm.plan import parallel_loops, siblings, small_loops, sparse_updates, sparsity
from graphc.llvm.runtime import session


def skipping_up_to(share):
    return mock.patch.object(sparsity, "_break_even", lambda *_: share)


@contextlib.contextmanager
def eager_to_skip():
    """Whatever the CPU, the density and the threads, every product that can skip zeros does."""
    with (
        skipping_up_to(1),
        mock.patch.object(skipping, "_FEWEST_ROWS", 2),
        mock.patch.object(skipping.SkippingEmitter, "keeps_busy", lambda self, count: count > 0),
    ):
        yield


@contextlib.contextmanager
def eager_to_combine():
    """Sibling layers are joined, independent loops get threads, and tables are updated by rows.

    A small scan goes row by row, however many examples it has.
    """
    with (
        mock.patch.object(small_loops, "_ROUND_OF_KERNELS", 1 << 20),
        mock.patch.object(siblings, "_gains", lambda layers, *_, learns: len(layers) > 1),
        mock.patch.object(parallel_loops, "_LEAST_CYCLES", 0),
        mock.patch.object(sparse_updates, "_SPARSENESS", 0),
        mock.patch.object(session, "_WAKING_CYCLES", 0),
    ):
        yield
