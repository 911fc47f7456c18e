"""Finding a device, and moving data to it without waiting."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphc.errors import BackendError
from graphc.ir.node import Array
from graphc.ir.program import Column
from graphc.torch.kernels import gather

CHUNK_BYTES = 64 << 20
"""About how much is staged, or held for the host, at a time."""


def find_device(device: str | torch.device | None) -> torch.device:
    try:
        probe = torch.zeros(1, dtype=torch.float32, device="cpu" if device is None else device)
        probe.cpu()
    except Exception as error:  # each kind of device has its own way to be absent
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise BackendError(
            f"the device {str(device)!r} is not available ({cause}). Use device='cpu', or a "
            "device that this machine and this build of PyTorch have."
        ) from None
    return probe.device


def current_gpu() -> int | None:
    """The device that "cuda" stands for in this thread."""
    return torch.cuda.current_device() if torch.cuda.is_available() else None


def require_float64(device: torch.device) -> None:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        raise BackendError(
            f"the device {str(device)!r} cannot compute in float64. Compose the model with "
            'dtype="float32", or use device="cpu".'
        ) from None


@contextmanager
def plain_settings(device: torch.device) -> Iterator[None]:
    """Shields a program from the caller's autocast, inference and gradient modes."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(np.errstate(all="ignore"))
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(_convolutions_as_products())
        yield


@contextmanager
def _convolutions_as_products() -> Iterator[None]:
    """By default cuDNN alone rounds float32 to 10 bits. It may only where matrix products may."""
    settings: Any = torch.backends.cudnn
    before = settings.conv.fp32_precision
    is_rough = torch.backends.cuda.matmul.fp32_precision == "tf32"
    settings.conv.fp32_precision = "tf32" if is_rough else "ieee"
    try:
        yield
    finally:
        settings.conv.fp32_precision = before


def upload(array: Array, device: torch.device) -> Tensor:
    """The array on the device. On the CPU the two may share memory."""
    tensor = torch.from_numpy(np.require(array, requirements=("C", "A", "W")))
    if device.type == "cuda":  # only a copy from pinned memory leaves the host free
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> Array:
    """The tensor on the host, once the device has computed it. On the CPU they share memory."""
    return tensor.detach().cpu().numpy()


def free_bytes(device: torch.device) -> int:
    """The memory left on a device that has its own, as far as it can be known."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


class Residents:
    """Data sets that stay on the device, each for as long as its array lives.

    The driver makes a new view of the caller's data for every call, so that no copy outlives the
    call, after which the caller may change the data.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[tuple[int, str], tuple[weakref.ref[Array], Tensor | None]] = {}

    def rows(self, column: Column, dtype: str) -> Tensor:
        whole = self._resident(column.source, dtype)
        if whole is None:
            return upload(column.take(dtype), self._device)
        if isinstance(column.rows, slice):
            return whole[column.rows]
        return gather(whole, upload(column.rows.astype(np.int64), self._device))

    def _resident(self, source: Array, dtype: str) -> Tensor | None:
        key, copies = (id(source), dtype), self._copies
        if key not in copies:
            # Most of the memory is left for the other columns and for the steps themselves.
            fits = 0 < source.size * np.dtype(dtype).itemsize < free_bytes(self._device) // 4
            # A callback that is written in Python could swallow a Ctrl-C.
            owner = weakref.ref(source, partial(copies.pop, key))
            copies[key] = owner, self._copy(source, dtype) if fits else None
        return copies[key][1]

    def _copy(self, source: Array, dtype: str) -> Tensor:
        whole = torch.empty(source.shape, dtype=getattr(torch, dtype), device=self._device)
        count = max(1, CHUNK_BYTES * len(source) // whole.nbytes)
        for start in range(0, len(source), count):
            rows = slice(start, start + count)
            whole[rows] = upload(Column(source, rows).take(dtype), self._device)
        return whole
