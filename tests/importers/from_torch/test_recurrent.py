"""Importing recurrent layers, which become scans."""

import pytest
import torch
from torch import nn

import graphc as gx
from graphc.ir.graph import walk
from tests.helpers import Module
from tests.importers.from_torch.test_import import assert_imports, draw
from tests.torch_backend.models import assert_close


def test_each_kind_with_its_options():
    def forward(module, x):
        first = module.start(x[:, 0]).view(len(x), 4, 3).transpose(0, 1).contiguous()
        outputs, (h, c) = module.lstm(x, (first[..., :2].contiguous(), first.sin()))
        outputs, last = module.gru(outputs.transpose(0, 1))
        outputs = module.relu(module.tanh(outputs, last[:1])[0])[0]
        found = {"outputs": outputs, "h": h, "c": c, "last": last}
        return {name: y.transpose(0, 1) for name, y in found.items()}

    module = Module(
        forward,
        start=nn.Linear(2, 12),
        lstm=nn.LSTM(2, 3, 2, bias=False, batch_first=True, bidirectional=True, proj_size=2),
        gru=nn.GRU(4, 3, 2),
        tanh=nn.RNN(3, 3),
        relu=nn.RNN(3, 2, nonlinearity="relu", bidirectional=True),
    )
    assert_imports(module, draw(5, 4, 2))


def test_a_language_model_that_puts_time_first_and_flattens_its_logits():
    def forward(module, words, hidden):
        outputs, hidden = module.lstm(module.embed(words), hidden)
        return outputs.view(-1, 2).log_softmax(1), hidden

    module = Module(forward, embed=nn.Embedding(5, 2), lstm=nn.LSTM(2, 2)).double()
    words, (h, c) = torch.arange(12).view(4, 3) % 5, draw(2, 1, 3, 2)
    net = gx.from_torch(module, {"words": words, "state": (h, c)}, batch_axis=1)
    logits, (last_h, last_c) = module(words, (h, c))
    given = {"words": words, "state_0": h, "state_1": c}
    expected = {"output_0": logits.view(4, 3, 2), "output_1_0": last_h, "output_1_1": last_c}
    found = net.run({k: x.transpose(0, 1) for k, x in given.items()}, execution_mode="numpy")
    assert_close(found, {k: x.transpose(0, 1) for k, x in expected.items()})


def test_the_graph_does_not_grow_with_the_length():
    module = Module(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.GRU(2, 2, batch_first=True))
    nets = [gx.from_torch(module, torch.ones(2, length, 2)) for length in (3, 30)]
    assert len({len(walk(net._model.nodes.values())) for net in nets}) == 1


def test_time_may_not_run_along_the_examples():
    module = Module(lambda module, x: module.rnn(x)[0], rnn=nn.GRU(2, 2))
    with pytest.raises(gx.TraceError, match="mixes examples"):
        gx.from_torch(module, torch.ones(4, 3, 2))
