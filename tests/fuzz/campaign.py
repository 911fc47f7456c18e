"""Numbered programs, checked in a child process so that a crash is one more finding."""

import gc
import multiprocessing
import random
import traceback
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.database import InMemoryExampleDatabase

from tests.default_device import default_torch_device
from tests.fuzz import compare, members
from tests.fuzz.cases import cases

_PATIENCE = 600
"""Seconds after which a program counts as hung."""


class Campaign(NamedTuple):
    seed: int = 0
    nested: bool = False
    compiled_torch: bool = False
    torch_device: str | None = None
    small_loops: bool = False
    lanes: bool = False

    @property
    def check(self):
        return members.check if self.lanes else compare.check


def _as_test(campaign, fn):
    """Fed bytes, it makes its choices from them. Called, it shrinks the cases that failed."""
    return settings(
        database=InMemoryExampleDatabase(),
        deadline=None,
        phases=[Phase.reuse, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )(given(cases(campaign.nested, campaign.small_loops))(fn))


def _choices(campaign, number):
    return random.Random(f"{campaign.seed} {number}").randbytes(1 << 13)


def case_at(campaign, number):
    found = []
    test = _as_test(campaign, lambda case: found.append(case))
    test.hypothesis.fuzz_one_input(_choices(campaign, number))
    return found[0]


def _work(pipe, campaign, numbers, check):
    import torch

    torch.set_num_threads(1)  # the tensors are tiny
    gc.freeze()  # or every full collection would walk all of torch
    for number in numbers:
        try:
            with default_torch_device(campaign.torch_device):
                pipe.send(check(case_at(campaign, number), campaign.compiled_torch))
        except Exception:
            pipe.send(traceback.format_exc(limit=-6))


def outcomes(campaign, numbers, check=None):
    """Each program's verdicts, or the text of what went wrong. A child that dies is replaced."""
    while numbers:
        ours, theirs = multiprocessing.Pipe()
        arguments = theirs, campaign, numbers, check or campaign.check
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


def shrink(campaign, number):
    """If the program fails, raises the failure of the simplest one that Hypothesis finds."""

    def require(case):
        with default_torch_device(campaign.torch_device):
            campaign.check(case, campaign.compiled_torch)

    test = _as_test(campaign, require)
    try:
        test.hypothesis.fuzz_one_input(_choices(campaign, number))
    except Exception:
        test()
