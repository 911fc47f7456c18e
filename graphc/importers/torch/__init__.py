"""`gx.from_torch`: a composition from a module, through `torch.export`.

An import has four steps. `screening` calls the module, and refuses what a trace would leave out.
`capture` traces it. `translation` replays the trace with graphc's ops, and refuses any that has no
rule. `comparison` then checks the result against the module.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from graphc.composition import Composition
from graphc.errors import InputError
from graphc.importers.torch.blame import blaming, line_of_forward
from graphc.importers.torch.capture import capture, example_inputs
from graphc.importers.torch.comparison import compare
from graphc.importers.torch.original import borrowed
from graphc.importers.torch.screening import screen
from graphc.importers.torch.translation import translate

__all__ = ["from_torch"]


def from_torch(module: nn.Module, example_batch: Mapping[str, Any] | Tensor) -> Composition:
    """A composition that computes what `module` does, with a copy of its weights.

    It is checked against the module, in values and gradients. What cannot be carried over is a
    `TraceError`. The module is called several times, and then left as it was.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"`from_torch` takes a torch.nn.Module, not a {type(module).__name__}.")
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` wrapped
    inputs = example_inputs(module, example_batch)
    device = next(iter(inputs.values())).device
    with blaming(line_of_forward(module)), borrowed(module, device) as original:
        screen(original, inputs)
        trace = capture(original, inputs)
        build = partial(translate, trace, original, inputs)
        net = build(fixes_noise=False)
        compare(build(fixes_noise=True) if net._model.draws else net, original, inputs, trace)
    return net
