import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import graphc as gx
from tests.importers.from_psyneulink.models import Chain, compose, layer, pnl


def refused(comp, component, reason):
    with pytest.raises(gx.InputError, match=f"(?s){re.escape(repr(component.name))}.*{reason}"):
        gx.from_psyneulink(comp)


def transfer(**options):
    return layer("odd", 4, kind=pnl.TransferMechanism, **options)


CALLS = []


def counting(x):
    CALLS.append(None)
    return x * (len(CALLS) > 1000)


def with_function(function):
    return layer("odd", 4, function)


MECHANISMS = {
    "kind of mechanism": lambda: layer("odd", 4, kind=pnl.KWTAMechanism),
    "function Buffer": lambda: with_function(pnl.Buffer(history=2)),
    "random numbers": lambda: transfer(noise=lambda: np.random.normal()),
    "`counting`.*keeps a state": lambda: with_function(counting),
    "np.roll": lambda: with_function(lambda x: np.roll(x, 1)),
    "`execution_count`": lambda: with_function(
        lambda x, owner: x + getattr(owner, "execution_count", 0)
    ),
    "learning pathways": lambda: layer(
        "odd", 4, kind=pnl.RecurrentTransferMechanism, enable_learning=True
    ),
}


@pytest.mark.parametrize("reason", MECHANISMS)
def test_mechanisms(reason):
    mechanism = MECHANISMS[reason]()
    comp = pnl.Composition([mechanism])
    refused(comp, comp if "learning" in reason else mechanism, reason)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"loss_spec": pnl.Loss.L0}, "loss"),
        ({"loss_spec": torch.nn.HuberLoss(delta=2)}, "HuberLoss"),
        ({"loss_spec": torch.nn.CrossEntropyLoss(label_smoothing=0.1)}, "CrossEntropyLoss"),
        ({"optimizer_type": "rmsprop"}, "rmsprop"),
        ({"full_sequence_mode": True}, "full_sequence_mode"),
    ],
)
def test_ways_of_learning(options, reason):
    comp = compose([layer("alone", 2)], [], **options)
    refused(comp, comp, reason)


def test_a_projection_that_normalizes():
    chain = Chain(first={"function": pnl.MatrixTransform(normalize=True)})
    refused(chain.comp, chain.projections[0], "normalize")


def test_a_condition_that_reads_the_schedulers_records():
    first, last = layer("first", 1), layer("last", 1)
    comp = pnl.Composition([first, last])
    comp.scheduler.add_condition(last, pnl.While(lambda: len(comp.scheduler.execution_list) > 1))
    refused(comp, last, "`execution_list`")
    assert comp.scheduler.execution_list == {comp.name: []}


def test_an_optimizing_controller():
    unit = layer("unit", 1)
    comp = pnl.Composition([unit])
    signal = pnl.ControlSignal(modulates=("slope", unit), allocation_samples=[1, 2])
    comp.add_controller(pnl.OptimizationControlMechanism(agent_rep=comp, control_signals=signal))
    refused(comp, comp.controller, "optimizing")


def test_a_state_that_would_move_in_every_optimization():
    unit = transfer(integrator_mode=True)
    refused(compose([unit], [], optimizations_per_minibatch=2), unit, "must give it LAST")


def test_what_is_no_composition():
    with pytest.raises(gx.InputError, match="Expected a PsyNeuLink"):
        gx.from_psyneulink("model")


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "psyneulink", None)
    with pytest.raises(gx.BackendError, match=r"graphc\[psyneulink\]"):
        gx.from_psyneulink(None)
    with pytest.raises(gx.BackendError, match=r"graphc\[psyneulink\]"):
        gx.to_psyneulink(gx.Composition(), None)


def test_psyneulink_is_imported_only_when_it_is_used():
    code = "import sys, graphc; graphc.from_psyneulink; assert 'psyneulink' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
