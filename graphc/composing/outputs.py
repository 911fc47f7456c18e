"""The list behind `net.outputs`, which takes effect also when it is edited in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.composing.builder import Builder


def _editing(name: str) -> Callable[..., Any]:
    def method(self: Outputs, *args: Any, **kwargs: Any) -> Any:
        edited = list(self)
        result = getattr(edited, name)(*args, **kwargs)
        self._builder.choose_outputs(edited)
        list.__init__(self, self._builder.outputs)
        return self if result is edited else result

    return method


class Outputs(list[str]):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder.outputs)
        self._builder = builder
        self._revision = builder.model.revision

    def __reduce__(self) -> tuple[type[list[str]], tuple[list[str]]]:
        return list, (list(self),)

    append = _editing("append")
    clear = _editing("clear")
    extend = _editing("extend")
    insert = _editing("insert")
    pop = _editing("pop")
    remove = _editing("remove")
    reverse = _editing("reverse")
    sort = _editing("sort")
    __delitem__ = _editing("__delitem__")
    __iadd__ = _editing("__iadd__")
    __setitem__ = _editing("__setitem__")
