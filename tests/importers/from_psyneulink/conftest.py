import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_psyneulink():
    """It warns freely of its own. Tests of our warnings turn them on again."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
