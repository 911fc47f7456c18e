"""The rule for `interpolate` and `Upsample`, in all their modes.

Each is a linear map along one axis after another. Torch itself gives the map, on unit vectors, so
that its rounding of positions carries over.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from graphc import ops
from graphc.importers.torch.examples import Site
from graphc.ir.node import Array
from graphc.value import Value

_NAMES = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
RESAMPLING = [getattr(torch.ops.aten, name).vec for name in _NAMES.split()]


def _resampled(site: Site, x: Value, sizes: Sequence[int] | None, *options: Any) -> Value:
    site.within_examples(range(2, x.ndim))
    for axis, size in enumerate(x.shape[2:]):
        if not isinstance(size, int):
            raise site.unsupported()
        x = _mapped(x, 2 + axis, _matrix(site, axis, size, sizes, *options))
    return x


def _matrix(site: Site, axis: int, size: int, sizes: Sequence[int] | None, *options: Any) -> Array:
    """The other axes keep a size of 2, since torch's antialiasing goes wrong on a width of 1."""
    *corners, factors = options
    rank, op = site.result.dim() - 2, cast(Any, site.node.target)

    def alone(own: Any, others: Any) -> list[Any]:
        return [own if place == axis else others for place in range(rank)]

    units = torch.eye(size, dtype=site.result.dtype, device="cpu").view(size, 1, *alone(size, 1))
    sizes, factors = sizes and alone(sizes[axis], 2), factors and alone(factors[axis], 1.0)
    images = op(units.expand(size, 1, *alone(size, 2)).contiguous(), sizes, *corners, factors)
    matrix: Array = images[:, 0, *alone(slice(None), 0)].T.numpy()
    return matrix


def _mapped(x: Value, axis: int, matrix: Array) -> Value:
    """`matrix @ x` along an axis, for a matrix with few entries in each row."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    new, old = matrix.shape
    if np.array_equal(matrix, np.eye(old).repeat(new // old, 0)):
        copies = ops.broadcast_to(ops.expand_dims(x, axis + 1), (*before, old, new // old, *after))
        return copies.reshape(*before, new, *after)
    taps = np.argsort(matrix == 0, 1, kind="stable")[:, : np.count_nonzero(matrix, 1).max()]
    weights = np.take_along_axis(matrix, taps, 1).reshape(*taps.shape, *[1] * len(after))
    return ops.sum(x[*[slice(None)] * axis, taps] * weights, axis + 1)


RESAMPLED = dict.fromkeys(_NAMES.split(), _resampled)
