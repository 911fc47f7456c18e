"""Moves tests and random programs to another device, without changing them."""

from contextlib import nullcontext
from unittest import mock


def default_torch_device(default):
    """A context in which the torch modes use this device, unless a call names its own."""
    if default is None:
        return nullcontext()
    from graphc.torch import find_device

    return mock.patch("graphc.torch.find_device", lambda device: find_device(device or default))
