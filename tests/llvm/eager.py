"""Settings in which small models get the schedules of large ones."""

import contextlib
from unittest import mock

from graphc.llvm import masks, session, siblings, skipping, sparsity, strands, touched_rows


def skipping_up_to(share):
    names = "_DENSEST", "_DENSEST_IF_LAGGING", "_DENSEST_IF_TALL"
    return mock.patch.multiple(sparsity, **dict.fromkeys(names, share))


def _has_even_marks(_emitter, marks):
    return (masks.count_marks(marks[0]) & 1).eq(0)


@contextlib.contextmanager
def eager_to_skip():
    """Whatever the CPU, the density and the threads, every product that can skip zeros does.

    Tall tiles and lone rows take turns as if by chance.
    """
    with (
        mock.patch.multiple(sparsity._Product, is_long=True, break_even=lambda self, widths: 1),
        skipping_up_to(1),
        mock.patch.object(skipping, "_FEWEST_ROWS", 2),
        mock.patch.object(skipping.SkippingEmitter, "keeps_busy", lambda self, count: count > 0),
        mock.patch.object(skipping.SkippingEmitter, "_are_alike", _has_even_marks),
    ):
        yield


@contextlib.contextmanager
def eager_to_combine():
    """Sibling layers are joined, independent loops get threads, and tables are updated by rows."""
    with (
        mock.patch.object(siblings, "_gains", lambda layers, *_, learns: len(layers) > 1),
        mock.patch.object(strands, "_LEAST_CYCLES", 0),
        mock.patch.object(touched_rows, "_SPARSENESS", 0),
        mock.patch.object(session, "_WAKING_CYCLES", 0),
    ):
        yield
