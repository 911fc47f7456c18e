"""Running sums, sorts, padding and joining along fixed and ragged axes, and `einsum`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphc as gx
from tests.helpers import both, check, check_values

# ruff: noqa: E501
# fmt: off
CASES = {
    "cumsum": (*both(lambda x: x.cumsum(0) * x.cumsum(1)), ("t", 11)),
    "cumsum of pairs": (*both(lambda x, y: ((x @ y.T).cumsum(0) * (x @ y.T).cumsum(1)) @ y), ("t", 3), ("s", 3)),
    "sort": (lambda x: gx.sort(x, 0) + gx.sort(x, descending=True) ** 2, lambda x: x.sort(0)[0] + x.sort(descending=True)[0] ** 2, ("t", 3)),
    "sort of pairs": (lambda x, y: (gx.sort(x @ y.T, 0) * gx.sort(x @ y.T, 1)) @ y, lambda x, y: ((x @ y.T).sort(0)[0] * (x @ y.T).sort(1)[0]) @ y, ("t", 3), ("s", 3)),
    "top_k": (lambda x: gx.top_k(x, 2)[0] * gx.top_k(x, 1, 0)[0][:, :2], lambda x: x.topk(2)[0] * x.topk(1, 0)[0][:, :2], ("full", 5)),
    "std": (lambda x: gx.std(x, 1, ddof=1) + x.std(), lambda x: x.std(1) + x.std(correction=0), ("full", 3)),
    "std of one row": (lambda x: gx.std(x, 0), lambda x: x.std(0, correction=0), ("full", 3)),
    "concat": (lambda x, y, c: gx.concat([c, x, y]) * gx.concat([y, c, x]), lambda x, y, c: torch.cat([c, x, y]) * torch.cat([y, c, x]), ("t", 3), ("s", 3), (2, 3)),
    "causal window": (lambda x: gx.pad(x, ((2, 0), (0, 0)))[:-2] * x, lambda x: F.pad(x, (0, 0, 2, 0))[:-2] * x, ("t", 3)),
    "einsum": (lambda x, y, w: gx.einsum("ti,ij,sj,sk->tk", x, w, y, y), lambda x, y, w: x @ w @ y.T @ y, ("t", 3), ("s", 2), (3, 2)),
    "einsum of heads": (lambda q, k: gx.einsum("hts,shd->thd", gx.einsum("thd,shd->hts", q, k), k), lambda q, k: torch.einsum("thd,shd,she->the", q, k, k), ("t", 2, 3), ("s", 2, 3)),
    "trace of pairs": (lambda x: gx.einsum("ii", x @ x.T) * gx.einsum("tii->t", x[:, None] * x[..., None]), lambda x: (x * x).sum() * (x * x).sum(1), ("t", 3)),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_torchs(mode, name):
    check(mode, *CASES[name])


def test_compiled_torch():
    check(
        "torch",
        lambda x: gx.sort(x, 0).cumsum(0).at[::2].add(gx.sort(x[::2]).cumsum(1)),
        lambda x: (
            x.sort(0)[0]
            .cumsum(0)
            .index_add(0, torch.arange(len(x))[::2], x[::2].sort()[0].cumsum(1))
        ),
        ("t", 3),
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sorts_are_stable_and_put_nan_last(mode, dtype):
    rng = np.random.default_rng(0)
    few = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, 2.0]
    xs = [rng.choice(few, (n, 3)) for n in (0, 1, 2, 33, 1000)]
    extremes = [rng.choice([-(2**63), -1, 0, 2**63 - 1], len(x)) for x in xs]

    def falling(x):
        return torch.tensor(x).argsort(dim=0, descending=True, stable=True).numpy()

    cases = [
        (lambda x, i: gx.argsort(x, 0), lambda x, i: np.argsort(x, 0, kind="stable")),
        (lambda x, i: x.argsort(), lambda x, i: np.argsort(x, kind="stable")),
        (lambda x, i: gx.argsort(x, 0, descending=True), lambda x, i: falling(x)),
        (lambda x, i: gx.argsort(i, descending=True), lambda x, i: falling(i)),
        (lambda x, i: gx.top_k(x, 2)[1], lambda x, i: falling(x.T).T[:, :2]),
        lambda m, x, i: m.sort(x, 0),
        lambda m, x, i: m.sort(i),
        lambda m, x, i: m.sort(i > 0),
        lambda m, x, i: m.cumsum(x, 0),  # no example's NaN reaches the next
        lambda m, x, i: m.cumsum(i > 0),
    ]
    check_values(mode, cases, dtype, x=(("n", 3), xs), i=(("n",), extremes))


def test_as_numpy(mode):
    rng = np.random.default_rng(0)
    xs = [rng.standard_normal((n, 3)) for n in (1, 2, 5)]
    cubes = rng.standard_normal((3, 3, 3, 4))
    cases = [
        *(lambda m, x, c, how=how: m.pad(x, ((4, 7), (0, 2)), how) for how in ("constant", "edge", "reflect", "symmetric", "wrap")),
        lambda m, x, c: m.pad(x, 1, constant_values=((1, 2), (3, 4))),
        lambda m, x, c: m.pad(x > 0, (1, 2)),
        lambda m, x, c: m.concat([x > 0, c[0, :, :3] > 0]),
        lambda m, x, c: m.concat([x.T, x.T[:, 1:]], 1).T,
        lambda m, x, c: m.cumsum(c) + m.sort(c, None),
        lambda m, x, c: m.sort(c, 1),
        lambda m, x, c: m.take_along_axis(x, m.argsort(x[:, :1], 0)[::-1] - x.shape[0], 0),
        lambda m, x, c: m.take_along_axis(c[:1], m.argsort(c, 2)[..., :2], 2),
        lambda m, x, c: m.einsum("iij", c),
        lambda m, x, c: m.einsum("iij->ji", c),
        lambda m, x, c: m.einsum("Zb, bca", x, c),
        lambda m, x, c: m.einsum("...i,...i", x[:, None], c[..., 0]),
        lambda m, x, c: m.einsum("ti,i...,tj->t...", x, c, x),
        lambda m, x, c: m.einsum("ti,ti,->t", x, x[:, :1], 2.0),
        lambda m, x, c: m.einsum("ti,ijk->tk", x > 0, c > 1),
        lambda m, x, c: m.einsum("abc,bad,abe->ced", c, c, c),
    ]  # fmt: skip
    check_values(mode, cases, x=(("n", 3), xs), c=((3, 3, 4), cubes))


def test_einsum_makes_no_large_intermediate():
    """In the order given, the first product would be above the limit of a value's size."""
    net = gx.Composition(dtype="float64")
    v = net.input("v", (200_000,))
    net.node("y", gx.sum(gx.einsum("i,j,j->i", v, v, v)))
    assert net.run(np.ones((1, 200_000)), execution_mode="numpy")["y"] == 200_000**2


def test_top_k_names_an_example_that_is_too_short(mode):
    net = gx.Composition()
    net.node("y", gx.top_k(net.input("x", ("n",)), 2)[0])
    with pytest.raises(gx.InputError, match=r"example 1: `k` = 2 in `top_k`"):
        net.run(gx.Ragged.from_list([[1.0, 2.0], [3.0]]), execution_mode=mode)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: gx.top_k(x, 4), "cannot take 4 elements"),
        (lambda x: gx.sort(x, 2), "no axis 2"),
        (lambda x: gx.pad(x, -1), "ints of 0 or more"),
        (lambda x: gx.pad(x, (1, 2, 3, 4)), "a pair for each axis"),
        (lambda x: gx.pad(x, 1, "mean"), "is one of"),
        (lambda x: gx.pad(x, 1, "edge", constant_values=1), "is for the mode"),
        (lambda x: gx.take_along_axis(x, [0]), "equally many axes"),
        (lambda x: gx.einsum("ij,ji", x, x), "varies by example"),
        (lambda x: gx.einsum("bij", x), "one example"),
        (lambda x: gx.einsum("ij,jk", x), "It names 2"),
        (lambda x: gx.einsum("ij->k", x), "after `->`"),
        (lambda x: gx.einsum("i1", x), "a letter for each axis"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(gx.GraphcError, match=message):
        fn(gx.Composition().input("x", ("n", 3)))


def test_values_stand_in_pairs_of_fills_and_results_have_names():
    def padded(m, x):
        return m.pad(x, (1, 2), constant_values=(x.sum(), x.max()))

    cases = [padded, (lambda x: gx.top_k(x, 1).indices, lambda x: [x.argmax()])]
    cases += [lambda m, x: x.round(1), (round, np.round)]
    check_values("numpy", cases, x=(("t",), [[1.26, 3.5], [2.5]]))


def test_what_pad_refuses():
    x = gx.Composition().input("x", ("t",), "int64")
    with pytest.raises(gx.ShapeError, match=r"cannot pad i64\[t\] with -inf"):
        gx.pad(x, 1, constant_values=-np.inf)
    with pytest.raises(gx.ShapeError, match="For `n` rows of a ragged vector"):
        gx.pad(x, (0, 5 - gx.length(x)))
