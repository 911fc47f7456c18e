"""Plain compositions, and the comparison of every output port in every trial with the original."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import graphc as gx
from tests.importers.from_psyneulink.models import pnl


def mechanisms_of(comp):
    for node in [*comp.nodes, *filter(None, [comp.controller])]:
        yield from mechanisms_of(node) if isinstance(node, pnl.Composition) else [node]


def by_name(inputs):
    return {mechanism.name: np.array(rows, float) for mechanism, rows in inputs.items()}


def run_in_psyneulink(comp, inputs, **options):
    """By the name of its node in graphc, each output port's value after each trial."""
    ports = {
        f"{x.name}:{i}" if len(x.output_ports) > 1 else x.name: port
        for x in mechanisms_of(comp)
        for i, port in enumerate(x.output_ports)
    }
    values = {name: [] for name in ports}

    def record():
        for name, port in ports.items():
            values[name].append(port.parameters.value.get(comp))

    trials = {x: [[list(row)] for row in rows] for x, rows in inputs.items()}
    comp.run(trials, call_after_trial=record, **options)
    return {name: np.array(rows, float) for name, rows in values.items()}


def assert_same_nodes(net, inputs, expected, mode="numpy"):
    ours = net.run(by_name(inputs), outputs=net.nodes, execution_mode=mode)
    for name, values in expected.items():
        if name not in net.inputs or f"{name} [OUTPUT]" in ours:
            actual = ours.get(f"{name} [OUTPUT]", ours.get(name))
            np.testing.assert_allclose(actual, values, 1e-8, 1e-10, err_msg=name, strict=True)
    return ours


def assert_trials_alike(comp, inputs, modes=("numpy",), parameters=(), **options):
    """Returns the import, which has run as far as `comp`."""
    net, _ = gx.from_psyneulink(comp, parameters=parameters, **options)
    expected = run_in_psyneulink(comp, inputs, **options)
    for mode in modes:
        net.reset_state()
        assert_same_nodes(net, inputs, expected, mode)
    return net


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape)


def fan(source, *receivers):
    """A composition in which `source` feeds each of the others."""
    comp = pnl.Composition()
    comp.add_nodes([source, *receivers])
    for receiver in receivers:
        comp.add_projection(sender=source, receiver=receiver)
    return comp


def published(name, last, *arguments):
    """The names that one of PsyNeuLink's model scripts defines, up to `last`."""
    path = Path(pnl.__file__).parent / "library" / "models" / f"{name}.py"
    names = {"__name__": name}
    with mock.patch.object(sys, "argv", [name, *arguments]):
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            if last not in names:
                exec(compile(ast.Module([statement], []), path, "exec"), names)
    return SimpleNamespace(**names)


def stability_flexibility(noise=0.0, gain=3.0, threshold=0.04, steps_together=False):
    """Task units compete for as long as a cue says, and then weigh a stimulus for a diffusion."""
    task, stimulus = (pnl.ProcessingMechanism(name=x, input_shapes=2) for x in ("task", "stimulus"))
    cue = pnl.ProcessingMechanism(name="cue")
    control = pnl.LCAMechanism(
        name="control",
        input_shapes=2,
        function=pnl.Logistic(gain=gain),
        leak=3.0,
        competition=2.0,
        time_step_size=0.01,
        termination_measure=pnl.TimeScale.TRIAL,
        termination_threshold=10,
        execute_until_finished=not steps_together,
    )
    interval = pnl.ControlMechanism(
        monitor_for_control=cue,
        control_signals=[(pnl.TERMINATION_THRESHOLD, control)],
        modulation=pnl.OVERRIDE,
    )
    attended = pnl.ProcessingMechanism(
        name="attended", input_ports={pnl.INPUT_SHAPES: 2, pnl.COMBINE: pnl.PRODUCT}
    )
    decision = pnl.DDM(
        name="decision",
        function=pnl.DriftDiffusionIntegrator(
            threshold=threshold, noise=noise, time_step_size=0.01, non_decision_time=0.2
        ),
        output_ports=[pnl.DECISION_OUTCOME, pnl.RESPONSE_TIME],
        execute_until_finished=not steps_together,
    )
    report = pnl.ProcessingMechanism(name="report")
    comp = pnl.Composition()
    comp.add_nodes([task, stimulus, cue, control, interval, attended, decision, report])
    for sender, receiver in (task, control), (control, attended), (stimulus, attended):
        comp.add_projection(sender=sender, receiver=receiver)
    comp.add_projection(pnl.MappingProjection(matrix=[[0.5], [0.5]]), attended, decision)
    comp.add_projection(pnl.MappingProjection(matrix=[[0.02], [0.02]]), stimulus, decision)
    comp.add_projection(sender=decision.output_ports[1], receiver=report)
    comp.scheduler.add_condition(report, pnl.WhenFinished(decision))
    if steps_together:
        comp.scheduler.add_condition(attended, pnl.WhenFinished(control))
    inputs = {
        task: [[1, 0], [1, 0], [0, 1], [1, 0]],
        stimulus: [[1, 1], [1, -0.3], [-1, -1], [1, 0]],
        cue: [[9], [3], [5], [1]],
    }
    return SimpleNamespace(comp=comp, inputs=inputs, control=control, decision=decision)
