"""Runs a quick program on the caller's own arrays, checked natively and never copied.

Python would take longer to check and copy one small example than the program takes to run it. Even
a call through ctypes would show, so the native code is made a built-in function.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from graphc.ir.node import Array
from graphc.ir.program import Borrow
from graphc.llvm.emit.builder import Function, Module, Value
from graphc.llvm.plan.machine import Target
from graphc.llvm.plan.memory import Word
from graphc.llvm.runtime import jit
from graphc.llvm.runtime.buffers import ArrayHeader, knows_headers

_Address = ctypes.c_void_p
_NewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, _Address, ctypes.py_object, _Address)
_TAKES_ONE_ARGUMENT = 0x8
_CONTIGUOUS_AND_ALIGNED = 0x101
_DECLINED = -1


class _Method(ctypes.Structure):
    """`PyMethodDef`, of Python's stable interface."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", _Address),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def _field(array: Value, name: str, kind: str = "i64") -> Value:
    return array.at(getattr(ArrayHeader, name).offset).load(kind)


class _Table(np.ndarray[Any, Any]):
    """Addresses: the fields of `_Fixed`, and then for each input its name, likeness and word."""

    kept_alive: object


class _Fixed(NamedTuple):
    dict_size: Any
    dict_item: Any
    to_bool: Any
    run: Any
    block: Any


def _read(table: Value) -> tuple[_Fixed, Value]:
    """The fixed part, and the number of inputs."""
    start, fixed = _field(table, "data", "ptr"), len(_Fixed._fields)
    count = (_field(table, "shape", "ptr").load("i64") - fixed) // 3
    return _Fixed(*(start.at(word, "ptr").load("ptr") for word in range(fixed))), count


def _inputs(table: Value, count: Value) -> Iterator[list[Value]]:
    start = _field(table, "data", "ptr").at(len(_Fixed._fields), "ptr")
    for i in table.fn.range(0, count):
        yield [start.at(3 * i + part, "ptr").load("ptr") for part in range(3)]


def _require(condition: Value) -> None:
    with condition.fn.when(~condition):
        condition.fn.leave(_DECLINED)


def _attempt(module: Module) -> str:
    fn = Function(module, ["ptr", "ptr"], "i64")
    table, example = fn.parameters
    fixed, count = _read(table)
    _require(fn.call(fixed.dict_size, [example], "i64").eq(count))
    for name, like, word in _inputs(table, count):
        array = fn.call(fixed.dict_item, [example, name], "ptr")
        _require(array.ne(Value(fn, "null", "ptr")))
        for field, kind in ("type", "i64"), ("dtype", "i64"), ("ndim", "i32"):
            _require(_field(array, field, kind).eq(_field(like, field, kind)))
        flags = _field(array, "flags", "i32")
        _require((flags & _CONTIGUOUS_AND_ALIGNED).eq(_CONTIGUOUS_AND_ALIGNED))
        for axis in fn.range(0, _field(like, "ndim", "i32").to("i64")):
            given, wanted = (_field(x, "shape", "ptr").at(axis, "i64") for x in (array, like))
            _require(given.load("i64").eq(wanted.load("i64")))
        word.store(_field(array, "data"))
    for setting, value in (Word.STEP, 0), (Word.STOP, 1):
        fixed.block.at(setting, "i64").store(fn.constant(value, "i64"))
    fn.leave(fn.call(fixed.run, [fixed.block], "i64"))
    return module.define(fn, "attempt")


def _module(target: Target) -> Module:
    """A method of the table, which takes the example."""
    module = Module(target)
    fn = Function(module, ["ptr", "ptr"], "ptr")
    fixed, count = _read(fn.parameters[0])
    status = fn.call(_attempt(module), fn.parameters, "i64")
    for _, like, word in _inputs(fn.parameters[0], count):
        word.store(_field(like, "data"))
    fn.leave(fn.call(fixed.to_bool, [status], "ptr"))
    module.define(fn, "borrow", export=True)
    return module


@cache
def _method() -> tuple[_Method, object]:
    library = jit.load(_module(jit.target()), ["borrow"])
    return _Method(b"borrow", library["borrow"], _TAKES_ONE_ARGUMENT), library


def borrower(run: int, block: int, inputs: Mapping[str, tuple[Array, int]]) -> Borrow | None:
    """For the code at `run` and the fixed block at `block`. It holds the GIL while it runs.

    Each input has an array that it must be like, and the address of the word that points at that.
    """
    if not knows_headers():
        return None
    python = ctypes.pythonapi
    names = "PyDict_Size", "PyDict_GetItem", "PyBool_FromLong"
    calls = (ctypes.cast(python[name], _Address).value for name in names)
    words = list(_Fixed._make([*calls, run, block]))
    for name, (like, word) in inputs.items():
        words += [id(name), id(like), word]
    table, (method, library) = np.array(words, np.uint64).view(_Table), _method()
    table.kept_alive = dict(inputs), method, library
    borrow: Borrow = _NewFunction(("PyCFunction_NewEx", python))(ctypes.byref(method), table, None)
    return borrow
