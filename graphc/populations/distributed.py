"""`learn(distributed=True)`: each process takes a share of the members of every block.

All then exchange what came of it. So each holds the whole population and its histories at every
block's end, and callbacks, early stopping and divergence work as they do in one process.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from graphc.driver.backends import Backend
from graphc.ir.ensemble import Blocks, Ensemble, Outcome, picked
from graphc.ir.node import Array
from graphc.populations.team import Team
from graphc.torch import group


def join(backend: Backend) -> tuple[Backend, Team]:
    """The backend, with this process's own device, and its team."""
    device = group.join(backend.device if backend.mode._uses_torch else "cpu")
    return backend._replace(device=str(device)) if backend.mode._uses_torch else backend, Ranks()


class Ranks(Team):
    def __init__(self) -> None:
        self.size, self._rank = group.size(), group.rank()
        self.leads = self._rank == 0

    def require_same(self, what: str, parts: Iterable[object]) -> None:
        checksum = 0
        for x in parts:
            data = x.tobytes() if isinstance(x, np.ndarray) else repr(x).encode()
            checksum = zlib.crc32(data, checksum)
        group.require_same(np.array(group.objects_of_all(checksum)), what)

    def least(self, number: int) -> int:
        return min(group.objects_of_all(number))

    def any(self, flags: Array) -> Array:
        return np.asarray(np.any(group.objects_of_all(flags), axis=0))

    def run(self, ensemble: Ensemble, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        share, own = np.array_split(np.arange(len(blocks.steps)), self.size)[self._rank], None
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
