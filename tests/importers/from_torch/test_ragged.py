"""`gx.from_torch` with ragged inputs, `batch_axis` and constants, against a loop over examples."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import graphc as gx
from tests.helpers import Module
from tests.importers.from_torch.test_import import by_name, draw
from tests.torch_backend.models import assert_close

TAPS = draw(4, 4, 3)
NUMPY = {"execution_mode": "numpy"}


def sequences(*lengths, width=4):
    return list(draw(sum(lengths), width).split(lengths))


def imported(fn, lengths=(3, 7), **parts):
    module = Module(fn, **parts).double()
    return module, gx.from_torch(module, {"x": sequences(*lengths)})


def assert_runs(net, call, inputs, mode="numpy"):
    """`call` takes one example of each input, and gives that example's results."""
    found = net.run(inputs, execution_mode=mode)
    for i, example in enumerate(zip(*inputs.values(), strict=True)):
        assert_close({name: x[i] for name, x in found.items()}, by_name(call(*example)))


def on_one(module):
    return lambda *xs: {k: y[0] for k, y in by_name(module(*(x[None] for x in xs))).items()}


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    y[:, 0] = 1
    return y


# fmt: off
OF_ANY_LENGTH = {
    "shifted": lambda x, n: x[:, 1:] - x[:, :-1],
    "clipped": lambda x, n: x[:, -3:].flip(1).softmax(1),
    "delayed": lambda x, n: torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1) + x,
    "padded": lambda x, n: F.pad(x, (0, 0, 0, 3 - n)).flatten(1),
    "merged": lambda x, n: x.mT.flatten(1).cumsum(1).view(1, 4, n).mT,
    "masked": lambda x, n: ((x @ x.mT).tril() + torch.eye(n)) @ x * torch.arange(n)[:, None],
    "best": lambda x, n: x.sort(1).values[:, ::2].sum(1) + x.topk(min(n, 3), 1)[0].sum(1),
}
OF_SOME_ROWS = {
    "last": lambda x, n: x[:, -1] + x[:, n - 1] * x.max(1).values + x[0, x[0, :, 0].argmax()],
    "median": lambda x, n: torch.cat([x.median(1).values, x[:, :1].squeeze(1)], 1),
    "assigned": lambda x, n: assigned(x)[:, : n - 1],
    "pooled": lambda x, n: F.max_pool1d(x.mT, n) + F.adaptive_avg_pool1d(x.mT, 1),
    "strided": lambda x, n: F.max_pool1d(F.conv1d(x.mT, TAPS[:2], None, 2, 1), 3, 1, 1).mT,
    "enlarged": lambda x, n: F.conv_transpose1d(x.mT, TAPS[:, :1], None, 2, 1, 1, 2).mT,
    "pairs": lambda x, n: (x[:, None] * x[:, :, None].sin()).view(1, n * n, 4).mean(1),
}
# fmt: on


@pytest.mark.parametrize(("table", "least"), [(OF_ANY_LENGTH, 0), (OF_SOME_ROWS, 1)])
def test_what_is_written_over_a_length(table, least):
    module, net = imported(
        lambda m, x: {name: fn(m.fc(x), x.shape[1]) for name, fn in table.items()},
        lengths=[6],
        fc=nn.Linear(4, 4),
    )
    assert_runs(net, on_one(module), {"x": sequences(*range(least, 5), 17)})
    if least:
        with pytest.raises(gx.InputError, match=r"example 1: .*at least 1"):
            net.run(sequences(2, 0), **NUMPY)


def test_a_length_stays_symbolic_in_pythons_functions():
    def forward(m, x):
        return x.sum(1) * math.sqrt(len(x[0])) + float(x.shape[1]) / np.log(x.shape[1] + 2)

    module, net = imported(forward)
    assert_runs(net, on_one(module), {"x": sequences(0, 1, 30)})


def test_a_float_of_a_length_rounds_as_in_python():
    module = Module(lambda m, x: x.sum(1) + int(x.shape[1] * 0.7) + x.shape[1] * 0.3)
    net = gx.from_torch(module, {"x": [torch.zeros(5, 1)]})
    found = net.run([np.zeros((n, 1)) for n in (10, 90)], **NUMPY)["output"]
    assert found.ravel().tolist() == [7 + 3, 62 + 27]  # 90 * 0.7 is just below 63


def test_a_derivative_through_a_recurrent_layer():
    def forward(m, x):
        return torch.autograd.grad(m.gru(x.requires_grad_())[1].sum(), x, create_graph=True)[0]

    module, net = imported(forward, gru=nn.GRU(4, 2, batch_first=True))
    assert_runs(net, on_one(module), {"x": sequences(1, 9)})


def test_a_packed_sequence_is_an_example_without_padding():
    def forward(m, x, lengths):
        rows, last = m.gru(rnn.pack_padded_sequence(x, lengths.tolist(), True, False))
        padded, counts = rnn.pad_packed_sequence(rows, True)
        return {"padded": padded, "counts": counts, "last": last[1]}

    module = Module(forward, gru=nn.GRU(4, 2, bidirectional=True)).double()
    with pytest.raises(gx.InputError, match=r"lists the examples' lengths.*torch\.tensor"):
        gx.from_torch(module, {"x": sequences(3, 6), "lengths": [3, 6]})
    net = gx.from_torch(module, {"x": sequences(3, 6), "lengths": torch.tensor([3, 6])})
    assert_runs(net, on_one(module), {"x": sequences(1, 9), "lengths": torch.tensor([1, 9])})
    with pytest.raises(gx.InputError, match=r"example 1: .*as padding.*'lengths' holds 2"):
        net.run({"x": sequences(3, 3), "lengths": [3, 2]}, **NUMPY)


def test_each_of_two_axes_has_its_own_limit():
    module = Module(lambda m, x, y: (x * TAPS.view(12, 4)[: x.shape[1]]).sum(1) + y.amax(1))
    net = gx.from_torch(module, {"x": sequences(3, 5), "y": sequences(4, 2)})
    assert_runs(net, on_one(module), {"x": sequences(12, 2), "y": sequences(1, 20)})
    with pytest.raises(gx.InputError, match=r"`x`.*at most 12"):
        net.run({"x": sequences(13), "y": sequences(1)}, **NUMPY)


class Language(nn.Module):
    """Time first, with a table of positions and a mask that it keeps between calls."""

    def __init__(self):
        super().__init__()
        self.embed, self.mask = nn.Embedding(7, 4), None
        self.attention = nn.MultiheadAttention(4, 2)
        self.places = nn.Parameter(torch.randn(9, 1, 4))

    def forward(self, words, scale):
        if self.mask is None or len(self.mask) != len(words):
            self.mask = torch.ones(len(words), len(words)).tril().log().double()
        x = self.embed(words) * scale + self.places[: len(words)]
        return self.attention(x, x, x, attn_mask=self.mask)[0]


@pytest.fixture(scope="module")
def language():
    torch.manual_seed(0)
    module, words = Language().double(), [torch.randint(7, (n,)) for n in (1, 9, 4)]
    module(words[2][:, None], 1)
    given = torch.nested.nested_tensor([words[2], words[2]], layout=torch.jagged)
    return module, gx.from_torch(module, {"words": given, "scale": 2}, batch_axis=1), words


def test_a_language_model_has_torchs_gradients(language, mode):
    module, net, words = language
    targets = sequences(*map(len, words))
    losses = [
        F.mse_loss(module(x[:, None], 2)[:, 0], y) for x, y in zip(words, targets, strict=True)
    ]
    names, weights = zip(*module.named_parameters(), strict=True)
    expected = dict(zip(names, torch.autograd.grad(sum(losses) / 3, weights), strict=True))
    assert_close(net.gradients(words, targets, execution_mode=mode)[1], expected)


def test_it_is_saved_with_its_limit_and_learns(language, tmp_path):
    module, net, words = language
    assert net.inputs == ["words"] and "is_causal=True" in net.explain("graph")
    net.save(tmp_path / "net")
    loaded = gx.load(tmp_path / "net")
    assert_runs(loaded, lambda x: module(x[:, None], 2)[:, 0], {"words": words})
    with pytest.raises(gx.InputError, match=r"example 1: .*`words`.*ragged.py:\d+ .*at most 9"):
        loaded.run([[1], [1] * 10], **NUMPY)
    targets = sequences(*map(len, words))
    before = loaded.gradients(words, targets, **NUMPY)[0]
    loaded.learn(words, targets, optimizer=gx.SGD(0.01), **NUMPY)
    assert loaded.gradients(words, targets, **NUMPY)[0] < before


def test_a_mask_is_taken_for_causal_only_if_it_must_be():
    def forward(m, x):
        n, rows = x.shape[1], torch.arange(x.shape[1])
        ones = torch.ones(n, n, dtype=torch.bool)
        masks = {
            "causal by triu": ~ones.triu(1),
            "causal by comparison": rows[:, None] >= rows,
            "causal by table": m.table[:n, :n],
            "causal by torch": nn.Transformer.generate_square_subsequent_mask(n, dtype=x.dtype),
            "one ahead": ones.tril(1),
            "backward": ones.tril().T,
            "window": ones.tril() & ~ones.tril(-30),
            "may be loaded": m.loadable[:n, :n],
        }
        return {
            k: F.scaled_dot_product_attention(x, x, x * i, masks[k]) for i, k in enumerate(masks)
        }

    table = torch.ones(40, 40, dtype=torch.bool).tril()
    module, net = imported(
        forward, table=nn.Buffer(table, persistent=False), loadable=nn.Buffer(table.clone())
    )
    assert net.explain("graph").count("is_causal=True") == 4
    assert_runs(net, on_one(module), {"x": sequences(1, 2, 40)})


def test_a_graph_has_vertices_and_edges():
    def forward(m, h, edges, weights, degree):
        source, target = edges.T
        messages = m.fc(h)[source] * weights[:, None]
        summed = torch.zeros(len(h), 4, dtype=h.dtype).index_add_(0, target, messages)
        scattered = torch.zeros_like(h).scatter_add(0, source[:, None].expand(-1, 4), messages)
        dense = torch.eye(len(h), dtype=h.dtype).index_put((source, target), h.new_ones(()))
        degree = degree + torch.bincount(target, minlength=len(h))[:, None]
        return {"new": (summed + scattered + dense @ h) * degree, "total": messages.sum(0)}

    def graphs(vertices, edges):
        torch.manual_seed(0)
        pairs = [torch.randint(max(n, 1), (m, 2)) for n, m in zip(vertices, edges, strict=True)]
        weights = [draw(m) for m in edges]
        return {"h": sequences(*vertices), "edges": pairs, "w": weights, "d": draw(len(edges))}

    module = Module(forward, fc=nn.Linear(4, 4)).double()
    net = gx.from_torch(module, graphs([30, 5], [90, 5]), batch_axis=None)
    assert_runs(net, module, graphs([1, 0, 4, 6], [3, 0, 0, 6]), "llvm")
    with pytest.raises(gx.InputError, match="example 0"):
        net.run(graphs([3], [4]) | {"w": [draw(5)]}, **NUMPY)


def test_recurrent_layers_with_time_first_and_a_state_in_a_tuple():
    def forward(m, source, target, state):
        _, (h, _) = m.encoder(source, state)
        return {"y": m.decoder(target) * h[-1], "code": h[0]}

    encoder = nn.LSTM(4, 3, num_layers=2, bidirectional=True)
    module = Module(forward, encoder=encoder, decoder=nn.Linear(4, 3)).double()
    state = draw(4, 2, 3), -draw(4, 2, 3)
    given = {"source": sequences(2, 50_000), "target": sequences(3, 4), "state": state}
    net = gx.from_torch(module, given, batch_axis={"source": 1, "target": 1, "state": 1, "y": 1})

    def call(source, target, h, c):
        found = module(source[:, None], target[:, None], (h[:, None], c[:, None]))
        return {"y": found["y"][:, 0], "code": found["code"][0]}

    inputs = {"source": sequences(1, 6), "target": sequences(5, 1)}
    assert_runs(net, call, inputs | {f"state_{i}": state[i].transpose(0, 1) for i in (0, 1)})


def test_batch_norm_sees_one_example_at_a_time():
    module, net = imported(lambda m, x: m.norm(x.mT).mT, norm=nn.BatchNorm1d(4))
    xs, ys = sequences(2, 5, 3), [x.sin() for x in sequences(2, 5, 3)]
    sum(F.mse_loss(module(x[None])[0], y) / 3 for x, y in zip(xs, ys, strict=True)).backward()
    torch.optim.SGD(module.parameters(), 1).step()
    net.learn(xs, ys, optimizer=gx.SGD(1), minibatch_size=3, shuffle=False, **NUMPY)
    assert_runs(net, on_one(module.eval()), {"x": sequences(1, 4)})
    assert_close(net.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("fn", "good", "bad", "condition"),
    [
        (lambda x: x if x.shape[1] > 8 else -x, 8, 9, "be at most 8"),
        (lambda x: x if x.shape[1] == 1 else -x, 2, 1, "differ from 1"),
        (lambda x: x if x.shape[1] == 3001 else -x, 2, 3001, "differ from 3001"),
        (lambda x: x[:, 2:].squeeze(1).sum(1), 2, 3, "differ from 3"),
        (lambda x: torch.cat([y.flip(1) for y in x.split(16, 1)], 1), 16, 17, "be from 1 to 16"),
        (lambda x: x.view(1, -1, 8), 40, 5, "be a multiple of 2"),
        (lambda x: x.chunk(2, 1)[1], 9, 1, "(be|satisfy)"),
    ],
)
def test_a_length_at_which_the_trace_does_not_hold_is_an_error(fn, good, bad, condition):
    module, net = imported(lambda m, x: fn(x), lengths=(4, 6))
    assert_runs(net, on_one(module), {"x": sequences(good)})
    with pytest.raises(gx.InputError, match=rf"example 1: .*ragged.py:\d+ must {condition}"):
        net.run(sequences(good, bad), **NUMPY)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: sum(x[:, t] for t in range(x.shape[1])), r"loops in Python.*gx\.scan"),
        (lambda x: sum(part.sum(1) for part in x.split(2, 1)), r"loops in Python.*gx\.scan"),
        (lambda x: x if x.shape[1] > 8 else -x, r"at least 9, but example 0 has 3.*branch"),
        (lambda x: x.mT, r"\[4, len\(x\)\].*one ragged axis, first"),
        (lambda x: x.transpose(0, 1), r"batch_axis=\{'output': 1"),
    ],
)
def test_a_refusal_has_the_cause_and_the_line(fn, cause, capfd):
    with pytest.raises(gx.TraceError, match=rf"^test_ragged.py:\d+: .*{cause}"):
        imported(lambda m, x: fn(x), lengths=(3, 100_000))
    assert capfd.readouterr() == ("", "")
    assert not {"len", "int", "float"} & globals().keys() and globals()["math"].pi == np.pi


def test_fixed_inputs_may_have_their_examples_on_any_axis():
    module = Module(lambda m, x, mode, gain: (x.cumsum(0) * gain, getattr(x, mode)(0)))
    x, gain = draw(5, 3, 2), draw(3, 1)
    net = gx.from_torch(
        module, {"x": x, "mode": "sum", "gain": gain}, batch_axis={"x": 1, "output_0": 1}
    )
    found = net.run({"x": x.transpose(0, 1), "gain": gain}, **NUMPY)
    assert_close(found, {"output_0": (x.cumsum(0) * gain).transpose(0, 1), "output_1": x.sum(0)})


@pytest.mark.parametrize(
    ("given", "batch_axis", "cause"),
    [
        ({"x": [draw(2, 3), draw(2, 4)]}, 0, "example 1 of 'x'.*only the first axis"),
        ({"x": sequences(2, 3), "y": draw(3)}, 0, "numbers of examples"),
        ({"x": draw(2, 3)}, 2, "'x' has no such axis"),
        ({"x": draw(2, 3)}, {"y": 0}, "names 'y', which is none"),
        ({"x": draw(2, 3)}, "time", "an int"),
        ({"x": 3}, 0, "needs a tensor"),
    ],
)
def test_bad_arguments_are_named(given, batch_axis, cause):
    with pytest.raises(gx.InputError, match=cause):
        gx.from_torch(nn.Identity(), given, batch_axis=batch_axis)
