"""`gx.each`, which marks what differs between the members of a population."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from graphc.errors import InputError


class Each:
    """One value for each member: what `gx.each` returns. Numbers can be scaled."""

    __array_ufunc__ = None  # so that a NumPy number leaves its product with this to `__rmul__`

    def __init__(self, values: Any) -> None:
        self.values = values

    def __repr__(self) -> str:
        return f"each({len(self.values)} values)"

    def __mul__(self, factor: Any) -> Each:
        if callable(factor):  # a schedule scales itself
            return NotImplemented
        return Each(np.multiply(self.values, map_each(factor, lambda x: x.values)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Each:
        return Each(np.divide(self.values, map_each(divisor, lambda x: x.values)))

    def checked(self, check: Callable[[Any], Any]) -> list[Any]:
        """What `check` returns for each member's value. An `InputError` names the member.

        An element of an array or a tensor is given as a Python number.
        """
        found = []
        for member, value in enumerate(self.values):
            with blaming(member):
                found.append(check(value.item() if getattr(value, "ndim", 1) == 0 else value))
        return found

    def require_size(self, members: int, what: str) -> None:
        """Raise unless there is one value for each of that many members. `what` names this."""
        count = len(self.values)
        if count != members:
            odd = f"member {count} has none" if count < members else f"there is no member {members}"
            raise InputError(
                f"`gx.each` has {count} values for {what}, but the population has {members} "
                f"members, so {odd}. Give one value for each member."
            )


def each(values: Iterable[Any]) -> Each:
    """One value for each member of a population, in a list or along axis 0 of an array.

    It can stand for inputs, targets or validation data, whole or by name, and for any number or
    schedule of an optimizer. What is not marked is shared by all members.
    """
    is_unordered = isinstance(values, str | bytes | Mapping | Set) or hasattr(values, "columns")
    if is_unordered or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InputError(
            f"`gx.each` takes a list with one value for each member, not {type(values).__name__}. "
            "For data by name, mark each entry, as in `{'x': gx.each(xs)}`."
        )
    return Each(values if type(values) is np.ndarray else list(values))


def map_each(tree: Any, replace: Callable[[Each], Any]) -> Any:
    """A value, or dicts and tuples of them, with `replace(x)` for each `x` that is an `Each`."""
    if isinstance(tree, Each):
        return replace(tree)
    if isinstance(tree, Mapping):
        return {key: map_each(x, replace) for key, x in tree.items()}
    if not isinstance(tree, tuple):
        return tree
    return getattr(tree, "_make", tuple)(map_each(x, replace) for x in tree)  # it may be named


def marks_in(tree: Any) -> list[Each]:
    found: list[Each] = []
    if type(tree) is not float:
        map_each(tree, found.append)
    return found


def refuse_marks(options: Mapping[str, Any], *, but: Iterable[str] = ()) -> None:
    """Raise if an option is a `gx.each`, other than those named in `but`."""
    for name, option in options.items():
        if isinstance(option, Each) and name not in but:
            raise InputError(
                f"`{name}` is the same for all members. Only data and an optimizer's numbers can "
                "be `gx.each`. Make one call for each value, on a slice of the population."
            )


@contextlib.contextmanager
def blaming(member: int) -> Iterator[None]:
    """An `InputError` that arises inside names the member."""
    try:
        yield
    except InputError as error:
        raise InputError(f"in member {member}: {error}") from None
