"""Checks that a model learns alike in every execution mode, and as a PyTorch model does."""

from graphc.testing.equivalence import assert_equivalent

__all__ = ["assert_equivalent"]
