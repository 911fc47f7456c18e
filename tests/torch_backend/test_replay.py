"""Replaying steps, with a trace of torch's calls in place of a CUDA graph.

Like a graph, the trace keeps every size and every decision of the host as it was when captured.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import graphc as gx
from graphc.torch import cuda_graphs, session
from tests.torch_backend.models import FAMILIES, assert_close


@pytest.fixture
def replays(monkeypatch):
    launched = []

    def capture(self, form, arguments):
        def call(*tensors):
            tensors = iter(tensors)
            return self._function(
                [
                    {key: next(tensors) if torch.is_tensor(x) else x for key, x in values.items()}
                    for values in arguments
                ]
            )

        trace = make_fx(call)(*(x.clone() for x in cuda_graphs._tensors(arguments)))
        self._graphs[form] = SimpleNamespace(replay=lambda xs: launched.append(form) or trace(*xs))
        return self._function(arguments)

    monkeypatch.setattr(cuda_graphs.Replayed, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(session, "_has_graphs", lambda compiled, device: True)
    monkeypatch.setattr(session, "_REPLAYED_TOGETHER", 2)
    return launched


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_depends_on_nothing_but_its_tensors(family, replays):
    def learn(mode):
        net, inputs, targets = FAMILIES[family]((3, 2, 2, 3, 1, 4))
        found, net.optimizer = {}, gx.Adam(0.01)
        for call in range(3):
            net.optimizer.lr *= 0.5
            history = net.learn(inputs, targets, minibatch_size=2, epochs=2, execution_mode=mode)
            found[f"losses {call}"] = history.losses
        return found | net.state_dict()

    assert_close(learn("torch-eager"), learn("numpy"))
    assert bool(replays) == (family in ("dense", "noisy", "voxels", "attention", "recurrent"))
