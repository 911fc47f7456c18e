"""Attention that stores no scores, against PyTorch's plain formula, at lengths that span tiles."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphc as gx
from graphc.driver.query import QUERIES
from graphc.torch import attention as torch_attention
from tests import helpers
from tests.helpers import check, close, rows

attend = gx.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _long_axes(monkeypatch):
    monkeypatch.setitem(helpers.LENGTHS, "long", [17, 0, 133, 1, 62])
    monkeypatch.setitem(helpers.LENGTHS, "other", [70, 5, 20, 0, 1])


class Ours:
    attend, where, tanh = map(staticmethod, (attend, gx.where, gx.tanh))
    softmax, flipped = map(staticmethod, (gx.softmax, lambda x: x.transpose(0, 2, 1)))

    @staticmethod
    def heads(x, count):
        return x.reshape(x.shape[0], count, x.shape[1] // count).transpose(1, 0, 2)

    @staticmethod
    def positions(x):
        return gx.arange(gx.length(x))


class Theirs:
    where, tanh = map(staticmethod, (torch.where, torch.tanh))
    softmax, flipped = map(staticmethod, (lambda x: x.softmax(-1), lambda x: x.mT))

    @staticmethod
    def attend(q, k, v, mask=None, is_causal=False, scale=None):
        if is_causal and mask is not None:
            later = torch.ones(q.shape[-2], k.shape[-2], dtype=bool).triu(1)
            mask, is_causal = mask & ~later, False
        q, scale = (q, None) if scale is None else (q * scale, 1.0)
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, mask, 0, is_causal, scale=scale)

    @staticmethod
    def heads(x, count):
        return x.unflatten(1, (count, x.shape[1] // count)).transpose(0, 1)

    @staticmethod
    def positions(x):
        return torch.arange(len(x))


def causal(m, x, y):
    q = m.heads(x, 2)
    return m.attend(q, m.tanh(q), q * q, is_causal=True).sum(0)


def crossed(m, x, y):
    """One head of keys for both of queries, and values of another width."""
    return m.attend(m.heads(x, 2), y[:, :11], y[:, 2:], None, True, x.sum() / 50).sum(0)[:, :11]


def padded(m, x, y):
    return m.attend(x, y, y[:, :11], y[:, 0] > 0) + m.attend(x, y, y[:, :11], y[:, 1] > 0, True)


def windowed(m, x, y):
    """A bias by head and distance, in a band that leaves whole tiles and some queries unseen."""
    q, distance = m.heads(x, 2), m.positions(x)[:, None] - m.positions(x)
    slopes = m.positions(q)[:, None, None] + 1
    bias = m.where((distance > 2) & (distance < 9), -0.25 * (slopes * distance), -np.inf)
    return m.attend(q, q, q, bias.double() if m is Theirs else bias).sum(0)


def written_out(m, x, y):
    q, k = m.heads(x, 2), m.heads(y, 2)
    return (m.softmax(0.5 * (q @ m.flipped(k)) / 3) @ m.tanh(k)).sum(0)


def is_fused(fn, *shapes):
    net = gx.Composition()
    net.node("y", fn(*(net.input(f"x{i}", shape) for i, shape in enumerate(shapes))))
    return "fusedattention" in net.explain("batched")


@pytest.mark.parametrize("case", [causal, crossed, padded, windowed])
def test_ragged_lengths(mode, case):
    shapes = ("long", 22), ("other", 22)
    assert is_fused(lambda *xs: case(Ours, *xs), *shapes)
    check(mode, lambda *xs: case(Ours, *xs), lambda *xs: case(Theirs, *xs), *shapes)


@pytest.mark.parametrize(
    "shapes", [[(2, 1, 19, 3), (3, 70, 3)], [(9, 16), ("long", 16)], [("full", 1), (2, 9, 1)]]
)
def test_fixed_lengths_and_leading_axes(mode, shapes):
    def case(m, x, y):
        mixed = m.attend(x, y, m.tanh(y), is_causal=x.ndim == 4)
        return mixed.sum(0) if y.shape[0] == 2 else mixed

    assert is_fused(lambda *xs: case(Ours, *xs), *shapes)
    check(mode, lambda *xs: case(Ours, *xs), lambda *xs: case(Theirs, *xs), *shapes)


def test_a_ragged_leading_axis_and_shared_keys(mode):
    memory = np.random.default_rng(1).standard_normal((12, 2))

    def case(m, x, memory):
        return m.attend(x.reshape(x.shape[0], 9, 2), memory, memory * x.sum())

    ours, theirs = (
        (lambda x: case(Ours, x, memory)),
        lambda x: case(Theirs, x, torch.tensor(memory)),
    )
    assert is_fused(ours, ("t", 18))
    check(mode, ours, theirs, ("t", 18))


def test_inside_control_flow(mode):
    def mixed(m, x, scale):
        return m.attend(x * scale, x, x, m.positions(x) % 3 > 0, True).sum(0)

    def ours(x, y):
        def step(h, row):
            h = gx.cond(row[0] > 0, lambda: gx.tanh(mixed(Ours, x, h + row)), lambda: h)
            return h, h

        h = gx.scan(step, gx.ones(2), y)[0]
        (_, h), _ = gx.while_loop(
            lambda c: c[0] < gx.length(y) % 3,
            lambda c: (c[0] + 1, mixed(Ours, x, c[1]) / 9),
            (0, h),
            max_steps=3,
        )
        return h

    def theirs(x, y):
        h = torch.ones(2).double()
        for row in y:
            h = mixed(Theirs, x, h + row).tanh() if row[0] > 0 else h
        for _ in range(len(y) % 3):
            h = mixed(Theirs, x, h) / 9
        return h

    check(mode, ours, theirs, ("t", 2), ("full", 2))


@pytest.mark.parametrize(("mode", "order"), [("llvm", 1), ("torch-eager", 1), ("numpy", 2)])
def test_derivatives(mode, order):
    def case(m, grad, x):
        y = m.attend(x, x, x, is_causal=True)
        for _ in range(order):
            y = grad((y * y).sum(), x)
        return y

    def grad(y, x):
        return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0]

    assert is_fused(lambda x: case(Ours, gx.grad, x), ("full", 2)) == (order == 1)
    check(mode, lambda x: case(Ours, gx.grad, x), lambda x: case(Theirs, grad, x), ("full", 2))


@pytest.mark.parametrize("case", [causal, padded])
def test_what_a_gpu_does_in_small_blocks(case, monkeypatch):
    monkeypatch.setattr(torch_attention, "_has_flash", lambda x: False)
    monkeypatch.setattr(torch_attention, "_MOST_SCORES", 5000)
    monkeypatch.setattr(torch_attention, "_CALL_SCORES", 100)
    shapes = ("long", 22), ("other", 22)
    check("torch-eager", lambda *xs: case(Ours, *xs), lambda *xs: case(Theirs, *xs), *shapes)


def test_a_long_sequence_pads_no_short_ones():
    lengths = torch.tensor([3] * 500 + [4000] + [5] * 500 + [0])
    segments = torch.stack([lengths.cumsum(0) - lengths, lengths] * 2, 1)
    batches = [batch[:, 1] for batch, _ in torch_attention._batches(segments, segments, 1000)]
    assert sum(map(len, batches)) == 1001 and len(batches) <= 4
    assert sum(len(x) * x.max() for x in batches) < 1.5 * lengths.sum()


@pytest.mark.parametrize(
    ("mode", "length"), [("llvm", "t"), ("torch-eager", "t"), ("numpy", "t"), ("numpy", 5)]
)
def test_what_is_hidden_has_no_effect_even_as_nan(mode, length):
    net = gx.Composition(dtype="float64")
    x = net.input("x", (length, 2))
    scale, is_real = net.parameter("scale", 1.0), gx.isfinite(x[:, 0])
    net.node("causal", attend(x, x, x, is_causal=True))
    net.node("y", attend(scale * gx.where(is_real[:, None], x, 1), x, x, is_real))
    net.node("pairs", attend(x, x, x, is_real[:, None] & is_real))
    data = np.random.default_rng(0).standard_normal((3, 5, 2))
    data[0, 3], data[1, 4] = np.nan, np.inf
    results, loss = net.run(list(data), execution_mode=mode), 0
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    for i, (x, first) in enumerate(zip(torch.tensor(data), (3, 4, 5), strict=True)):
        found, is_real = {name: rows(y)[i] for name, y in results.items()}, x[:, 0].isfinite()
        close(found["causal"][:first], Theirs.attend(*[x[:first]] * 3, None, True))
        assert np.isnan(found["causal"][first:]).all()
        close(found["pairs"][is_real], Theirs.attend(*[x[is_real]] * 3))
        assert not found["pairs"][~is_real].any()
        y = Theirs.attend(scale * x.nan_to_num(1, 1), x[is_real], x[is_real])
        close(found["y"], y)
        loss += (y * y).sum() / 3
    targets = {"y": list(np.zeros_like(data))}
    slopes = net.gradients(list(data), targets, loss="sse", execution_mode=mode)[1]
    close(slopes["scale"], torch.autograd.grad(loss, scale)[0])


def test_written_out_attention():
    shapes = ("long", 22), ("other", 22)
    assert is_fused(lambda *xs: written_out(Ours, *xs), *shapes)
    check(
        "numpy", lambda *xs: written_out(Ours, *xs), lambda *xs: written_out(Theirs, *xs), *shapes
    )


def test_written_out_attention_keeps_its_nans_and_its_draws(request):
    def observed():
        net = gx.Composition(dtype="float64")
        x, y = net.input("x", ("t", 1)), net.input("y", ("s", 1))
        weights = gx.nn.Dropout(0.4)(
            gx.softmax(x * net.parameter("w", np.ones(2)) @ (y * [1, 2]).T)
        )
        net.node("mixed", gx.einsum("qk,ke->eq", weights, gx.tanh(y)).T)
        odd = {
            "x": [[[np.inf], [1]], [[-1]], [[-1], [1]]],
            "y": [[[-1]], [[np.inf]], [[np.inf], [2]]],
        }
        plain = dict(zip("xy", np.random.default_rng(0).standard_normal((2, 3, 9, 1)), strict=True))
        loss, slopes = net.gradients(plain, plain["x"], execution_mode="numpy")
        mixed = net.run(odd, execution_mode="numpy")["mixed"].values.ravel()
        return "fusedattention" in net.explain("batched", loss="mse"), [
            loss,
            slopes["w"][0],
            *mixed,
        ]

    was_fused, found = observed()
    request.getfixturevalue("stored_scores")
    QUERIES.clear()
    is_fused, expected = observed()
    assert was_fused and not is_fused
    close(found, expected)
    assert np.isnan(found).tolist() == [0, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(("scale", "culprit"), [(1e30, "attention"), (-1, "`log`")])
def test_the_first_nan_is_found(scale, culprit):
    net = gx.Composition()
    x = net.input("x", ("t", 2)) * net.parameter("w", scale * 1.0)
    net.node("y", attend(x, x, gx.log(x), is_causal=True))
    with pytest.raises(gx.DivergenceError, match=f"arose in {culprit} in node 'y'"):
        net.learn([np.ones((3, 2))], [np.ones((3, 2))], execution_mode="numpy")


def encoder(dtype="float32", dropout=0.3):
    net, rng = gx.Composition(dtype=dtype), np.random.default_rng(0)
    layer = net.add("layer", gx.nn.TransformerEncoderLayer(8, 2, 4, dropout))
    net.node("y", layer(net.input("x", ("t", 8)), is_causal=True))
    return net, [rng.standard_normal((n, 8)) for n in (150, 0, 3, 40, 1, 90)]


def test_modes_agree_with_dropout():
    net, x = encoder()
    modes = "numpy", "llvm", "torch-eager"
    gx.testing.assert_equivalent(net, x, x, modes=modes, minibatch_size=3)


def test_compiled_torch():
    net, x = gx.Composition(dtype="float64"), encoder()[1]
    rows = net.input("x", ("t", 8)) * net.parameter("w", np.ones(8))
    net.node("y", attend(rows, rows, rows))
    found, expected = (net.gradients(x, x, execution_mode=mode)[1] for mode in ("torch", "numpy"))
    close(found["w"], expected["w"])


def test_dropout_is_independent_for_each_pair_and_is_what_the_weights_show():
    net, size = gx.Composition(dtype="float64"), 96
    layer = net.add("layer", gx.nn.MultiheadAttention(2, 2, dropout=0.25, bias=False))
    x = net.input("x", (size, 2))
    output, weights = layer(x * 0, x, x, average_attn_weights=False)
    values = x @ layer.in_proj_weight[4:].T
    net.node("y", output - layer.out_proj(gx.einsum("hqk,kh->qh", weights, values)))
    net.node("kept", weights * size * 0.75)
    x = np.random.default_rng(0).standard_normal((4, size, 2))
    options = {"retain": {"outputs": "run"}, "execution_mode": "numpy", "minibatch_size": 4}
    targets = {"y": 0 * x, "kept": np.zeros((4, 2, size, size))}
    found = net.learn(x, targets, optimizer=gx.SGD(0), **options).outputs
    close(np.reshape(found["y"], x.shape), 0 * x)
    kept = np.reshape(found["kept"], (4, 2, size, size))
    close(kept, kept.round())
    z, error = (kept - 0.75) / np.sqrt(0.75 * 0.25), 4 / np.sqrt(kept.size)
    rectangles = z * np.roll(z, 1, 2) * np.roll(z, 1, 3) * np.roll(z, (1, 1), (2, 3))
    for products in z, *(z * np.roll(z, 1, axis) for axis in range(4)), rectangles:
        assert abs(products.mean()) < 1.5 * error


def test_bits_do_not_depend_on_threads(monkeypatch):
    found = []
    for threads in "1", "3":
        monkeypatch.setenv("GRAPHC_NUM_THREADS", threads)
        net, x = encoder()
        found.append(net.gradients(x, x)[1])
    assert all(np.array_equal(found[0][name], found[1][name]) for name in found[0])


def test_no_value_has_a_row_for_each_pair():
    net, _ = encoder()
    x = net.input("z", ("t", 8))
    net.node("unused", net.add("other", gx.nn.MultiheadAttention(8, 2))(x, x, x, x[:, 0] > 0)[0])
    assert "paircount" not in net.explain("ir", loss="mse")


def test_a_causal_table_is_no_mask():
    later = np.triu(np.ones((20, 20), bool), 1)
    assert is_fused(lambda x: attend(x, x, x, ~later), (20, 2))
    assert not is_fused(lambda x: attend(x, x, x, later), (20, 2))
    check(
        "numpy",
        lambda x: attend(x, x, x, ~later),
        lambda x: Theirs.attend(x, x, x, None, True),
        (20, 2),
    )


def test_files_and_modules(tmp_path):
    net, x = encoder("float64")
    module = torch.nn.TransformerEncoderLayer(8, 2, 4).double().eval()
    module.load_state_dict({k[6:]: torch.tensor(v) for k, v in net.state_dict().items()})
    rows = torch.tensor(x[3])
    expected = module(rows, torch.ones(40, 40, dtype=bool).triu(1))
    net.save(tmp_path / "net")
    close(gx.load(tmp_path / "net").run_one(x[3], execution_mode="numpy")["y"], expected)
    close(net.to_torch().eval()([rows])["y"][0].detach(), expected)


def test_a_fit_has_standard_errors():
    def surprise(attend, scale, x):
        return ((attend(x * scale, x, x) - x / 2) ** 2).sum()

    net, x = gx.Composition(dtype="float64"), np.random.default_rng(0).standard_normal((20, 2))
    net.node("nll", surprise(attend, net.parameter("scale", 1.0), net.input("x", ("t", 2))))
    fitted = gx.fit(net, [x], minimize="nll", execution_mode="numpy")
    best = torch.tensor(fitted.estimates["scale"][0])
    curvature = torch.func.hessian(lambda s: surprise(Theirs.attend, s, torch.tensor(x)))(best)
    close(fitted.standard_errors["scale"][0], curvature**-0.5, 1e-6)
