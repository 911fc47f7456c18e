"""Numbers of mechanisms as weights."""

import numpy as np
import pytest

import graphc as gx
from tests.helpers import close
from tests.importers.from_psyneulink.models import layer, pnl
from tests.importers.from_psyneulink.trials import (
    assert_same_nodes,
    assert_trials_alike,
    by_name,
    fan,
    noise,
    run_in_psyneulink,
    stability_flexibility,
)


def test_a_population_sweeps_them_and_they_go_back(tmp_path):
    model = stability_flexibility()
    control, decision = model.control.name, model.decision.name
    changes = {
        f"{control}.gain": 2.0,
        f"{control}.competition": 4.0,
        f"{control}.leak": 1.0,
        f"{decision}.threshold": 0.02,
    }
    net, _ = gx.from_psyneulink(model.comp, parameters=changes)
    net.save(tmp_path / "model.graphc")
    population = gx.Population.repeat(gx.load(tmp_path / "model.graphc"), 2)
    swept = {name: [net.state_dict()[name], value] for name, value in changes.items()}
    population.load_state_dict(swept, strict=False)
    gx.to_psyneulink(population[1], model.comp)
    assert model.decision.function.threshold.base == 0.02
    assert model.control.recurrent_projection.matrix.base.tolist() == [[0, -4], [-4, 0]]

    expected = run_in_psyneulink(model.comp, model.inputs)
    assert_same_nodes(population[1], model.inputs, expected, "llvm")
    times = population.run(by_name(model.inputs), outputs=f"{decision}:1")[f"{decision}:1"]
    close(times[1], expected[f"{decision}:1"])
    assert np.all(times[0] > times[1])


def test_they_alone_learn_also_through_a_loop():
    source = layer("source", 2)
    settling = pnl.TransferMechanism(
        input_shapes=2,
        integrator_mode=True,
        integration_rate=0.1,
        termination_measure=pnl.TimeScale.TRIAL,
        termination_threshold=30,
        reset_stateful_function_when=pnl.AtTrialStart(),
    )
    name, x = f"{settling.name}.integration_rate", noise(3, 2)
    net = assert_trials_alike(fan(source, settling), {source: x}, parameters=name)
    _, gradients = net.gradients(x, minimize=settling.name, reduction="sum")
    assert list(gradients) == [name]
    close(gradients[name], 30 * 0.9**29 * x.sum())


def test_names_that_do_not_serve():
    unit = layer("unit", 2, pnl.Logistic(), pnl.TransferMechanism, integrator_mode=True)
    comp = fan(unit)
    for names, message in {
        ("gian",): r"no number of a mechanism.*\.gain'",
        ("offset",): "ambiguous.*offset-integrator_function",
        ("rate", "integration_rate"): "one number",
        ("initial_value",): "no trial depends",
    }.items():
        with pytest.raises(gx.InputError, match=message):
            gx.from_psyneulink(comp, parameters=[f"{unit.name}.{name}" for name in names])
    with pytest.raises(gx.InputError, match="`termination_processing` is a dict"):
        gx.from_psyneulink(comp, termination_processing=pnl.AtPass(1))
