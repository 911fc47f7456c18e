"""What the `plot` methods share. matplotlib is imported only when one is called."""

from __future__ import annotations

import os
from typing import Any

from graphc.errors import MissingExtraError


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise MissingExtraError("`plot` needs matplotlib: pip install 'graphc[plot]'.") from error
    return pyplot


def new_axes() -> Any:
    return pyplot().subplots(figsize=(6.4, 4), layout="constrained")[1]


def as_loss_curves(ax: Any, path: str | os.PathLike[str] | None) -> Any:
    """Label axes of losses by epoch, and return them. `path` saves the figure."""
    ax.set(xlabel="epoch", ylabel="loss")
    ax.locator_params(axis="x", integer=True)
    if ax.lines:
        ax.legend()
    if path is not None:
        ax.figure.savefig(path)
    return ax
