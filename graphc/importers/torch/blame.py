"""Tells the user's code from that of libraries, so that a refusal can give the user's line."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from graphc.errors import TraceError

_LIBRARIES = {*sys.stdlib_module_names, "graphc", "numpy", "sympy", "torch"} - {"builtins"}


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _first_of_the_user(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        path = frame.f_code.co_filename
        if not is_library(frame.f_globals.get("__name__")) and "eval_with_key" not in path:
            return f"{os.path.basename(path)}:{line}: "
    return ""


def current_line() -> str:
    """The innermost line of the user's that is running, as `model.py:14: `."""
    return _first_of_the_user(traceback.walk_stack(inspect.currentframe()))


def failure(error: Exception, problem: str, remedy: str) -> TraceError:
    """For an exception out of the module's code, which may raise anything."""
    line = _first_of_the_user(reversed(list(traceback.walk_tb(error.__traceback__))))
    cause = str(error).strip().partition("\n")[0]
    return TraceError(f"{line}{problem} ({type(error).__name__}: {cause}). {remedy}.")
