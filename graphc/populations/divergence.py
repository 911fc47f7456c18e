"""What a population's `learn` says of the members that diverge."""

from __future__ import annotations

import warnings

import numpy as np

from graphc.data.dataset import Dataset
from graphc.driver.query import Query
from graphc.errors import DivergenceError
from graphc.ir.node import Array
from graphc.learning.divergence import bad_data, unmasked

_NAMED = 20
"""The most members that a message lists."""


def of_step(query: Query, member: int, data: Dataset, examples: Array, seen: int, when: str) -> str:
    """Why a step on these `examples` of a member's `data` failed. `seen` others came before it."""
    cause = bad_data(data, examples, seen, unmasked(query, data))
    return (
        f"Member {member} reached a loss or a weight that is not finite {when}. "
        f"{cause or 'Try a lower learning rate, or `max_grad_norm`.'}"
    )


def of_validation(query: Query, member: int, data: Dataset, epoch: int) -> str:
    cause = bad_data(data, np.arange(data.count), 0, unmasked(query, data))
    return f"Member {member}'s validation loss is not finite after epoch {epoch}. {cause}".strip()


def report(has_diverged: Array, cause: str) -> None:
    """Warn if some members have diverged, and raise if all have. The `cause` is the first one's."""
    members, size = np.flatnonzero(has_diverged).tolist(), len(has_diverged)
    if len(members) == size:
        raise DivergenceError(
            f"all {size} members diverged, and each stands at its last good step. {cause}"
        )
    if members:
        listed = ", ".join(map(str, members[:_NAMED]))
        more = f" and {len(members) - _NAMED} more" * (len(members) > _NAMED)
        warnings.warn(
            f"member{'s' * (len(members) > 1)} {listed}{more} diverged, and stopped at the "
            f"last good step, as `histories.diverged` says. {cause}",
            RuntimeWarning,
            stacklevel=6,
        )
