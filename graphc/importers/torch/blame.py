"""Tells the user's code from that of libraries, so that a refusal can give the user's line."""

from __future__ import annotations

import inspect
import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from types import FrameType
from typing import Any

from torch import fx, nn
from torch.fx.traceback import annotate

from graphc.errors import TraceError

_LIBRARIES = {*sys.stdlib_module_names, "graphc", "numpy", "sympy", "torch"} - {"builtins"}
_LINE = re.compile(r"\A[^:\n]+:\d+: ")
PYTHON_NUMBER = (
    "the module turns a tensor's values into a Python number, or into the bound of a loop or a "
    "size, and a trace cannot follow that. Keep it a tensor, or write that part with `gx.cond` "
    "or `gx.while_loop`."
)


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _line(path: str, number: int) -> str:
    return f"{os.path.basename(path)}:{number}: "


def _first_of_the_user(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, number in frames:
        path, module = frame.f_code.co_filename, frame.f_globals.get("__name__")
        is_generated = "eval_with_key" in path or (module, path) == (None, "<string>")
        if not is_library(module) and not is_generated:
            return _line(path, number)
    return ""


def current_line() -> str:
    """The innermost line of the user's that is running, as `model.py:14: `."""
    return _first_of_the_user(traceback.walk_stack(inspect.currentframe()))


def line_that_raised(error: Exception) -> str:
    return _first_of_the_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def line_that_causes(has_happened: Callable[[], bool], call: Callable[[], object]) -> str:
    """Steps through a call, for something that leaves no other trace of where it happens."""
    line = ""

    def step(frame: FrameType, *_: object) -> Any:
        nonlocal line
        if not is_library(frame.f_globals.get("__name__")) and not has_happened():
            line = _line(frame.f_code.co_filename, frame.f_lineno)
            return step
        return None

    debugger = sys.gettrace()
    sys.settrace(step)
    try:
        call()
    finally:
        sys.settrace(debugger)
    return line


def noting_the_line() -> AbstractContextManager[None]:
    """The ops that are traced meanwhile keep the current line. Torch's own note skips helpers."""
    return annotate({"line": current_line()})


def line_of(node: fx.Node) -> str:
    """The user's line that an op of a trace comes from, or "" if it comes from none."""
    return str(node.meta.get("custom", {}).get("line", ""))


def line_of_forward(module: nn.Module) -> str:
    """Where `forward` is defined, or the current line if the module is one of torch's."""
    forward = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(forward) or is_library(forward.__module__):
        return current_line()
    return _line(forward.__code__.co_filename, forward.__code__.co_firstlineno)


@contextmanager
def blaming(line: str) -> Iterator[None]:
    """A refusal that is raised meanwhile starts with this line, unless it names one already."""
    try:
        yield
    except TraceError as error:
        if not _LINE.match(str(error)):
            error.args = (f"{line}{error}",)
        raise


@contextmanager
def silence() -> Iterator[None]:
    """When export fails, it prints the graph so far and logs advice that does not apply here."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def failure(error: Exception, problem: str, remedy: str) -> TraceError:
    """For an exception out of the module's code, which may raise anything."""
    line, cause = line_that_raised(error), str(error).strip().partition("\n")[0]
    return TraceError(f"{line}{problem} ({type(error).__name__}: {cause}). {remedy}.")
