"""Optimizers. Each formula is written once, and compiled into the learning step.

`base` has what all share, and `kinds` those that come with graphc. `rules` traces one that is
written in ops, and a `Descent` applies any to a model. Stored pickles find their classes here.
"""

from graphc.learning.optimizers.base import Coefficients, Optimizer, Slot, checked_optimizer
from graphc.learning.optimizers.kinds import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Coefficients",
    "Optimizer",
    "RMSprop",
    "Slot",
    "checked_optimizer",
]
