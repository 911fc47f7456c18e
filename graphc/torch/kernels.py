"""The ops that are not a single torch call, or whose torch namesake differs from NumPy at an edge.

A test of a size against 0 costs nothing once compiled, because compiled code never meets one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Axes = tuple[int, ...]


def as_size(given: int | Tensor) -> int:
    """Dynamo leaves the length of a tensor open, but not an int, so it gets sizes as tensors."""
    return given.shape[0] if isinstance(given, Tensor) else given


def filled(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


def iota(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device)


def detach(x: Tensor) -> Tensor:
    return x.detach()


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(shape)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int64 and x.is_floating_point():
        x = torch.where(x.abs() < 2.0**63, x, -(2.0**63))
    return x.to(dtype)


def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign()).detach()


def floor(x: Tensor) -> Tensor:
    return x.detach().floor()


def ceil(x: Tensor) -> Tensor:
    return x.detach().ceil()


def rint(x: Tensor) -> Tensor:
    return x.detach().round()


def expm1(x: Tensor) -> Tensor:
    """Inductor computes torch's as `exp(x) - 1`, and autograd its slope as the result plus 1."""
    is_small = x.abs() < 0.5
    half = torch.tanh(torch.where(is_small, x, 0) / 2)
    return torch.where(is_small, 2 * half / (1 - half), x.exp() - 1)


def equal(x: Tensor, y: Tensor) -> Tensor:
    return ~unequal(x, y) if x.dtype == torch.bool else x == y


def unequal(x: Tensor, y: Tensor) -> Tensor:
    """Inductor fails to compile `==` and `!=` of booleans whose range it has worked out."""
    return x ^ y if x.dtype == torch.bool else x != y


def shift_right(x: Tensor, bits: Tensor) -> Tensor:
    """Torch has only the shift that copies the sign bit, so the copies are masked off."""
    mask = torch.full_like(bits, 2**63 - 1) >> (bits - 1)
    return torch.where(bits == 0, x, (x >> bits) & mask)


def _safe_divisor(y: Tensor) -> Tensor:
    """Dividing an integer by 0, or the lowest one by -1, would end the process."""
    return torch.where((y == 0) | (y == -1), 1, y)


def mod(x: Tensor, y: Tensor) -> Tensor:
    rest = torch.fmod(x, y if x.is_floating_point() else _safe_divisor(y))
    return torch.where((rest != 0) & unequal(rest < 0, y < 0), rest + y, rest)


def floordiv(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_floating_point():
        return torch.where((y == 0) | (y == -1), x * y, x // _safe_divisor(y))
    # Compiled code would round down the rounded quotient, and make 10 of 1 // 0.1.
    rest = torch.fmod(x, y)
    whole = ((x - rest) / y).round()
    whole = torch.where((rest != 0) & unequal(rest < 0, y < 0), whole - 1, whole)
    return torch.where(y == 0, x / y, whole).detach()


def extreme(x: Tensor, axes: Axes, kind: str, identity: float) -> Tensor:
    """`amax` shares the gradient among ties, where `max` would give it to the first."""
    if any(x.shape[axis] == 0 for axis in axes):
        return torch.full_like(x.sum(axes), identity)
    return x.amax(axes) if kind == "max" else x.amin(axes)


def _grouped(x: Tensor, groups: Sequence[Axes]) -> tuple[Tensor, list[list[int]]]:
    """`x` with each group of axes merged into one, and the sizes that went into each."""
    sizes = [[x.shape[axis] for axis in group] for group in groups]
    x = x.permute([axis for group in groups for axis in group])
    return x.reshape([math.prod(group) for group in sizes]), sizes


def matrix_product(a: Tensor, flip_a: bool, b: Tensor, flip_b: bool) -> Tensor:
    return torch.mm(a.t() if flip_a else a, b.t() if flip_b else b)


def widening_product(a: Tensor, flip_a: bool, b: Tensor) -> Tensor:
    """`b` is copied because autograd lays its gradient out like it, and so in long rows."""
    return matrix_product(a, flip_a, b.t().contiguous(), False)


def contract(
    a: Tensor, left: Sequence[Axes], b: Tensor, right: Sequence[Axes], order: Axes
) -> Tensor:
    """The axes are grouped as `([shared], rows, summed)` and `([shared], summed, columns)`."""
    (a, a_sizes), (b, b_sizes) = _grouped(a, left), _grouped(b, right)
    is_matrix_product = bool(left[-1]) and bool(left[-2] or right[-1])
    if is_matrix_product and a.is_floating_point():  # CUDA has none for integers
        product = a @ b
    else:
        product = (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    shape = [size for group in (*a_sizes[:-1], b_sizes[-1]) for size in group]
    return product.reshape(shape).permute(order)


def gather(x: Tensor, index: Tensor) -> Tensor:
    shape = (*index.shape, *x.shape[1:])
    if x.shape[0] == 0:
        return x.new_zeros(shape)
    # Not `x[index]`, which waits for the value of an index that is a scalar.
    if index.dim() == 1:
        return x.index_select(0, index)
    return x.index_select(0, index.reshape(-1)).reshape(shape)


def as_rows(values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Values and their index, with exactly one leading axis."""
    if index.dim() == 1:
        return values, index
    return values.reshape(index.numel(), *values.shape[index.dim() :]), index.reshape(-1)


def scatter(values: Tensor, index: Tensor, size: int, kind: str, identity: float) -> Tensor:
    if values.dtype == torch.bool:
        return scatter(values.long(), index, size, kind, identity) > 0
    values, index = as_rows(values, index)
    # The gradient of a maximum counts the initial value among the ties, so it must never be one.
    initial = values.new_full((size, *values.shape[1:]), identity)
    if size == 0:
        return initial
    spread = index.reshape(index.shape[0], *[1] * (values.dim() - 1)).expand(values.shape)
    if kind == "sum":
        return initial.scatter_add(0, spread, values)
    return initial.scatter_reduce(0, spread, values, "amax" if kind == "max" else "amin")


def _widened(x: Tensor) -> Tensor:
    """Torch scatters into one running total, which in float32 a long segment would swamp."""
    return x if x.is_mps else x.double()


def segment_sum(values: Tensor, owner: Tensor, size: int) -> Tensor:
    return scatter(_widened(values), owner, size, "sum", 0).to(values.dtype)


def segment_spread(x: Tensor, owner: Tensor) -> Tensor:
    """Its gradient is a `segment_sum`."""
    return gather(_widened(x), owner).to(x.dtype) if x.requires_grad else gather(x, owner)


def window(bounds: Tensor, part: Tensor, size: int) -> Tensor:
    return gather(bounds, part) + iota(size, bounds.device)


def offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def owners(starts: Tensor, size: int) -> Tensor:
    return torch.repeat_interleave(starts[1:] - starts[:-1], output_size=size)


def inverse(permutation: Tensor) -> Tensor:
    places = iota(permutation.shape[0], permutation.device)
    return torch.empty_like(places).scatter(0, permutation, places)


def ranks(keys: Tensor) -> Tensor:
    return inverse(torch.argsort(keys, stable=True))
