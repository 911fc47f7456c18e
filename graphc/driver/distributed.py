"""`learn(distributed=True)`: every process holds all the data, and computes a share of each step.

Shares are consecutive examples in the order of the ranks, and keep their numbers, so that ordered
updates and noise come out as in one process. Of a population, each process takes a share of the
members in every block, and all then exchange what came of it.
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
from graphc.driver.team import Flags, Team
from graphc.ir.ensemble import Blocks, Ensemble, Outcome, picked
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
    device = group.join(backend.device if backend.mode._uses_torch else "cpu")
    own = backend._replace(device=str(device)) if backend.mode._uses_torch else backend
    return own, Ranks(group.rank(), group.size(), device=device)


@dataclass(frozen=True, kw_only=True)
class Ranks(Team):
    device: torch.device

    def minibatch_size(self, examples: int) -> Dim:
        return placeholder("step", _WHOLE_SIZE, "int64")

    def batcher(self, examples: int, *, differentiable: bool) -> Batcher:
        return ShareBatcher()

    def totals(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return all_sums(nodes)

    def require_same(self, what: str, parts: Iterable[object]) -> None:
        group.require_same(self._of_all(_checksum(parts))[:, 0], what)

    def agreed(self, steps: Steps, rates: Callable[[], Sequence[float]]) -> Steps:
        """Blocks are cut by the clock, so the shortest wins. One example stands for the data."""
        sampler, data = steps.sampler, steps.sampler.data
        order = data.count, sampler.size, sampler.length, sampler.seed, sampler.counter
        sample = [data.pick(field, steps.indices[:1]) for field in data.fields]
        rows = [x.values if isinstance(x, Ragged) else x for x in sample]
        found = self._of_all(steps.stop, _checksum(rates()), _checksum([order, *rows]))
        group.require_same(found[:, 1], "learning rates")
        group.require_same(found[:, 2], "seed, options and data: all of it, not a share")
        return sampler.steps(steps.start, int(found[:, 0].min()))

    def any(self, flags: Flags) -> Flags:
        found = group.summed_array(np.array(flags, np.int64), self.device) > 0
        return found if isinstance(flags, np.ndarray) else bool(found)

    def least(self, number: int) -> int:
        return int(self._of_all(number).min())

    def _of_all(self, *numbers: int) -> Array:
        return group.numbers_of_all(list(numbers), self.device)

    def _share(self, steps: Steps) -> tuple[Array, slice | Array]:
        """The bounds of this rank's shares, and their places among the block's examples."""
        sizes = np.diff(steps.bounds)[:, None]
        cuts = steps.bounds[:-1, None] + sizes * np.arange(self.size) // self.size
        shares = np.append(cuts, steps.bounds[-1])
        return rows_of(shares, np.arange(self.rank, cuts.size, self.size))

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

    def run(self, ensemble: Ensemble, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        share, own = np.array_split(np.arange(len(blocks.steps)), self.size)[self.rank], None
        if len(share):
            own = ensemble.run(picked(variables, share), blocks.of(share))
        shares = [x for x in group.objects_of_all(own) if x is not None]
        return Outcome(
            np.concatenate([x.completed for x in shares]),
            _joined([x.variables for x in shares]),
            _joined([x.outputs for x in shares]),
        )


def _joined(shares: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([share[name] for share in shares]) for name in shares[0]}


def _checksum(parts: Iterable[object]) -> int:
    checksum = 0
    for part in parts:
        data = part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()
        checksum = zlib.crc32(data, checksum)
    return checksum
