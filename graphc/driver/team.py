"""Who works on a minibatch. `Team` is one process alone; `distributed.Ranks` is several."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from graphc.data.sampler import Steps
from graphc.driver.compiled import Compiled
from graphc.ir.leaves import EXAMPLES, axis_size
from graphc.ir.node import Array, Dim, Node
from graphc.ir.program import Block
from graphc.passes import Batcher


@dataclass(frozen=True)
class Team:
    @property
    def leads(self) -> bool:
        """Whether this process is the one that shows progress."""
        return True

    def minibatch_size(self, examples: int) -> Dim:
        """The number of examples in a whole minibatch, of at most about `examples`."""
        return 1 if examples == 1 else axis_size(EXAMPLES)

    def batcher(self, examples: int, *, differentiable: bool) -> Batcher:
        return Batcher(self.minibatch_size(examples), differentiable=differentiable)

    def totals(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """Sums over this process's examples, completed to sums over the whole minibatch."""
        return nodes

    def require_same_start(self, compiled: Compiled, variables: Iterable[Array]) -> None:
        """Raise unless all processes begin with the same program and weights."""

    def agreed(self, steps: Steps, rates: Callable[[], Sequence[float]]) -> Steps:
        """The next block for all processes, given the one that this process would choose."""
        return steps

    def any(self, flag: bool) -> bool:
        return flag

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


ALONE = Team()
