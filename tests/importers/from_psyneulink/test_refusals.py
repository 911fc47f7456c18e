import re
import subprocess
import sys

import pytest
import torch

import graphc as gx
from tests.importers.from_psyneulink.models import Chain, compose, layer, link, pnl


def refused(comp, component, reason):
    with pytest.raises(gx.InputError, match=f"(?s){re.escape(repr(component.name))}.*{reason}"):
        gx.from_psyneulink(comp)


def transfer(**options):
    return layer("odd", 4, kind=pnl.TransferMechanism, **options)


MECHANISMS = {
    "Exponential": lambda: layer("odd", 4, pnl.Exponential()),
    "softmax gain": lambda: layer("odd", 4, pnl.SoftMax(gain=pnl.ADAPTIVE)),
    "softmax output": lambda: layer("odd", 4, pnl.SoftMax(output=pnl.PROB)),
    "integrator_mode": lambda: transfer(integrator_mode=True),
    "`noise` is 0.1": lambda: transfer(noise=0.1),
    "noise.*NormalDist": lambda: transfer(noise=pnl.NormalDist()),
    "clip": lambda: transfer(clip=(0, 1)),
    "only ProcessingMechanism": lambda: layer("odd", 4, kind=pnl.RecurrentTransferMechanism),
    "its port 'MEAN'": lambda: transfer(output_ports=[pnl.MEAN]),
    "operation": lambda: pnl.ProcessingMechanism(
        input_ports={pnl.INPUT_SHAPES: 4, pnl.COMBINE: pnl.PRODUCT}
    ),
}


@pytest.mark.parametrize("reason", MECHANISMS)
def test_mechanisms(reason):
    mechanism = MECHANISMS[reason]()
    refused(compose([mechanism], []), mechanism, reason)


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


def test_a_cycle():
    chain = Chain()
    chain.comp.add_projection(link(chain.output, chain.hidden))
    with pytest.raises(gx.InputError, match=f"'({chain.hidden.name}|{chain.output.name})'.*cycle"):
        gx.from_psyneulink(chain.comp)


def test_feedback():
    chain = Chain()
    back = chain.comp.add_projection(link(chain.output, chain.hidden), feedback=True)
    refused(chain.comp, back, "feedback")


def test_control():
    chain = Chain()
    control = pnl.ControlMechanism(
        monitor_for_control=chain.input, control_signals=[("gain", chain.hidden)]
    )
    chain.comp.add_node(control)
    refused(chain.comp, control, "supported")


def test_a_scheduling_condition():
    chain = Chain()
    chain.comp.scheduler.add_condition(chain.output, pnl.EveryNCalls(chain.hidden, 2))
    refused(chain.comp, chain.output, "condition")


def test_a_target_from_inside_the_model():
    first, student, teacher = layer("first", 3), layer("student", 2), layer("teacher", 2)
    projections = [link(first, student), link(first, teacher, learnable=False)]
    comp = compose([first, student, teacher], projections, targets={student: teacher})
    refused(comp, teacher, "targets")


def test_other_kinds_of_composition():
    plain = pnl.Composition([layer("alone", 3)])
    refused(plain, plain, "only AutodiffComposition")
    refused(compose([plain], []), plain, "only AutodiffComposition")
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
