"""A refusal of `gx.from_torch` gives the cause and the user's line, and prints nothing."""

import inspect
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import graphc as gx
from tests.helpers import Module

LOOSE = torch.ones(3, requires_grad=True)
CAUSES = {
    "cumprod.*not supported": lambda m, x: x.cumprod(1),
    "mean.*mixes examples": lambda m, x: x - x.mean(0),
    "branches in Python": lambda m, x: x if x.sum() > 0 else -x,
    "a Python number": lambda m, x: x * x.sum().item(),
    "a Python number.*loop": lambda m, x: sum(x for _ in range(int(x.sum()))),
    "NumPy": lambda m, x: torch.tensor(x.detach().numpy()),
    "depends on values": lambda m, x: x[x > 0].sum() * x,
    "calls `backward`": lambda m, x: x.requires_grad_().sum().backward() or x,
    "packs a padded batch": lambda m, x: pack_padded_sequence(x, x[:, 0].long(), True).data,
    "rounds to": lambda m, x: x.half().float(),
    "axis 0": lambda m, x: x.T,
    "only on 4 examples": lambda m, x: x.view(4, -1),
    "draws from `random`": lambda m, x: x * random.random(),
    "not in the module's `state_dict`": lambda m, x: x * LOOSE,
    "changes .*calls": lambda m, x: x * m.calls.add_(1),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_and_the_line(cause, capfd):
    line = inspect.getsourcelines(CAUSES[cause])[1]
    with pytest.raises(gx.TraceError, match=rf"^test_refusals\.py:{line}: .*{cause}"):
        gx.from_torch(Module(CAUSES[cause], calls=nn.Buffer(torch.ones(1))), torch.ones(4, 3))
    assert capfd.readouterr() == ("", "")


def test_a_cause_without_a_line_of_its_own_points_to_forward():
    class Hooked(nn.Module):
        def forward(self, x):
            return x

    module, line = Hooked(), inspect.getsourcelines(Hooked.forward)[1]
    module.register_full_backward_hook(print)
    with pytest.raises(gx.TraceError, match=rf"^test_refusals\.py:{line}: .*backward hook"):
        gx.from_torch(module, torch.ones(4, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    with pytest.raises(gx.TraceError, match=r"^test_refusals\.py:\d+: the part '0' is TorchScript"):
        gx.from_torch(nn.Sequential(torch.jit.script(nn.Linear(3, 3))), torch.ones(4, 3))
