"""The models that come with PsyNeuLink, trial by trial."""

import numpy as np
import pytest

import graphc as gx
from tests.conftest import MODES
from tests.helpers import close
from tests.importers.from_psyneulink.models import pnl
from tests.importers.from_psyneulink.trials import (
    assert_trials_alike,
    by_name,
    published,
    stability_flexibility,
)


def repeated(trial, count):
    return {mechanism: [row] * count for mechanism, row in trial.items()}


def test_botvinick_from_where_it_stands():
    model = published("Botvinick_conflict_monitoring_model", "reset_response_weights")
    comp = model.System_Conflict_Monitoring
    model.set_response_weights_to_zero()
    comp.run(model.CN_trial_initialize_input, num_trials=2)
    model.reset_response_weights()
    assert_trials_alike(comp, repeated(model.CN_incongruent_trial_input, 3))


def test_cohen_and_huston_until_a_response():
    model = published("Cohen_Huston1994", "CN_congruent_trial_input")
    comp, layer = model.Bidirectional_Stroop, model.response_layer
    ending = {pnl.TimeScale.TRIAL: pnl.Threshold(layer, "value", 0.48, "<=", (0, 1))}
    inputs = repeated(model.CN_congruent_trial_input, 2)
    net = assert_trials_alike(comp, inputs, ["llvm"], termination_processing=ending)
    net.reset_state()
    passes = net.run(by_name(inputs), outputs=f"{comp.name} [PASSES]")[f"{comp.name} [PASSES]"]
    assert passes.tolist() == [layer.parameters.num_executions.get(comp).run, 0]


def test_the_horse_race_which_counts_the_rows_of_a_log():
    model = published("Cohen_Huston1994_horse_race", "CN_incongruent_trial_input")
    comp, limit = model.Bidirectional_Stroop, pnl.While(model.terminate_num_executions, 7)
    comp.run(model.CN_initialize_input, num_trials=2)
    ending = {pnl.TimeScale.TRIAL: pnl.Or(model.terminate_trial[pnl.TimeScale.TRIAL], limit)}
    inputs = repeated(model.CN_incongruent_trial_input, 1)
    assert_trials_alike(comp, inputs, termination_processing=ending)


def test_kalanthroff_with_its_own_functions():
    model = published("Kalanthroff_PCTC_2018", "congruent_input", "--threshold", "0.003")
    model.color_input_weights.parameters.matrix.set(9 * np.eye(2))
    assert_trials_alike(model.PCTC, repeated(model.congruent_input, 3))
    inputs = repeated(model.congruent_input, 1)
    assert_trials_alike(model.PCTC, inputs, termination_processing=model.terminate_trial)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("GilzenratModel", ["--noise-stddev", "0"]), ("Nieuwenhuis2005Model", [])],
)
def test_the_locus_coeruleus_sets_gains(name, arguments):
    model = published(name, "trials" if arguments else "num_time_steps", *arguments)
    stimuli = np.eye(len(model.input_layer.defaults.variable[0]))[[0, 0, 1, 1, 0, 1]]
    assert_trials_alike(model.task, {model.input_layer: stimuli})


def assert_a_typical_run(comp, inputs, statistics):
    """Statistics of one noisy run of PsyNeuLink's lie among those of many of the import's."""
    net, _ = gx.from_psyneulink(comp)
    runs = net.run(by_name(inputs), repeats=400, seed=0)
    comp.run(inputs)
    for place, name in enumerate(net.outputs):
        ours = np.array([statistics(run) for run in runs[name]])
        theirs = statistics(np.array([trial[place] for trial in comp.results], float))
        assert (ours.std(axis=0) > 0).all()
        assert (abs(theirs - ours.mean(axis=0)) < 5 * ours.std(axis=0)).all(), name


def test_gilzenrat_with_its_noise():
    model = published("GilzenratModel", "trials")
    inputs = {model.input_layer: np.eye(2)[[0] * 80]}
    assert_a_typical_run(model.task, inputs, lambda x: [x.mean(), np.log(np.diff(x, axis=0).std())])


def test_a_noisy_diffusion_to_a_threshold():
    steps = pnl.DriftDiffusionIntegrator(rate=0.7, noise=0.8, threshold=1, time_step_size=0.2)
    decision = pnl.DDM(function=steps, reset_stateful_function_when=pnl.AtTrialStart())
    inputs = {decision: np.ones((150, 1))}
    assert_a_typical_run(pnl.Composition([decision]), inputs, lambda x: [x.mean(), x.std()])


@pytest.mark.parametrize("steps_together", [False, True])
def test_stability_and_flexibility(steps_together):
    model = stability_flexibility(steps_together=steps_together)
    assert_trials_alike(model.comp, model.inputs, MODES if steps_together else ["llvm"])


def test_ego_learns_from_its_own_input():
    model = published("Giallanza2024_EGO_Study2", "construct_model")
    comp, state = model.construct_model(memory_capacity=5, state_size=3, num_optimization_steps=2)
    states = np.eye(3)[[0, 1, 2, 0, 1]]
    net, options = gx.from_psyneulink(comp)
    retain = dict.fromkeys(("losses", "outputs"), "optimization_step")
    history = net.learn({state.name: states}, retain=retain, **options)
    comp.learn({state: states}, execution_mode=pnl.ExecutionMode.PyTorch)
    close(history.losses, np.ravel(comp.torch_losses), 1e-7)
    for projection in comp.projections:
        if projection.name in net.state_dict():
            close(net.state_dict()[projection.name], projection.parameters.matrix.get(comp), 1e-7)
    predictions = history.outputs[net.outputs[2]]
    close(np.reshape(predictions, (-1, 3)), comp.results[:, 2].astype(float), 1e-7)
