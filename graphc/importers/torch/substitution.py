"""Replaces the calls that export would trace badly, for as long as it traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from graphc.importers.torch import recurrent

_SUBSTITUTES: dict[Any, Callable[..., Any]] = {**recurrent.SUBSTITUTES}


class Substitution(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _SUBSTITUTES.get(func, func)(*args, **kwargs or {})
