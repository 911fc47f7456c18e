"""Packed sequences, for a module that is traced on one example, which then has no padding.

Such a sequence's data is just the example's rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from graphc import ops
from graphc.errors import TraceError
from graphc.importers.torch.blame import current_line
from graphc.importers.torch.examples import Site
from graphc.ops.indexing import checked
from graphc.value import Value, apply

torch.library.define("graphc::unpadded", "(Tensor rows, Tensor length) -> Tensor")
torch.library.register_fake("graphc::unpadded", lambda rows, _: rows.new_empty(rows.shape))


def unpadded(site: Site, rows: Value, length: Value) -> Value:
    what = "the length given to `pack_padded_sequence`, which must leave no rows as padding,"
    count = ops.length(rows)
    return rows + apply(
        partial(checked, what=what, wrap=False), length - count, ops.minimum(count, 1)
    )


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    axis = 0 if batch_first else 1
    if not isinstance(x.shape[axis], int) or x.shape[axis] != 1:
        raise TraceError(
            f"{current_line()}the module packs a padded batch, whose shape then depends on the "
            "lengths. Import it with a list of unpadded sequences, which gives it a ragged axis."
        )
    rows = torch.ops.graphc.unpadded(x.squeeze(axis), lengths[0].to(x.device))
    return rows, lengths.new_ones(rows.shape[0])


def _pad(
    rows: Tensor, _: Tensor, batch_first: bool, padding: float, total: int
) -> tuple[Tensor, Tensor]:
    rest = rows.new_full((total - rows.shape[0], *rows.shape[1:]), padding)
    padded = torch.cat([rows, rest]).unsqueeze(0 if batch_first else 1)
    return padded, torch.full((1,), rows.shape[0], device="cpu")


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _pad,
}


def _unpacking(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(layer: nn.RNNBase, input: Tensor | PackedSequence, hx: Any = None) -> Any:
        if not isinstance(input, PackedSequence):
            return forward(layer, input, hx)
        axis = 0 if layer.batch_first else 1
        outputs, last = forward(layer, input.data.unsqueeze(axis), hx)
        return input._replace(data=outputs.squeeze(axis)), last

    return call


@contextmanager
def unpacking_layers() -> Iterator[None]:
    """Torch's own would read the number of examples from a tensor's values."""
    with ExitStack() as stack:
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            stack.enter_context(patch.object(kind, "forward", _unpacking(kind.forward)))
        yield
