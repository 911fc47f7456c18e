"""Errors that point at the user's own line."""

from __future__ import annotations

import inspect
import os

import numpy as np

from graphc.errors import ShapeError, TraceError

_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (os.path.dirname(__file__), np.__file__))


def _located(message: str) -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return message
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}: {message}"


def shape_error(problem: str, remedy: str) -> ShapeError:
    return ShapeError(_located(f"{problem}.\n{remedy}."))


def trace_error(problem: str, remedy: str) -> TraceError:
    return TraceError(_located(f"{problem}.\n{remedy}."))
