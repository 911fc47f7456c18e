"""A stand-in for Python state, which shows whether a module's results could depend on that."""

from __future__ import annotations

from typing import Any, NoReturn, Self

from graphc.errors import TraceError
from graphc.torch.importer.blame import current_line


def changing_state(name: str, line: str = "") -> TraceError:
    return TraceError(
        f"{line}the module reads `{name}`, which it changes from call to call, and a trace would "
        "keep one value for ever. Pass it as an input, or keep it in `net.state` and change it "
        "with `net.update`."
    )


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

    __call__ = __getitem__ = __setitem__ = _absorb
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _absorb
    __bool__ = __len__ = __iter__ = __next__ = __index__ = __float__ = refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __pow__ = __rtruediv__ = refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [x for items in given if isinstance(items, list | tuple) for x in items]
        stand_in = next(x for x in given if isinstance(x, cls))
        is_sum = getattr(func, "__name__", "").strip("_") in ("add", "mul", "sub")
        return stand_in if is_sum else stand_in.refuse()
