"""Checks of plain arguments: names, counts and amounts."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Self, TypeAlias

from graphc.errors import InputError
from graphc.value import Value

Names: TypeAlias = str | Iterable[str] | None
# The built-in types come first, as asking an abstract class is slow.
_WHOLE, _REAL = (int, numbers.Integral), (float, int, numbers.Real)


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`."""
    names = list(known)
    close = difflib.get_close_matches(str(name), names, 1)
    listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"unknown {what} {name!r}.{hint} The choices are: {listed or 'none'}.")


class Choice(StrEnum):
    """An option that may be given as its string, in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(str(value).upper().replace("-", "_"))

    @classmethod
    def _parse(cls, value: Any, what: str) -> Self:
        try:
            return cls(value)
        except ValueError:
            raise unknown(what, value, [member.value for member in cls]) from None


def whole(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, _WHOLE) or int(value) < least:
        raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def checked_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, _WHOLE) or not 0 <= int(seed) < 2**64:
        raise InputError(f"`seed` is an int from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)


def amount(name: str, value: Any, below: float = math.inf, whose: str = "") -> float:
    if not isinstance(value, _REAL) or not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise InputError(
            f"`{name}`{whose} must be a number, at least 0 and {limit}, not {value!r}."
        )
    return float(value)


def within(name: str, value: Any, lowest: float, highest: float) -> float:
    if not isinstance(value, _REAL) or not lowest <= float(value) <= highest:
        raise InputError(f"`{name}` must be a number from {lowest} to {highest}, not {value!r}.")
    return float(value)


def as_names(names: Any) -> tuple[Any, ...]:
    """One name stands for a tuple of one. So does a value, which would iterate over its rows."""
    is_one = isinstance(names, (str, Value)) or not hasattr(names, "__iter__")
    return (names,) if is_one else tuple(names)
