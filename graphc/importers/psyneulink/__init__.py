"""Models from PsyNeuLink, and their weights back. PsyNeuLink is imported only by these calls."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

from graphc.composition import Composition
from graphc.errors import MissingExtraError

__all__ = ["from_psyneulink", "to_psyneulink"]


def from_psyneulink(comp: Any) -> tuple[Composition, dict[str, Any]]:
    """An `AutodiffComposition` as `(net, options)`, for `net.learn(inputs, targets, **options)`.

    `net` is in float64. Its inputs and nodes have the mechanisms' names, as `name:index` where a
    mechanism has several ports, and its weights have the projections'. It computes what `comp.run`
    does; a warning names each component that PsyNeuLink itself trains by another formula. What
    cannot be carried over is refused, with one `InputError` that lists it all.
    """
    _require_psyneulink()
    from graphc.importers.psyneulink.importer import translate

    net, options, disagreements = translate(comp)
    for disagreement in disagreements:
        warnings.warn(disagreement, stacklevel=2)
    return net, options


def to_psyneulink(net: Composition, comp: Any) -> None:
    """Write the weights and memories of `net` into the composition that it came from."""
    _require_psyneulink()
    from graphc.importers.psyneulink.exporter import write_back

    write_back(net, comp)


def _require_psyneulink() -> None:
    try:
        importlib.import_module("psyneulink")
    except ImportError as error:
        raise MissingExtraError(
            "PsyNeuLink is needed: pip install 'graphc[psyneulink]'."
        ) from error
