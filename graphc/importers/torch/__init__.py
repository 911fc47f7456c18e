"""`gx.from_torch`: a composition from a module, through `torch.export`.

An import has four steps. `screening` calls the module, and refuses what a trace would leave out.
`capture` traces it. `translation` replays the trace with graphc's ops, and refuses any that has no
rule. `comparison` then checks the result against the module. With ragged inputs, `validity` uses
that to find the lengths at which the result is right.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from graphc.composition import Composition
from graphc.errors import InputError
from graphc.importers.torch.batch import Batch, BatchAxes
from graphc.importers.torch.blame import blaming, line_of_forward
from graphc.importers.torch.capture import Trace, capture
from graphc.importers.torch.comparison import Comparison
from graphc.importers.torch.original import Original, borrowed
from graphc.importers.torch.screening import screen
from graphc.importers.torch.translation import translate
from graphc.importers.torch.validity import length_limits

__all__ = ["from_torch"]


def from_torch(
    module: nn.Module,
    example_batch: Mapping[str, Any] | Tensor | list[Tensor],
    *,
    batch_axis: BatchAxes = 0,
) -> Composition:
    """A composition that computes what `module` does, with a copy of its weights.

    `example_batch` has the arguments of `forward` by name. A list of tensors, or a nested tensor,
    makes an input whose first axis is ragged, and the module then needs to be right only on a
    batch of one. What is no tensor is passed on as a constant. `batch_axis` is where the module
    has its examples, or None if it takes one alone; a dict gives that by input or result.

    The composition is checked against the module, in values and gradients. What cannot be carried
    over is a `TraceError`. The module is called several times, and then left as it was.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"`from_torch` takes a torch.nn.Module, not a {type(module).__name__}.")
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` wrapped
    batch = Batch(module, example_batch, batch_axis)
    with blaming(line_of_forward(module)), borrowed(module, batch) as original:
        trace = _trace(original)
        build = partial(translate, trace, original)
        translation = build(fixes_noise=False)
        net = translation.net
        comparison = Comparison(
            build(fixes_noise=True) if net._model.draws else translation, original, trace
        )
        if not batch.lengths:
            comparison.require_same()
        elif limits := length_limits(trace, original, comparison):
            net = build(fixes_noise=False, limits=limits).net
    return net


def _trace(original: Original) -> Trace:
    """On the briefest inputs on which the module runs, and branches as it does on the user's."""
    held = {size for tensor in original.caches() for size in tensor.shape}
    *briefer, own = original.sampler.sizes_to_trace(avoided=held)
    for sizes in briefer:
        if original.runs(inputs := original.sampler.plain(sizes)):
            screen(original, inputs)
            if (trace := capture(original, sizes)).guards.branch_alike(own):
                return trace
    screen(original, original.sampler.plain(own))
    return capture(original, own)
