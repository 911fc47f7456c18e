"""Ctrl-C at a chosen call."""

import inspect
import sys

import graphc as gx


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
