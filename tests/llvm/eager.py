"""A setting in which small products skip zeros too."""

import contextlib
from unittest import mock

from graphc.llvm import skipping, sparsity


@contextlib.contextmanager
def eager_to_skip():
    """Whatever the CPU, the density and the threads, every product that can skip zeros does."""
    with (
        mock.patch.multiple(sparsity._Product, is_long=True, break_even=lambda self, widths: 1),
        mock.patch.object(sparsity, "_DENSEST", 1),
        mock.patch.object(skipping, "_FEWEST_ROWS", 2),
        mock.patch.object(skipping.SkippingEmitter, "keeps_busy", lambda self, count: count > 0),
    ):
        yield
