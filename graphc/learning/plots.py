"""What the `plot` methods share. matplotlib is imported only when one is called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from graphc.errors import MissingExtraError
from graphc.ir.node import Array


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise MissingExtraError("`plot` needs matplotlib: pip install 'graphc[plot]'.") from error
    return pyplot


def new_axes() -> Any:
    return pyplot().subplots(figsize=(6.4, 4), layout="constrained")[1]


def as_loss_curves(
    ax: Any,
    path: str | os.PathLike[str] | None,
    metrics: Mapping[str, Array] = {},
    validation_metrics: Mapping[str, Array] = {},
) -> Any:
    """Label axes of losses by epoch, add any metrics, and return the axes. `path` saves them."""
    ax.set(xlabel="epoch", ylabel="loss")
    ax.locator_params(axis="x", integer=True)
    top, handles = ax, ax.get_legend_handles_labels()[0]
    if metrics:
        top = ax.twinx()
        top.set_label("metrics")
        top.set_ylabel(", ".join(metrics), parse_math=False)
        for colour, name in enumerate(metrics, 2):
            for kind, line, curves in ("", "-", metrics), ("validation ", "--", validation_metrics):
                if len(curve := curves.get(name, ())):
                    style = f"C{colour % 10}{'o' if len(curve) <= 30 else ''}{line}"
                    epochs = range(1, len(curve) + 1)
                    handles += top.plot(epochs, curve, style, markersize=4, label=kind + name)
    if handles:  # users' names stay text, though matplotlib reads `$` and a leading `_`
        texts = top.legend(handles, [""] * len(handles)).get_texts()
        for text, handle in zip(texts, handles, strict=True):
            text.set(text=handle.get_label(), parse_math=False)
    if path is not None:
        ax.figure.savefig(path)
    return ax
