"""Who works on a population. `Team` is one process alone; `distributed.Ranks` is several."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from graphc.ir.ensemble import Blocks, Ensemble, Outcome
from graphc.ir.node import Array


class Team:
    size = 1
    leads = True
    """Whether this process is the one that shows progress."""

    def require_same(self, what: str, parts: Iterable[object]) -> None:
        """Raise unless `parts` are equal in all processes. A message calls them `what`."""

    def least(self, number: int) -> int:
        """The least of all processes' numbers."""
        return number

    def any(self, flags: Array) -> Array:
        """Those flags that are set in any process."""
        return flags

    def run(self, ensemble: Ensemble, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        return ensemble.run(variables, blocks)


ALONE = Team()
