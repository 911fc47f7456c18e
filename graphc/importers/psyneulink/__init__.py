"""Models from PsyNeuLink, and their weights back. PsyNeuLink is imported only by these calls."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from graphc.composition import Composition
from graphc.errors import MissingExtraError

__all__ = ["from_psyneulink", "to_psyneulink"]


def from_psyneulink(
    comp: Any,
    *,
    termination_processing: Mapping[Any, Any] | None = None,
    parameters: str | Iterable[str] = (),
) -> tuple[Composition, dict[str, Any]]:
    """A PsyNeuLink `Composition` as `(net, options)`. `net.run` gives what `comp.run` would.

    An example is a trial, and what lasts between trials is state, starting from where `comp`
    stands. `net` is in float64. Its inputs and nodes have the mechanisms' names, as `name:index`
    where a mechanism has several ports, and its weights have the projections'.

    `termination_processing` is that of `comp.run`. `parameters` names numbers as
    `"<mechanism>.<parameter>"`, and each becomes a trainable weight of that name.

    For an `AutodiffComposition`, `net.learn(inputs, targets, **options)` learns as it would; a
    warning names each component that PsyNeuLink itself trains by another formula than it runs. For
    others `options` is empty. What cannot be carried over is refused, with one `InputError` that
    lists it all.
    """
    _require_psyneulink()
    from graphc.importers.psyneulink.importer import translate

    net, options, disagreements = translate(comp, termination_processing, parameters)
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
