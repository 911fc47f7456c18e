"""The processes of `torch.distributed`'s default group, and what they do together."""

from __future__ import annotations

import atexit
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from graphc.errors import BackendError, InputError
from graphc.ir.node import Array
from graphc.torch.devices import download, find_device, upload

T = TypeVar("T")
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TIMEOUT = "GRAPHC_DISTRIBUTED_TIMEOUT"


def join(device: str | torch.device | None) -> torch.device:
    """Start the group unless the caller has, and return this process's device."""
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    found = find_device(device)
    if not dist.is_available():
        raise BackendError("this build of PyTorch has no torch.distributed.")
    if dist.is_initialized():
        return found
    if missing := [name for name in _LAUNCHER_VARIABLES if name not in os.environ]:
        raise BackendError(
            f"`distributed=True` needs a process group, but {missing[0]} is not set. Start the "
            "script with `torchrun --nproc-per-node=2 script.py`, or call "
            "`torch.distributed.init_process_group` first."
        )
    with _reporting_failure():
        if found.type == "cuda":
            dist.init_process_group("nccl", timeout=_timeout(), device_id=found)
        else:
            dist.init_process_group("gloo", timeout=_timeout())
    atexit.register(_leave)
    return found


def _timeout() -> timedelta:
    text = os.environ.get(_TIMEOUT, "300")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise InputError(f"{_TIMEOUT} must be a number of seconds above 0, not {text!r}.")
    return timedelta(seconds=seconds)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise BackendError(
            f"another process has ended or does not answer ({cause}). Every process must make "
            "the same calls of `learn`. The weights are those of the last finished step."
        ) from error


def rank() -> int:
    return dist.get_rank()


def size() -> int:
    return dist.get_world_size()


def summed(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    with _reporting_failure():
        dist.all_reduce(total)
    return total


def broadcast(tensor: Tensor, source: int) -> None:
    """Overwrite a contiguous tensor with that of the process `source`."""
    with _reporting_failure():
        dist.broadcast(tensor.view(-1).view(torch.uint8), source)


def summed_array(array: Array, device: torch.device) -> Array:
    numbers = array.view(np.uint8) if array.dtype == bool else array
    return download(summed(upload(numbers, device))).view(array.dtype)


def numbers_of_all(numbers: list[int], device: torch.device) -> Array:
    """A row of int64 from each process."""
    rows = np.zeros((size(), len(numbers)), np.int64)
    rows[rank()] = numbers
    return summed_array(rows, device)


def objects_of_all(own: T) -> list[T]:
    """What each process gives, by rank."""
    found = [own] * size()
    with _reporting_failure():
        dist.all_gather_object(found, own)
    return found


def require_same(checksums: Array, what: str) -> None:
    """Raise unless all ranks' checksums are equal. A message calls their subject `what`."""
    for rank in np.flatnonzero(checksums != checksums[0])[:1]:
        raise InputError(
            f"rank {rank} differs from rank 0. With `distributed=True` all must have the same "
            f"{what}."
        )
