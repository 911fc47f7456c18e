"""Each call of `net.run` is one `comp.run`, to whatever counts within a run or counts runs."""

import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import close
from tests.importers.from_psyneulink.models import pnl
from tests.importers.from_psyneulink.test_scheduling import counter
from tests.importers.from_psyneulink.trials import assert_same_nodes, fan, run_in_psyneulink

RUN = pnl.TimeScale.RUN
NUMPY = {"execution_mode": "numpy"}


def scheduled():
    """A counter for each way to count, one that resets, one that is controlled, and nested ones."""
    source = pnl.ProcessingMechanism(name="source")
    conditions = [
        pnl.AtTrial(0),
        pnl.AtRun(2),
        pnl.BeforeNCalls(source, 3, time_scale=RUN),
        pnl.AfterNTimeSteps(3, time_scale=RUN),
        pnl.AtTrial(3, time_scale=pnl.TimeScale.LIFE),
        pnl.Condition(lambda: source.num_executions.run == 2),
        pnl.Condition(lambda scheduler, context: scheduler.get_clock(context).time.run == 1),
    ]
    counters = [counter(f"counter {i}") for i in range(len(conditions))]
    resetting = counter("resetting", reset_stateful_function_when=pnl.AtTrial(0))
    inner = pnl.Composition([counter("nested", reset_stateful_function_when=pnl.AtTrial(1))])
    comp = fan(source, *counters, resetting)
    comp.add_linear_processing_pathway([source, inner])
    signal = pnl.ControlSignal(modulates=("intercept", source), modulation=pnl.ADDITIVE)
    comp.add_controller(pnl.ControlMechanism(monitor_for_control=resetting, control_signals=signal))
    comp.controller_mode, comp.controller_time_scale = pnl.BEFORE, RUN
    comp.scheduler.add_condition_set(dict(zip(counters, conditions, strict=True)))
    comp.termination_processing = {pnl.TimeScale.TRIAL: pnl.AfterNPasses(1)}
    return comp, source


def test_several_runs(tmp_path):
    comp, source = scheduled()
    net, _ = gx.from_psyneulink(comp)
    net.save(tmp_path / "net.safetensors")
    nets = [(net, "numpy"), (gx.load(tmp_path / "net.safetensors"), "llvm")]
    for run, trials in enumerate([[[0.5], [0.2]], [[0.7], [0.3], [0.9]], [[0.4]], [[0.6], [0.1]]]):
        if run == 1:
            nets.append((gx.from_psyneulink(comp)[0], "torch-eager"))
        expected = run_in_psyneulink(comp, {source: trials})
        expected[comp.controller.name] = expected[comp.controller.name].reshape(-1, 1)
        for each, mode in nets:
            assert_same_nodes(each, {source: trials}, expected, mode)


@pytest.fixture(scope="module")
def summing():
    """It sums its inputs within a run, and a gain follows."""
    total = counter("total", reset_stateful_function_when=pnl.AtTrial(0))
    comp = pnl.Composition([total, gain := pnl.ProcessingMechanism(name="gain")])
    return gx.from_psyneulink(comp, parameters=[f"{gain.name}.slope"])[0]


def test_brief_calls_members_and_modules_count_from_0(summing):
    (output,), ones = summing.outputs, np.ones((3, 1))
    members, module = gx.Population.repeat(summing, 2), pickle.dumps(summing.to_torch())
    module = pickle.loads(module)
    for _ in range(4):
        close(summing.run_one(ones[0])[output], [1])
        close(members.run(ones, **NUMPY)[output], [ones.cumsum(0)] * 2)
        close(module(torch.ones(1, 1, dtype=torch.float64))[output].detach(), [[1]])


@pytest.mark.parametrize("restore_best", [False, True])
def test_a_call_of_learn_is_one_run(summing, restore_best):
    ones, options = np.ones((2, 1)), {"epochs": 2, "restore_best": restore_best, **NUMPY}
    members = gx.Population.repeat(summing, 2)
    for _ in range(2):
        alone = summing.learn(ones, 0 * ones, optimizer=gx.SGD(0), **options)
        for history in alone, *members.learn(ones, 0 * ones, optimizer=gx.SGD(0), **options):
            close(history.losses, [1, 4, 9, 16])


def test_a_model_that_counts_nothing_has_no_state():
    comp = pnl.Composition([pnl.ProcessingMechanism(), pnl.ProcessingMechanism()])
    assert len(gx.from_psyneulink(comp)[0].state_dict()) == 1  # its matrix
