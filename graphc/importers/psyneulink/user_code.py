"""Traces users' Python functions and conditions.

They run on `Traced` arrays, once for each way through their `if`s. What they read of PsyNeuLink's
components comes from the simulation, since the components themselves stand still.
"""

from __future__ import annotations

import functools
import math
import pickle
import random
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

import numpy as np
import psyneulink as pnl

from graphc.importers.psyneulink.components import Component, Unsupported
from graphc.importers.psyneulink.simulation import Simulation, Times
from graphc.importers.psyneulink.slots import LIFE, SCALES, Executions, Previous
from graphc.importers.psyneulink.traced import (
    ASSUMED,
    Signal,
    Traced,
    Undecided,
    array,
    copied,
    is_identical,
    node_of,
)
from graphc.ir.node import Node

_MOST_BRANCHES = 64


def trace(sim: Simulation, function: Any, call: Callable[[Any], Any]) -> Signal:
    """What `call(function)` gives. It should hand `function` only copies of arrays."""
    name = f"`{getattr(function, '__name__', type(function).__name__)}`"
    stand_in = _with_stand_ins(function)
    before = _fingerprint(stand_in)
    try:
        with _live_parameters(sim):
            first, second = (_all_paths(lambda: call(stand_in), {}, []) for _ in range(2))
    except Exception as error:
        cause = error if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
        raise Unsupported(f"{name} cannot be traced: {str(cause).rstrip('. ')}") from None
    if not is_identical(first, second) or _fingerprint(stand_in) != before:
        raise Unsupported(
            f"{name} draws random numbers or keeps a state in Python. "
            "Use PsyNeuLink's distributions and integrators for those"
        )
    return first


def given(x: Any) -> Any:
    """An argument as a user's function gets it: free to be changed in place."""
    return copied(x) if isinstance(x, Traced) else x.copy() if isinstance(x, np.ndarray) else x


def _all_paths(call: Callable[[], Any], assumed: dict[Node, bool], forks: list[Any]) -> Signal:
    token = ASSUMED.set(assumed)
    try:
        return array(call())
    except Undecided as undecided:
        condition = undecided.condition
    finally:
        ASSUMED.reset(token)
    forks.append(condition)
    if len(forks) > _MOST_BRANCHES:
        raise Unsupported(f"it branches on data more than {_MOST_BRANCHES} times; use `np.where`")
    a, b = (_all_paths(call, assumed | {node_of(condition): x}, forks) for x in (True, False))
    return np.where(condition, a, b.reshape(a.shape) if a.size == b.size else b)


# Python's and NumPy's functions that do not ask their arguments what to do get stand-ins.


def _holds_traced(x: Any) -> bool:
    return isinstance(x, Traced) or (isinstance(x, list | tuple) and any(map(_holds_traced, x)))


def _or_else(plain: Any, traced: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kw: (traced if _holds_traced(args) else plain)(*args, **kw)


def _extreme(ufunc: np.ufunc) -> Callable[..., Signal]:
    def extreme(*args: Any) -> Signal:
        items = list(args[0] if len(args) == 1 else args)
        return functools.reduce(ufunc, [array(x) for x in items])

    return extreme


class _Number:
    """`float` or `int`, which must still serve as a dtype and in `isinstance`."""

    def __init__(self, kind: type) -> None:
        self._kind, self.dtype = kind, np.dtype(kind)

    def __call__(self, *args: Any) -> Any:
        return _or_else(self._kind, lambda x: x.item().astype(self._kind))(*args)

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, self._kind)


def _is_instance(x: Any, kinds: Any) -> bool:
    return isinstance(np.zeros(x.shape)[()] if isinstance(x, Traced) else x, kinds)


def _from_math(function: Any) -> Any:
    ufunc = getattr(np, {"pow": "power"}.get(function.__name__, function.__name__), None)
    if not isinstance(ufunc, np.ufunc):
        return function
    return _or_else(function, lambda *args: ufunc(*(array(x).item() for x in args)))


def _from_numpy(function: Any) -> Any:
    if function in (np.zeros, np.ones, np.full, np.zeros_like, np.ones_like):
        return lambda *args, **options: copied(array(function(*args, **options)))
    if function in (np.array, np.asarray):
        return _or_else(function, lambda x, dtype=float: copied(array(x)).astype(dtype))

    def on_arrays(*args: Any, **options: Any) -> Any:
        return function(*(array(x) if _holds_traced(x) else x for x in args), **options)

    return _or_else(function, on_arrays)


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _with_stand_ins(getattr(self._module, name))


_BUILTINS: dict[str, Any] = {
    "float": _Number(float),
    "int": _Number(int),
    "isinstance": _is_instance,
    "max": _or_else(max, _extreme(np.maximum)),
    "min": _or_else(min, _extreme(np.minimum)),
}


def _with_stand_ins(x: Any, copies: dict[Any, Any] | None = None) -> Any:
    """A function is copied, so that the names that it uses mean their stand-ins."""
    if x is np or x is math:
        return _Module(x)
    if not callable(x) or isinstance(x, type | np.ufunc):
        return x
    package = _package(x)
    if package in ("numpy", "math") and not hasattr(getattr(x, "__self__", None), "seed"):
        return _from_numpy(x) if package == "numpy" else _from_math(x)
    if package == "builtins":
        return _BUILTINS.get(x.__name__, x)
    if not isinstance(x, types.FunctionType):
        return x
    copies = {} if copies is None else copies
    if x not in copies:
        names = _BUILTINS | x.__globals__
        copy = types.FunctionType(x.__code__, names, x.__name__, x.__defaults__, x.__closure__)
        copy.__kwdefaults__, copies[x] = x.__kwdefaults__, copy
        for name in _names(x.__code__) & x.__globals__.keys():
            is_own = getattr(names[name], "__globals__", x.__globals__) is x.__globals__
            names[name] = _with_stand_ins(names[name], copies) if is_own else names[name]
    return copies[x]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


_DATA = int, float, np.ndarray, np.random.Generator, np.random.RandomState, random.Random
_LIBRARIES = "graph_scheduler graphc numpy psyneulink scipy torch"


def _fingerprint(function: Any) -> list[Any]:
    """The data that a function could change, and the positions of the global generators."""
    found: list[Any] = [random.getstate(), pickle.dumps(np.random.get_state())]
    pending, seen = [function], set()
    for x in pending:
        if isinstance(x, _DATA) and getattr(x, "dtype", None) != np.dtype(object):
            found.append(pickle.dumps(x))
        elif id(x) not in seen:
            seen.add(id(x))
            pending += (reached := _reached(x))
            found.append(len(reached))
    return found


def _reached(x: Any) -> list[Any]:
    """What a container, or a user's function or object, holds or names."""
    if isinstance(x, list | tuple | set | dict | deque):
        return list(x.values() if isinstance(x, dict) else x)
    if _package(x) in _LIBRARIES.split() or isinstance(x, type | types.ModuleType):
        return []
    if isinstance(x, types.MethodType):
        return [x.__self__, x.__func__]
    attributes = list(getattr(x, "__dict__", {}).values())
    if not isinstance(x, types.FunctionType):
        return attributes
    named = [x.__globals__[name] for name in sorted(_names(x.__code__) & x.__globals__.keys())]
    return [*attributes, *named, x.__defaults__, *(c.cell_contents for c in x.__closure__ or ())]


def _package(x: Any) -> str:
    return str(getattr(x, "__module__", None)).partition(".")[0]


# While a user's code runs, PsyNeuLink's accessors answer from the simulation.

_SIMULATION: ContextVar[Simulation | None] = ContextVar("simulation", default=None)
_PATCHING = threading.RLock()


def _parameter(sim: Simulation, parameter: Component, *args: Any, **options: Any) -> Any:
    return given(sim.lookup(parameter._owner._owner, parameter.name))


def _previous(sim: Simulation, parameter: Component, context: Any = None, **options: Any) -> Any:
    owner, is_latest = parameter._owner._owner, set(options) <= {"fallback_value"}
    if not (is_latest and parameter.name == "value" and isinstance(owner, pnl.Mechanism)):
        raise Unsupported("of a history, only a mechanism's previous `value` can be read")
    is_reset = type(owner.reset_stateful_function_when) is not pnl.Never
    if is_reset and isinstance(owner.function, pnl.StatefulFunction):
        raise Unsupported(f"a reset makes PsyNeuLink lose the previous value of {owner.name!r}")
    return given(sim.get(Previous(owner)))


def _clock(sim: Simulation, scheduler: Component, *args: Any, **options: Any) -> Any:
    def total(scale: Component, within: Component) -> Signal:
        return sim.elapsed(scheduler.composition, scale, within)

    time = Times(lambda scale: total(scale, SCALES[SCALES.index(scale) + 1]))
    return types.SimpleNamespace(time=time, simple_time=time, get_total_times_relative=total)


def _log(sim: Simulation, log: Component) -> Any:
    """The log of a value that is recorded once for each execution. Only its length can be read."""
    owner, execution = log.owner, sim.settings.own.execution_id
    if not (
        isinstance(owner, pnl.TransferMechanism)
        and owner.parameters.value.log_condition == pnl.LogCondition.EXECUTION
        and sim.base(owner, "termination_threshold") is None
        and type(owner.reset_stateful_function_when) is pnl.Never
    ):
        raise Unsupported(f"it reads the log of {owner.name!r}")
    logged = len(log.nparray_dictionary().get(execution, {}).get("value", ()))
    count = Executions(owner, LIFE)
    rows = sim.get(count) + (logged - count.first(sim.settings))
    return {execution: {"value": types.SimpleNamespace(shape=(rows, *owner.defaults.value.shape))}}


def _refusal(reason: str) -> Callable[..., Any]:
    def refuse(*args: Any, **options: Any) -> Any:
        raise Unsupported(reason)

    return refuse


def _diverted(original: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    """Other threads, and the simulation itself, still get the original."""

    def method(*args: Any, **options: Any) -> Any:
        if (sim := _SIMULATION.get()) is None:
            return original(*args, **options)
        token = _SIMULATION.set(None)
        try:
            return answer(sim, *args, **options)
        finally:
            _SIMULATION.reset(token)

    return method


_METHODS: dict[tuple[type, str], Callable[..., Any]] = {
    (pnl.Parameter, "get"): _parameter,
    (pnl.Parameter, "_get"): _parameter,
    (pnl.Parameter, "get_previous"): _previous,
    (pnl.Parameter, "_set_value"): _refusal("it sets a parameter, or executes a component"),
    (pnl.Scheduler, "get_clock"): _clock,
    (pnl.Log, "nparray_dictionary"): _log,
}
_HIDDEN = {
    pnl.Scheduler: "clocks counts_total counts_useable execution_list",
    pnl.Parameter: "history log values",
}
"""Attributes that running changes, and that would be read as they stand."""


def _hidden(name: str) -> property:
    read = _diverted(lambda x: vars(x).get(name), _refusal(f"it reads PsyNeuLink's `{name}`"))
    return property(read, lambda x, value: vars(x).update({name: value}))


@contextmanager
def _live_parameters(sim: Simulation) -> Iterator[None]:
    with _PATCHING, ExitStack() as stack:
        for (kind, name), answer in _METHODS.items():
            stack.enter_context(
                mock.patch.object(kind, name, _diverted(getattr(kind, name), answer))
            )
        for kind, names in _HIDDEN.items():
            for name in names.split():
                stack.enter_context(mock.patch.object(kind, name, _hidden(name), create=True))
        stack.callback(_SIMULATION.reset, _SIMULATION.set(sim))
        yield
