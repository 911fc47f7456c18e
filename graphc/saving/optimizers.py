"""Optimizers to and from JSON. A file holds no code, so it only names a user's class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from graphc import schedules
from graphc.errors import InputError
from graphc.ir.node import Array
from graphc.learning.optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from graphc.learning.optimizers.base import RESERVED
from graphc.learning.optimizers.state import OptimizerState
from graphc.model import Model

_KINDS: dict[str, Any] = {x.__name__: x for x in (SGD, Adam, AdamW, RMSprop, Adagrad)}
_CONTAINERS: dict[str, Any] = {x.__name__: x for x in (tuple, list, dict)}


class Undefined(Optimizer):
    """Keeps what was saved of an optimizer whose class this process lacks."""

    _class: tuple[str, str]

    def update(self, weight: Any, gradient: Any, state: Any, lr: Any) -> NoReturn:
        raise InputError(
            f"this was saved with the optimizer `{'.'.join(self._class)}`, and a file holds no "
            "code. Define or import that class before `gx.load`, or pass another `optimizer`."
        )


Undefined._is_users = True


def describe(
    optimizer: Optimizer, steps: Mapping[str, int], apart: list[Optimizer] | None = None
) -> dict[str, Any]:
    """For a pickle, an optimizer that has a user's code is put `apart`, and only counted here."""
    arguments = optimizer._arguments()
    rates = [arguments["lr"], *arguments["rates"].values()]
    if apart is not None and (optimizer._is_users or any(map(_has_code, rates))):
        apart.append(optimizer)
        return {"kind": "pickled", "number": len(apart) - 1, "steps": steps}
    common = {
        "lr": _rate("lr", arguments.pop("lr")),
        "rates": {key: _rate(f"rates[{key!r}]", x) for key, x in arguments.pop("rates").items()},
    }
    if not optimizer._is_users:
        kind = next(cls.__name__ for cls in type(optimizer).__mro__ if cls in _KINDS.values())
        return {"kind": kind, "arguments": common | arguments, "steps": steps}
    own = type(optimizer).__module__, type(optimizer).__qualname__
    return {
        "kind": "custom",
        "class": arguments.pop("_class") if isinstance(optimizer, Undefined) else own,
        "arguments": common,
        "attributes": {name: _attribute(name, x) for name, x in arguments.items()},
        "steps": steps,
    }


def _has_code(rate: Any) -> bool:
    return any(map(_has_code, rate[1])) if type(rate) is schedules.Schedule else callable(rate)


def _rate(name: str, rate: Any) -> Any:
    if isinstance(rate, schedules.Schedule):
        return [rate.kind, *(_rate(name, x) for x in rate.arguments)]
    if callable(rate):
        raise InputError(
            f"the optimizer's `{name}` is a function of your own, and a file holds no code. Use "
            "`gx.schedules`; or set it to a number before saving, and back after loading."
        )
    return rate


def _attribute(name: str, x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf":
        return ["array", x.dtype.name, x.tolist()] if x.ndim else x.item()
    if type(x) in _CONTAINERS.values():
        parts = x.items() if type(x) is dict else x
        return [type(x).__name__, *(_attribute(name, part) for part in parts)]
    if x is None or type(x) in (bool, int, float, str):
        return x
    raise InputError(
        f"the optimizer's attribute `{name}` holds {x!r}. A file takes numbers, arrays and text, "
        "and tuples, lists and dicts of them. Keep other things on the class, or use `pickle`."
    )


def decode(
    description: Mapping[str, Any],
    moments: Mapping[str, Array],
    model: Model,
    apart: Sequence[Optimizer] = (),
) -> OptimizerState:
    """Undo `describe`. Raises `InputError` unless the parts fit each other and `model`."""
    try:
        optimizer, steps = _optimizer(description, apart), description["steps"]
        for name, count in steps.items():
            if type(count) is not int or not 0 <= count < 2**62 or name not in model.variables:
                raise ValueError(f"{name!r} has taken {count!r} steps")
        for key, array in moments.items():
            moment, name = key.split(":", 1)
            weight = model.variables[name].array
            fits = optimizer._is_traced or (array.shape, array.dtype) == (
                weight.shape,
                weight.dtype,
            )
            if not (fits and name in steps and optimizer._may_have(moment)):
                raise ValueError(f"{key!r} does not fit its parameter")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the optimizer's saved state is damaged: {error!r}.") from error
    return OptimizerState(optimizer, steps, moments)


def _optimizer(description: Mapping[str, Any], apart: Sequence[Optimizer]) -> Optimizer:
    if description["kind"] == "pickled":
        return apart[int(description["number"])]
    arguments = dict(description["arguments"])
    arguments["lr"] = _read_rate(arguments["lr"])
    arguments["rates"] = {key: _read_rate(x) for key, x in arguments["rates"].items()}
    if description["kind"] != "custom":
        built_in: Optimizer = _KINDS[description["kind"]](**arguments)
        return built_in
    module, name = map(str, description["class"])
    named = [x for x in _subclasses(Optimizer) if x.__qualname__ == name and x._is_users]
    kind = max(named[::-1], key=lambda x: x.__module__ == module, default=Undefined)
    optimizer = object.__new__(kind)
    Optimizer.__init__(optimizer, **arguments)
    attributes = {key: _read_attribute(x) for key, x in description["attributes"].items()}
    if not RESERVED.isdisjoint(attributes):
        raise ValueError("an attribute has a reserved name")
    vars(optimizer).update(attributes, **({"_class": (module, name)} if kind is Undefined else {}))
    return optimizer


def _subclasses(base: type[Optimizer]) -> Iterator[type[Optimizer]]:
    """Those that have been defined, earlier ones first."""
    for kind in base.__subclasses__():
        yield from (kind, *_subclasses(kind))


def _read_rate(x: Any) -> Any:
    return schedules.BY_NAME[x[0]](*map(_read_rate, x[1:])) if type(x) is list else x


def _read_attribute(x: Any) -> Any:
    if type(x) is not list:
        return x
    kind, *parts = x
    if kind == "array":
        return np.array(parts[1], parts[0])
    return _CONTAINERS[kind](map(_read_attribute, parts))
