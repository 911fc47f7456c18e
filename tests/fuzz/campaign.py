"""Numbered programs, checked in a child process so that a crash is one more finding."""

import gc
import multiprocessing
import random
import traceback

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.database import InMemoryExampleDatabase

from tests.fuzz.cases import cases
from tests.fuzz.compare import check

_PATIENCE = 600
"""Seconds after which a program counts as hung."""


def _as_test(fn):
    """Fed bytes, it makes its choices from them. Called, it shrinks the cases that failed."""
    return settings(
        database=InMemoryExampleDatabase(),
        deadline=None,
        phases=[Phase.reuse, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )(given(cases())(fn))


def _choices(seed, number):
    return random.Random(f"{seed} {number}").randbytes(1 << 13)


def case_at(seed, number):
    found = []
    _as_test(lambda case: found.append(case)).hypothesis.fuzz_one_input(_choices(seed, number))
    return found[0]


def _work(pipe, seed, numbers, compiled_torch):
    import torch

    torch.set_num_threads(1)  # the tensors are tiny
    gc.freeze()  # or every full collection would walk all of torch
    for number in numbers:
        try:
            pipe.send(check(case_at(seed, number), compiled_torch))
        except Exception:
            pipe.send(traceback.format_exc(limit=-6))


def outcomes(seed, numbers, compiled_torch=False):
    """Each program's verdicts, or the text of what went wrong. A child that dies is replaced."""
    while numbers:
        ours, theirs = multiprocessing.Pipe()
        arguments = theirs, seed, numbers, compiled_torch
        child = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        child.daemon = True
        child.start()
        theirs.close()
        while numbers:
            number, numbers = numbers[0], numbers[1:]
            try:
                if ours.poll(_PATIENCE):
                    yield number, ours.recv()
                    continue
                child.kill()
            except EOFError:
                pass
            child.join()
            yield number, f"The process hung or crashed, with exit code {child.exitcode}.\n"
            break


def shrink(seed, number, compiled_torch=False):
    """If the program fails, raises the failure of the simplest one that Hypothesis finds."""

    @_as_test
    def test(case):
        check(case, compiled_torch)

    try:
        test.hypothesis.fuzz_one_input(_choices(seed, number))
    except Exception:
        test()
