"""A stand-in for Python state, which shows whether a module's results could depend on that."""

from __future__ import annotations

from typing import Any, NoReturn, Self

from graphc.errors import TraceError
from graphc.importers.torch.blame import current_line


def changing_state(name: str, line: str = "") -> TraceError:
    return TraceError(
        f"{line}the module reads `{name}`, which it changes from call to call, and a trace would "
        "keep one value for ever. Pass it as an input, or keep it in `net.state` and change it "
        "with `net.update`."
    )


def stand_in(name: str, value: object) -> object:
    return _ListStandIn([StandIn(name)]) if isinstance(value, list) else StandIn(name)


class StandIn:
    """It can be counted up, appended to and overwritten, as a log is. Any other use raises."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def refuse(self, *_: object) -> NoReturn:
        raise changing_state(vars(self)["_name"], current_line())

    def _absorb(self, *args: object, **kwargs: object) -> Self:
        return self

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def _ignore(self, *args: object, **kwargs: object) -> None:
        """Returns None as a container would, since a hook may return what this does."""

    append = appendleft = clear = extend = update = _ignore
    __call__ = __getitem__ = __setitem__ = _absorb
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _absorb
    __bool__ = __len__ = __iter__ = __next__ = __index__ = __float__ = refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __pow__ = __rtruediv__ = refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [x for items in given if isinstance(items, list | tuple) for x in items]
        found = next(x for x in given if isinstance(x, cls))
        is_sum = getattr(func, "__name__", "").strip("_") in ("add", "mul", "sub")
        return found if is_sum else found.refuse()


class _ListStandIn(list[Any]):
    """Its first item stands for all that earlier calls added. Later items may be read back."""

    def _past(self) -> StandIn | None:
        first = next(iter(self), None)
        return first if isinstance(first, StandIn) else None

    def __len__(self) -> int:
        past = self._past()
        return super().__len__() if past is None else past.refuse()

    def __getitem__(self, index: Any) -> Any:
        start = index.start or 0 if isinstance(index, slice) else index
        is_recent = -super().__len__() < start < 0
        return super().__getitem__(index) if is_recent or self._past() is None else self._past()
