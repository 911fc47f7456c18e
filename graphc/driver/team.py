"""Who works on a minibatch or a population. `Team` is one process; `distributed.Ranks` several."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from graphc.data.sampler import Steps
from graphc.driver.compiled import Compiled
from graphc.ir.ensemble import Blocks, Ensemble, Outcome
from graphc.ir.leaves import EXAMPLES, axis_size
from graphc.ir.node import Array, Dim, Node
from graphc.ir.program import Block
from graphc.passes import Batcher

Flags = TypeVar("Flags", bool, Array)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process is the one that shows progress."""
        return self.rank == 0

    def minibatch_size(self, examples: int) -> Dim:
        """The number of examples in a whole minibatch, of at most about `examples`."""
        return 1 if examples == 1 else axis_size(EXAMPLES)

    def batcher(self, examples: int, *, differentiable: bool) -> Batcher:
        return Batcher(self.minibatch_size(examples), differentiable=differentiable)

    def totals(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """Sums over this process's examples, completed to sums over the whole minibatch."""
        return nodes

    def require_same(self, what: str, parts: Iterable[object]) -> None:
        """Raise unless `parts` are equal in all processes. A message calls them `what`."""

    def agreed(self, steps: Steps, rates: Callable[[], Sequence[float]]) -> Steps:
        """The next block for all processes, given the one that this process would choose."""
        return steps

    def any(self, flags: Flags) -> Flags:
        """Those that are set in any process."""
        return flags

    def least(self, number: int) -> int:
        """The least of all processes' numbers."""
        return number

    def block(
        self, compiled: Compiled, steps: Steps, scalars: Mapping[str, float | Array]
    ) -> Block:
        """What this process computes of these steps."""
        return compiled.block(steps, scalars)

    def gathered(
        self, compiled: Compiled, steps: Steps, outputs: dict[str, Array]
    ) -> dict[str, Array]:
        """The outputs of whole minibatches, from those of this process's block."""
        return outputs

    def run(self, ensemble: Ensemble, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        """The outcome of all members, of whom this process computes its share."""
        return ensemble.run(variables, blocks)


ALONE = Team()
