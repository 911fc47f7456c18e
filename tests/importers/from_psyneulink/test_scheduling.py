"""The scheduler, nesting and control. Counters show how often, and in what order, nodes ran."""

import numpy as np
import pytest

import graphc as gx
from tests.conftest import MODES
from tests.importers.from_psyneulink.models import layer, link, pnl
from tests.importers.from_psyneulink.trials import assert_trials_alike, fan, noise

TRIAL = pnl.TimeScale.TRIAL


def counter(name, **options):
    return pnl.IntegratorMechanism(name=name, function=pnl.SimpleIntegrator, **options)


def counters():
    """a feeds b and c, which share a time step, and both feed d."""
    a, b, c, d = map(counter, "abcd")
    return pnl.Composition([[a, b, d], [a, c, d]]), a, b, c, d


def is_rising(node, context):
    return node.parameters.value.get_delta(context)[0][0] > 0.5


SCHEDULES = {
    "counts": lambda a, b, c, d: (
        {b: pnl.EveryNCalls(a, 2), c: pnl.Any(pnl.AtPass(1), pnl.AfterNCalls(b, 2))},
        pnl.AfterNCalls(d, 2),
    ),
    "clocks": lambda a, b, c, d: (
        {b: pnl.EveryNPasses(3), c: pnl.AfterTrial(0), d: pnl.Not(pnl.BeforeTimeStep(4))},
        pnl.AfterNPasses(20),
    ),
    "siblings": lambda a, b, c, d: (
        {
            b: pnl.Threshold(a, "value", 1.5, ">", (0, 0)),
            c: pnl.EveryNCalls(b, 2),
            d: pnl.JustRan(c),
        },
        pnl.Any(pnl.AllHaveRun(), pnl.AtPass(4)),
    ),
    "empty passes": lambda a, b, c, d: (
        {a: pnl.AtPass(2), d: pnl.NWhen(pnl.AfterNCallsCombined(b, c, n=2), 2)},
        pnl.AfterNTimeSteps(6),
    ),
    "a user's": lambda a, b, c, d: (
        {
            b: pnl.While(is_rising, a),
            c: pnl.WhileNot(
                lambda scheduler, context: scheduler.get_clock(context).time.pass_ == 1
            ),
        },
        pnl.Condition(lambda: a.num_executions.trial >= 3),
    ),
    "absolute time": lambda a, b, c, d: (
        {a: pnl.TimeInterval(repeat=2), b: pnl.TimeInterval(repeat=3), c: pnl.Always()},
        pnl.AfterNCalls(d, 2),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_conditions(name):
    comp, a, *others = counters()
    conditions, ending = SCHEDULES[name](a, *others)
    comp.scheduler.add_condition_set(conditions)
    inputs = {a: [[0.4], [1.0], [0.7]]}
    modes = MODES if name == "siblings" else ["numpy"]
    assert_trials_alike(comp, inputs, modes, termination_processing={TRIAL: ending})


def test_a_node_that_is_moved_before_its_sender_reads_the_last_trial():
    first, middle, last = (layer(name, 1) for name in ("first", "middle", "last"))
    comp = pnl.Composition([first, middle, last])
    comp.scheduler.add_condition(last, pnl.BeforeNodes(middle))
    net, options = gx.from_psyneulink(comp)
    assert net.run([[1], [2], [3]], execution_mode="torch")[last.name].ravel().tolist() == [0, 1, 2]
    assert options == {}


def test_a_fixed_schedule_leaves_neither_loop_nor_state():
    first, last = layer("first", 2), layer("last", 2, pnl.Logistic())
    comp = pnl.Composition([first, last])
    comp.scheduler.add_condition(last, pnl.EveryNCalls(first, 3))
    net = assert_trials_alike(comp, {first: noise(2, 2)})
    assert "while" not in net.explain("graph").lower()
    assert list(net.state_dict()) == [last.path_afferents[0].name]


def test_a_cycle_and_feedback_around_a_nested_composition_under_control():
    first, last, a, b = (layer(name, 2, pnl.Logistic()) for name in ("first", "last", "a", "b"))
    inner = pnl.Composition([a, link(a, b), b])
    inner.termination_processing = {TRIAL: pnl.AfterNPasses(2)}
    comp = pnl.Composition([first, inner, last])
    comp.add_projection(link(last, first), feedback=True)
    signals = [
        pnl.ControlSignal(modulates=("gain", b)),
        pnl.ControlSignal(modulates=("bias", last)),
    ]
    signals[1]._init_args["modulation"] = pnl.ADDITIVE
    watch = pnl.ObjectiveMechanism(monitor=[last], function=pnl.Reduce)
    comp.add_controller(pnl.ControlMechanism(objective_mechanism=watch, control_signals=signals))
    comp.require_node_roles(first, pnl.NodeRole.INPUT)
    assert_trials_alike(comp, {first: noise(3, 2)})


def test_gating_and_a_reset_by_control():
    source, gated, summed = layer("source", 1), layer("gated", 1, pnl.Tanh()), counter("summed")
    gate = pnl.GatingMechanism(
        monitor_for_gating=source, gate=[gated.input_port, gated.output_port]
    )
    reset = pnl.ControlMechanism(
        monitor_for_control=source,
        function=lambda x: (x < 0).astype(float),
        control=("reset", summed),
        modulation=pnl.OVERRIDE,
    )
    comp = fan(source, gated, summed)
    scaling = pnl.ControlSignal(modulates=reset.control_signals[0], modulation=pnl.ADDITIVE)
    offset = pnl.ControlMechanism(
        monitor_for_control=source, function=pnl.ReLU(bias=2.5), control=scaling
    )
    comp.add_nodes([gate, reset, offset])
    assert_trials_alike(comp, {source: [[1], [2], [-1], [1], [3], [1]]})


def test_a_trial_that_never_reaches_its_threshold_gives_nan():
    total = counter("total", reset_stateful_function_when=pnl.AtTrialStart())
    ending = {TRIAL: pnl.Threshold(total, "value", 3, ">=", (0, 0))}
    net, _ = gx.from_psyneulink(fan(total), termination_processing=ending)
    np.testing.assert_array_equal(net.run([[2], [0], [1]])[net.outputs[0]], [[4], [np.nan], [3]])
