"""An example's result in `run` does not depend on the others in its minibatch."""

import functools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import graphc as gx
from examples import attention, tagger, tree_lstm, voxels
from tests.conftest import MODES
from tests.helpers import close, rows

LONG = 700


def forest(length, rng):
    """Any earlier row may be a child, so these are DAGs. A row is added for the root."""
    children = rng.integers(-1, np.arange(length + 1)[:, None], (length + 1, 2))
    return {"symbols": rng.integers(5, size=length + 1), "children": children}


def build_countdown(dtype):
    """A loop that takes as many steps as the data says, around a branch that may be NaN."""
    net = gx.Composition(dtype=dtype)
    numbers = net.input("numbers", ("number",))

    def step(left):
        return left - gx.cond(
            numbers.mean() > 0.5, lambda: 1 + gx.sqrt(numbers.mean() - 0.5), lambda: 1
        )

    left, steps = gx.while_loop(lambda left: left > 0, step, numbers.sum(), max_steps=LONG // 4)
    net.node("left", left)
    net.node("steps", steps)
    return net


MODELS = {
    "tagger": (tagger.build, lambda n, rng: {"words": rng.integers(tagger.WORDS, size=n)}),
    "voxels": (voxels.build, lambda n, rng: {"points": rng.standard_normal((n, voxels.FEATURES))}),
    "attention": (attention.build, lambda n, rng: {"words": rng.integers(attention.WORDS, size=n)}),
    "tree_lstm": (tree_lstm.build, forest),
    "countdown": (build_countdown, lambda n, rng: {"numbers": rng.random(n)}),
}


@functools.cache
def built(model):
    return MODELS[model][0](dtype="float64")


@pytest.mark.parametrize("execution_mode", MODES)
@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.integers(0, 3) | st.integers(0, 40), min_size=1, max_size=6),
    minibatch_size=st.none() | st.integers(2, 6),
    seed=st.integers(0, 2**32),
)
@example(lengths=[0, 3, LONG, 1, 0], minibatch_size=None, seed=0)
@example(lengths=[0, 0], minibatch_size=None, seed=0)
def test_results_are_those_of_each_example_alone(
    model, execution_mode, lengths, minibatch_size, seed
):
    net, rng = built(model), np.random.default_rng(seed)
    examples = [MODELS[model][1](length, rng) for length in lengths]
    inputs = {name: [x[name] for x in examples] for name in net.inputs}
    together = net.run(inputs, minibatch_size=minibatch_size, execution_mode=execution_mode)
    for i, one in enumerate(examples):
        for name, alone in net.run_one(one, execution_mode=execution_mode).items():
            close(rows(together[name])[i], alone, 1e-12)
