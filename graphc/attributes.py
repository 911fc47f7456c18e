"""Refuses to set an attribute that nothing would read."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any, ClassVar

from graphc.errors import InputError


class SettingError(InputError, AttributeError):
    """An attribute was set that has no effect."""


def is_graphcs(kind: type) -> bool:
    """False for a user's subclass, which may read attributes of its own."""
    return kind.__module__.partition(".")[0] == "graphc"


class Strict:
    """A base for objects that users hold, on which a misspelt assignment would pass unnoticed.

    Private names and properties with a setter may be set. So may a new name on a user's subclass.
    """

    _remedies: ClassVar[Mapping[str, str]] = {}
    """What to do instead, by the name that a user might try to set."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or self._can_set(name)):
            raise SettingError(
                f"setting `{name}` on this {type(self).__name__} would have no effect. "
                + self._remedy(name)
            )
        object.__setattr__(self, name, value)

    def _can_set(self, name: str) -> bool:
        known = getattr(type(self), name, None)
        if isinstance(known, property):
            return known.fset is not None
        return not is_graphcs(type(self))

    def _remedy(self, name: str) -> str:
        settable = [x for x in dir(self) if not x.startswith("_") and self._can_set(x)]
        for close in difflib.get_close_matches(name, [*self._remedies, *settable], 1):
            return self._remedies.get(close, f"Did you mean `{close}`?")
        listed = ", ".join(f"`{x}`" for x in settable)
        choices = f"You can set {listed}." if settable else "It is only for reading."
        return f"{choices} Keep values of your own in a variable."
