import gc
import os
import signal

import pytest

from graphc.driver.query import QUERIES
from tests.default_device import default_torch_device

MODES = ("numpy", "llvm", "torch-eager")


@pytest.fixture(params=MODES)
def mode(request):
    """Each mode that compiles quickly. Tests of compiled torch ask for it by name."""
    return request.param


@pytest.fixture
def ctrl_c():
    """SIGINT raises KeyboardInterrupt, even under a runner that ignores it."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Compiled code never comes from, or lands in, the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHC_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_programs():
    """No test gets a program that another has compiled, perhaps with a part patched."""
    QUERIES.clear()


@pytest.fixture
def unshared_programs(monkeypatch):
    """Each composition compiles its own, for tests that change how code is made as they go."""
    monkeypatch.setattr(QUERIES, "get", lambda graph, make: make())


@pytest.fixture
def stored_scores(monkeypatch):
    """Attention that is written out stays so, for tests of values on two ragged axes."""
    monkeypatch.setattr("graphc.passes.attention.written_out", lambda *_: None)


def pytest_collection_finish():
    """Torch and PsyNeuLink load millions of objects, which every full collection would visit."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report what they hold as leaked


def pytest_addoption(parser):
    parser.addoption("--torch-device", help="where the torch modes run, if a test names no device")


@pytest.fixture(scope="session", autouse=True)
def torch_device(request):
    with default_torch_device(request.config.getoption("--torch-device")):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
