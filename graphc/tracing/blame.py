"""Errors that point at the user's own line."""

from __future__ import annotations

import inspect
import os

import numpy as np

from graphc.errors import InputError, ShapeError, TraceError

_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (os.path.dirname(__file__), np.__file__))


def users_line() -> str | None:
    """The innermost call that is not the library's own, as "model.py:14"."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _located(message: str) -> str:
    return f"{line}: {message}" if (line := users_line()) else message


def shape_error(problem: str, remedy: str) -> ShapeError:
    return ShapeError(_located(f"{problem}.\n{remedy}."))


def trace_error(problem: str, remedy: str) -> TraceError:
    return TraceError(_located(f"{problem}.\n{remedy}."))


def input_error(problem: str, remedy: str) -> InputError:
    return InputError(_located(f"{problem}.\n{remedy}."))
