"""Ctrl-C at a chosen call."""

import inspect
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

import graphc as gx
from graphc.llvm.runtime import session


def is_interrupted(countdown, function, *arguments, **options):
    """Calls it, and raises at the `countdown`th place where Python would run a signal's handler."""

    def profile(frame, event, argument):
        nonlocal countdown
        is_ours = frame.f_code.co_filename.startswith(gx.__path__[0])
        if event == "call" and is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            countdown -= 1
            if not countdown:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function(*arguments, **options)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@contextmanager
def interrupted_in_native_code():
    """Ctrl-C comes during a native call, which meets it the first time that it looks."""
    watch, call = session._watch_signals, session.NativeSession._call

    def pending(*arguments):
        watcher = watch(*arguments)
        yield next(watcher)
        yield watcher.throw(KeyboardInterrupt)

    def call_with_new_watcher(self, *arguments):
        self._poll = None
        call(self, *arguments)

    with (
        mock.patch.object(session, "_watch_signals", pending),
        mock.patch.object(session.NativeSession, "_call", call_with_new_watcher),
        pytest.raises(KeyboardInterrupt),
    ):
        yield
