"""The error of each vector function, in units in the last place, over its whole range."""

import math

import numpy as np
import pytest

from graphc.ir import elementwise
from graphc.ir.leaves import EXAMPLES, axis_size, placeholder
from graphc.ir.program import Block, Column, Output, Program
from graphc.llvm import compile_program
from graphc.llvm.runtime import jit

REFERENCES = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "erf": lambda x: np.vectorize(math.erf)(x.astype(np.float64)),
}
MOST_ULPS = {
    "exp": 2,
    "expm1": 2,
    "log": 1,
    "log1p": 2,
    "tanh": 3,
    "sigmoid": 3,
    "sin": 2,
    "cos": 2,
    "erf": 2,
}
"""The bounds that docs/guarantees.md states."""


def evaluate(x, names=REFERENCES):
    size = axis_size(EXAMPLES)
    node = placeholder("data", "x", x.dtype.name, (size, *x.shape[1:]), EXAMPLES)
    outputs = {name: Output(getattr(elementwise, name)(node), EXAMPLES) for name in names}
    results = {name: np.empty_like(x) for name in names}
    block = Block(1, {EXAMPLES: np.array([0, len(x)])}, {"x": Column(x)}, {})
    compile_program(Program(outputs, examples=1024)).start().run(block, results)
    return results


def arguments(dtype, count):
    """Every magnitude alike, the ranges where the functions bend, and the special values."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    bits = np.frombuffer(rng.bytes(count * limits.dtype.itemsize), dtype)
    spans = [rng.uniform(-reach, reach, count // 2) for reach in (1, 7, 110, 760, 2e6)]
    edges = [0, np.inf, np.nan, 1, limits.max, limits.tiny, limits.smallest_subnormal]
    edges += [*np.log([limits.max, limits.tiny]), *(np.pi / 2 * np.arange(1, 500))]
    edges = np.array(edges, dtype)
    with np.errstate(all="ignore"):
        near = [np.nextafter(edges, dtype(toward)) for toward in (-np.inf, np.inf)]
        special = np.concatenate([edges, *near])
        return np.concatenate([bits, *spans, special, -special], dtype=dtype)


def worst_errors(dtype, count):
    """The largest error of each function. A result that is subnormal may be given as 0."""
    x = arguments(dtype, count)
    if jit.target().is_arm:  # there, flushing subnormal results also reads such arguments as 0
        x = x[~((x != 0) & (abs(x) < np.finfo(dtype).tiny))]
    errors = {}
    with np.errstate(all="ignore"):
        for name, ours in evaluate(x).items():
            exact = REFERENCES[name](x.astype(np.longdouble))
            rounded = exact.astype(dtype)
            finite = np.isfinite(rounded)
            np.testing.assert_array_equal(ours[~finite], rounded[~finite], err_msg=name)
            flushed = (ours == 0) & (abs(exact) <= np.finfo(dtype).tiny * (1 + 1e-5))
            ulps = abs(ours - exact) / np.spacing(abs(rounded).clip(max=np.finfo(dtype).max / 2))
            errors[name] = float(ulps[finite & ~flushed].max())
    return errors


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_error_in_ulps(isa, dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("needs a reference wider than float64")
    errors = worst_errors(dtype, 50_000)
    assert {name: error for name, error in errors.items() if not error <= MOST_ULPS[name]} == {}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sigmoid_gives_the_same_bits_for_one_vector_as_for_several(isa, dtype):
    x = arguments(dtype, 5_000)
    rows = x[len(x) % 64 :].reshape(-1, 64)
    several, one = (evaluate(given, ["sigmoid"])["sigmoid"] for given in (rows, rows.ravel()))
    np.testing.assert_array_equal(several.ravel(), one)


def test_exact_points():
    results = evaluate(np.array([0.0, 1.0]))
    assert (results["exp"][0], results["log"][1], results["sigmoid"][0]) == (1, 0, 0.5)
    assert (results["tanh"][0], results["sin"][0], results["cos"][0]) == (0, 0, 1)
