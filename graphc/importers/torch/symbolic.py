"""Keeps a size symbolic through `len`, `int`, `float`, `math` and NumPy, which give plain numbers.

While a module is traced, the globals of its own code get stand-ins under those names.
"""

from __future__ import annotations

import builtins
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch

from graphc.importers.torch.blame import is_library

_SYMBOLIC = torch.SymInt | torch.SymFloat
_FUNCTIONS = ("sqrt", "exp", "log", "log2", "log10", "log1p")


class _Conversion(type):
    """The type of a stand-in for `int` or `float`, which also passes for that type."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], _SYMBOLIC):
            return (torch.sym_int if cls.__base__ is int else torch.sym_float)(args[0])  # type: ignore[no-untyped-call]
        return cls.__bases__[0](*args, **options)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, cls.__bases__[0])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.dim() else len(x)


def _following(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Export keeps a square root symbolic. Any other function gives a tensor with no axes."""

    def function(x: Any, *rest: Any, **options: Any) -> Any:
        if rest or options or not isinstance(x, _SYMBOLIC):
            return plain(x, *rest, **options)
        if plain.__name__ == "sqrt":
            return torch.sym_sqrt(x)
        return getattr(torch.scalar_tensor(cast(float, x), dtype=torch.float64), plain.__name__)()

    return function


def _library(module: ModuleType) -> dict[int, Any]:
    """Stand-ins for `math` or `numpy`, and for those of its functions that may be given a size."""
    stand_in = ModuleType(module.__name__)
    functions = {name: _following(getattr(module, name)) for name in _FUNCTIONS}
    vars(stand_in).update(functions, __getattr__=partial(getattr, module))
    return {id(module): stand_in} | {id(getattr(module, k)): x for k, x in functions.items()}


_STAND_INS: dict[int, Any] = {
    id(len): _length,
    **_library(math),
    **_library(np),
}
"""By the identity of what they stand for."""
_CONVERSIONS = {id(x): _Conversion(x.__name__, (x,), {"dtype": np.dtype(x)}) for x in (int, float)}
"""They are the last resort, since torch does not take one for a dtype."""


class Numbers:
    """Stand-ins are given out only once a trace has failed without them."""

    def __init__(self) -> None:
        self._seen: dict[int, dict[str, Any]] = {}
        self._scopes: list[dict[str, Any]] = []
        self.converts = False
        """Whether `int` and `float` have stand-ins too."""

    def note_callers(self) -> None:
        """Remember the globals of the user's functions that are running."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if (name := frame.f_globals.get("__name__")) == f"{__package__}.capture":
                break  # it calls the module
            if not is_library(name):
                self._seen[id(frame.f_globals)] = frame.f_globals

    def widen(self) -> bool:
        """Give out more stand-ins for the next trace. False if none are left to give."""
        if len(self._seen) > len(self._scopes):
            self._scopes = [*self._seen.values()]
            return True
        is_wider, self.converts = bool(self._scopes) and not self.converts, True
        return is_wider

    @contextmanager
    def kept_symbolic(self) -> Iterator[None]:
        stand_ins = _STAND_INS | _CONVERSIONS if self.converts else _STAND_INS
        replaced = [
            (scope, name, name in scope, x)
            for scope in self._scopes
            for name, x in (vars(builtins) | scope).items()
            if id(x) in stand_ins
        ]
        try:
            for scope, name, _, x in replaced:
                scope[name] = stand_ins[id(x)]
            yield
        finally:
            for scope, name, was_there, x in replaced:
                scope[name] = x
                if not was_there:
                    del scope[name]
