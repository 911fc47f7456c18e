"""Finds the data to blame when a loss or a weight is not finite."""

from __future__ import annotations

import numpy as np

from graphc.ir.node import Array
from graphc.learning.data import Dataset
from graphc.learning.schedule import Steps
from graphc.ragged import Ragged, segment_of

REMEDY = (
    "Lower the learning rate, set `max_grad_norm`, or look for a log, a root or a division at or "
    "beyond the edge of its domain."
)


def is_finite(array: Array) -> bool:
    return 0 not in np.isfinite(array).tobytes()  # far quicker than `all` on a small array


def bad_step(steps: Steps, step: int) -> str:
    examples = steps.indices[slice(*steps.bounds[step : step + 2])]
    return bad_data(steps.schedule.data, examples, steps.schedule.first_example)


def bad_data(data: Dataset, examples: Array, first_example: int) -> str:
    """A sentence that names the first of `examples` whose data is not finite, if there is one."""
    for field in data.fields:
        picked = data.pick(field, examples)
        rows = picked.values if isinstance(picked, Ragged) else picked
        for place in np.argwhere(~np.isfinite(rows))[:1]:
            i = segment_of(picked.offsets, place[0]) if isinstance(picked, Ragged) else place[0]
            return (
                f"The {field.label} of example {examples[i] + first_example} holds "
                f"{rows[tuple(place)]}."
            )
    return ""
