"""`learn(distributed=True)`: every process holds all the data, and computes a share of each step.

Shares are consecutive examples in the order of the ranks, and keep their numbers, so that ordered
updates and noise come out as in one process.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from graphc.data.sampler import Steps
from graphc.driver.backends import Backend
from graphc.driver.compiled import Compiled
from graphc.driver.team import Team
from graphc.errors import BackendError
from graphc.ir.leaves import EXAMPLES, placeholder
from graphc.ir.node import Array, Dim, Node
from graphc.ir.program import Block
from graphc.passes import Batcher
from graphc.ragged import Ragged, offsets_of, rows_of
from graphc.torch import group
from graphc.torch.collectives import ShareBatcher, all_sums

_WHOLE_SIZE = "examples of all ranks"


def join(backend: Backend) -> tuple[Backend, Team]:
    """The backend, with this process's own device, and its team."""
    if not backend.mode._uses_torch:
        raise BackendError(
            f"`distributed=True` needs execution_mode 'torch' or 'torch-eager', not "
            f"{backend.mode.value!r}."
        )
    device = group.join(backend.device)
    return backend._replace(device=str(device)), Ranks(device, group.rank(), group.size())


@dataclass(frozen=True)
class Ranks(Team):
    device: torch.device
    rank: int
    count: int

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def minibatch_size(self, examples: int) -> Dim:
        return placeholder("step", _WHOLE_SIZE, "int64")

    def batcher(self, examples: int, *, differentiable: bool) -> Batcher:
        return ShareBatcher()

    def totals(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return all_sums(nodes)

    def require_same_start(self, compiled: Compiled, variables: Iterable[Array]) -> None:
        names = [*compiled.outputs, *compiled.variables, *compiled.scalars]
        found = self._of_all(_checksum(names, []), _checksum([], variables))
        group.require_same(found[:, 0], "model, optimizer, `retain`, `sync` and callbacks by trial")
        group.require_same(found[:, 1], "weights and state, as they do from one seed or one file")

    def agreed(self, steps: Steps, rates: Callable[[], Sequence[float]]) -> Steps:
        """Blocks are cut by the clock, so the shortest wins. One example stands for the data."""
        sampler, data = steps.sampler, steps.sampler.data
        order = data.count, sampler.size, sampler.length, sampler.seed, sampler.counter
        sample = [data.pick(field, steps.indices[:1]) for field in data.fields]
        rows = [x.values if isinstance(x, Ragged) else x for x in sample]
        found = self._of_all(steps.stop, _checksum(rates(), []), _checksum(order, rows))
        group.require_same(found[:, 1], "learning rates")
        group.require_same(found[:, 2], "seed, options and data: all of it, not a share")
        return sampler.steps(steps.start, int(found[:, 0].min()))

    def any(self, flag: bool) -> bool:
        return bool(self._of_all(flag).any())

    def _of_all(self, *numbers: int) -> Array:
        return group.numbers_of_all(list(numbers), self.device)

    def _share(self, steps: Steps) -> tuple[Array, slice | Array]:
        """The bounds of this rank's shares, and their places among the block's examples."""
        sizes = np.diff(steps.bounds)[:, None]
        cuts = steps.bounds[:-1, None] + sizes * np.arange(self.count) // self.count
        shares = np.append(cuts, steps.bounds[-1])
        return rows_of(shares, np.arange(self.rank, cuts.size, self.count))

    def block(
        self, compiled: Compiled, steps: Steps, scalars: Mapping[str, float | Array]
    ) -> Block:
        bounds, visits = self._share(steps)
        share = steps._replace(bounds=bounds, examples=steps.indices[visits])
        return compiled.block(share, {**scalars, _WHOLE_SIZE: np.diff(steps.bounds)})

    def gathered(
        self, compiled: Compiled, steps: Steps, outputs: dict[str, Array]
    ) -> dict[str, Array]:
        """Each row comes from one rank, and the others add zeros to it."""
        _, visits = self._share(steps)
        for name, (axis, *_) in compiled.outputs.items():
            if axis is not None:
                lengths = np.ones(steps.bounds[-1], np.int64)
                if axis != EXAMPLES:
                    lengths = steps.sampler.data.lengths(axis)[steps.examples]
                offsets, own = offsets_of(lengths), outputs[name]
                whole = np.zeros((offsets[-1], *own.shape[1:]), own.dtype)
                whole[rows_of(offsets, visits)[1]] = own
                outputs[name] = group.summed_array(whole, self.device)
        return outputs


def _checksum(values: Sequence[object], arrays: Iterable[Array]) -> int:
    checksum = zlib.crc32(repr(values).encode())
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
