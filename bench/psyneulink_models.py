"""Published models in PsyNeuLink's Python and LLVM modes, and imported. All are in float64."""

import warnings
from functools import partial

import numpy as np
import psyneulink as pnl
from contenders import least_time, timed

import graphc as gx
from tests.importers.from_psyneulink.trials import by_name, published, stability_flexibility

TRIALS = 1000
TRIALS_IN_PYTHON = 5
"""Python mode would take minutes for them all."""


def botvinick():
    model = published("Botvinick_conflict_monitoring_model", "CN_incongruent_trial_input")
    trial = model.CN_incongruent_trial_input
    return model.System_Conflict_Monitoring, {x: [row] * TRIALS for x, row in trial.items()}


def nieuwenhuis():
    model = published("Nieuwenhuis2005Model", "stim_list_dict")
    return model.task, {model.input_layer: model.time[:TRIALS]}


def stability_and_flexibility(noise=0.0):
    """The cue lasts 50 to 150 steps, and a decision takes about 100."""
    model, rng = stability_flexibility(noise=noise, threshold=0.25), np.random.default_rng(0)
    tasks = np.eye(2)[rng.integers(2, size=TRIALS)]
    stimuli, cues = rng.choice([-1.0, 1.0], (TRIALS, 2)), rng.integers(50, 150, (TRIALS, 1))
    return model.comp, dict(zip(model.inputs, (tasks, stimuli, cues), strict=True))


def _run(comp, inputs, mode, trials=TRIALS):
    comp.run({x: np.array(rows[:trials], float) for x, rows in inputs.items()}, execution_mode=mode)
    results = comp.results[-trials:]
    comp.parameters.results.set([], comp, override=True)  # or each run would copy all before it
    return results


def seconds_per_trial(name):
    """In PsyNeuLink's Python mode, in its LLVM mode, and in graphc's."""
    warnings.simplefilter("ignore")
    comp, inputs = globals()[name]()
    net, _ = gx.from_psyneulink(comp)
    in_python = partial(_run, comp, inputs, pnl.ExecutionMode.Python, TRIALS_IN_PYTHON)
    # Its LLVM mode cannot always go on from a run in Python mode, so it gets a model of its own.
    in_llvm = partial(_run, *globals()[name](), pnl.ExecutionMode.LLVMRun)
    in_graphc = partial(net.run, by_name(inputs), progress=False)
    ours, theirs = in_graphc(), in_python()
    for place, output in enumerate(net.outputs):
        expected = np.array([trial[place] for trial in theirs], float)
        np.testing.assert_allclose(ours[output][:TRIALS_IN_PYTHON], expected, rtol=1e-7)
    return (
        least_time(in_python, rounds=1) / TRIALS_IN_PYTHON,
        least_time(in_llvm, rounds=3) / TRIALS,
        least_time(in_graphc, rounds=3) / TRIALS,
    )


def sweep_seconds(side=16, trials=100):
    """A grid of gains and thresholds, by a loop over PsyNeuLink's LLVM mode and as a population."""
    warnings.simplefilter("ignore")
    comp, inputs = stability_and_flexibility(noise=0.1)
    (control,) = (x for x in comp.nodes if isinstance(x, pnl.LCAMechanism))
    (decision,) = (x for x in comp.nodes if isinstance(x, pnl.DDM))
    grid = np.meshgrid(np.linspace(1, 5, side), np.linspace(0.1, 0.4, side))
    gains, thresholds = (axis.ravel() for axis in grid)
    swept = {f"{control.name}.gain": gains, f"{decision.name}.threshold": thresholds}
    population = gx.Population.repeat(gx.from_psyneulink(comp, parameters=swept)[0], side**2)
    data = {name: rows[:trials] for name, rows in by_name(inputs).items()}

    def in_a_loop():
        for gain, threshold in zip(gains, thresholds, strict=True):
            control.function.parameters.gain.set(gain, comp)
            decision.function.parameters.threshold.set(threshold, comp)
            _run(comp, inputs, pnl.ExecutionMode.LLVMRun, trials)

    def as_a_population():
        population.load_state_dict(swept, strict=False)
        population.run(data, progress=False)

    _run(comp, inputs, pnl.ExecutionMode.LLVMRun, trials)  # compiles
    return timed(in_a_loop)[0], least_time(as_a_population, rounds=3)
