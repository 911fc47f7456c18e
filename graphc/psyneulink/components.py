"""Reading the parameters of PsyNeuLink's components, and refusing those that have no equal here."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import psyneulink as pnl

from graphc.errors import InputError
from graphc.ir.node import Array

Component: TypeAlias = Any
"""A composition, mechanism, port, projection or function. PsyNeuLink ships no types."""


def refusal(component: Component, reason: str) -> InputError:
    return InputError(f"Cannot import the {type(component).__name__} {component.name!r}: {reason}.")


class Settings:
    """Parameters as one composition sees them.

    PsyNeuLink keeps a value for each context. A composition's own starts as a copy of the default
    one when it first runs.
    """

    def __init__(self, comp: Component) -> None:
        self._own = pnl.Context(execution_id=comp.default_execution_id)
        self._default = pnl.Context(execution_id=None)

    def context(self, component: Component, name: str) -> Any:
        has_own = getattr(component.parameters, name)._has_value(self._own)
        return self._own if has_own else self._default

    def get(self, component: Component, name: str) -> Any:
        return getattr(component.parameters, name).get(self.context(component, name))

    def set(self, component: Component, name: str, value: Array) -> None:
        """The default is set too, as by PsyNeuLink's own `load`: `matrix.base` may show either."""
        for context in (self._default, self._own):
            getattr(component.parameters, name).set(value.copy(), context, override=True)

    def require(self, owner: Component, part: Component, /, **expected: Any) -> None:
        """Refuse `owner` unless these parameters of `part`, or of itself, are as expected."""
        for name, wanted in expected.items():
            value = self.get(part, name)
            if not np.all(np.asarray(value, object) == wanted):
                whose = "its" if part is owner else f"its {type(part).__name__}'s"
                raise refusal(owner, f"{whose} `{name}` is {value}, and only {wanted} is supported")
