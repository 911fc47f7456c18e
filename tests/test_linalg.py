"""Small matrices, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import Module, check, check_values, close


def gram(m, a):
    rows = a[..., :, None, :] * a[..., None, :, :]
    return rows.sum(-1) + (m.arange(a.shape[-2])[:, None] == m.arange(a.shape[-2]))


CASES = {
    "solve": (lambda m, a, b: m.linalg.solve(a, b), (3, 3), (3,)),
    "solve for a ragged count": (lambda m, a, b: m.linalg.solve(a, b.T).T, (2, 2), ("t", 2)),
    "solve a ragged stack": (lambda m, a, b: m.linalg.solve(a, b), ("t", 2, 2), (2, 3)),
    "inv": (lambda m, a: m.linalg.inv(a), (1, 1)),
    "cholesky": (lambda m, a: m.linalg.cholesky(gram(m, a)), ("t", 3, 3)),
    "upper cholesky": (lambda m, a: m.linalg.cholesky(gram(m, a), upper=True), (2, 2)),
    "slogdet": (lambda m, a: m.stack(tuple(m.linalg.slogdet(a)), -1), (2, 3, 3)),
}


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *((mode, name) for mode in ("numpy", "torch-eager") for name in CASES),
        *(("llvm", name) for name in ("solve for a ragged count", "cholesky")),
    ],
)
def test_values_and_gradients(mode, name):
    fn, *shapes = CASES[name]
    check(mode, lambda *xs: fn(gx, *xs), lambda *xs: fn(torch, *xs), *shapes)


def test_pivoting_and_singular_matrices(mode):
    regular = [[[0, 1.0], [1, 0]], [[1e-20, 1], [1, 1]], [[-2, 0], [0, 3]]]
    singular = [[[1, 2.0], [2, 4]], [[0, 1], [0, 2]], [[0, 0], [0, 0]]]
    cases = [
        lambda m, a, b: m.linalg.solve(a, np.array([1, 2])),
        lambda m, a, b: m.stack([*m.linalg.slogdet(a), *m.linalg.slogdet(b)]),
    ]
    check_values(mode, cases, a=((2, 2), regular), b=((2, 2), singular))


def test_cholesky_reads_one_triangle_and_marks_what_is_not_positive():
    net = gx.Composition(dtype="float64")
    net.node("y", gx.linalg.cholesky(net.input("a", (2, 2))))
    good, bad = net.run([[[4, np.nan], [2, 10]], [[1, 2], [2, 1]]])["y"]
    close(good, np.array([[2, 0], [1, 3]]))
    assert np.isnan(bad[1, 1])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((2, 3), (2,), "square matrices"),
        ((3,), (3,), "square matrices"),
        ((33, 33), (33,), "up to 32 rows"),
        ((3, 3), (2, 3), "vectors as columns"),
        ((2, 3, 3), (4, 3, 1), "cannot solve with"),
    ],
)
def test_refusals(a, b, message):
    with pytest.raises(gx.ShapeError, match=message):
        gx.linalg.solve(np.ones(a), np.ones(b))


def test_these_and_the_special_functions_import_from_torch():
    def compute(self, x):
        a = gram(torch, x * self.w)
        parts = [torch.linalg.solve(a, x[:, 0]), torch.linalg.solve(self.w, x), a.inverse()]
        parts += [torch.linalg.cholesky(a), *torch.linalg.slogdet(x + self.w), x.lgamma()]
        parts += [torch.special.log_ndtr(x), torch.logaddexp(x, self.w), x * x.isfinite()]
        parts += [x.slogdet()[1], torch.linalg.inv(a)]
        return sum(part.reshape(len(x), -1).sum(1) for part in parts)

    torch.manual_seed(0)
    module = Module(compute, w=torch.nn.Parameter(torch.randn(2, 2))).double()
    x = torch.randn(5, 2, 2, dtype=torch.float64)
    net = gx.from_torch(module, x[:3])
    (found,) = net.run(x, execution_mode="numpy").values()
    close(found, module(x))
    module(x).mean().backward()
    close(net.gradients(x, minimize=net.outputs, execution_mode="numpy")[1]["w"], module.w.grad)
