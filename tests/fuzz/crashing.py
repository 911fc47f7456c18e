"""A check that ends its process. It has a module to itself so that a child can import it."""

import os

from tests.fuzz.campaign import Campaign, case_at


def crash_on_the_first(case, compiled_torch):
    if case.source == case_at(Campaign(), 0).source:
        os._exit(7)
