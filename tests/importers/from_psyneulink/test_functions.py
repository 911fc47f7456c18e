"""Functions, ports, integrators and noise."""

import math

import numpy as np
import pytest
from scipy import stats

import graphc as gx
from tests.conftest import MODES
from tests.importers.from_psyneulink.models import layer, pnl
from tests.importers.from_psyneulink.trials import assert_trials_alike, by_name, fan, noise


def with_ports(name, *functions, size=4, variable=(pnl.OWNER_VALUE, 0)):
    """Ports cost PsyNeuLink less to make than mechanisms do."""
    ports = [{pnl.VARIABLE: variable, pnl.FUNCTION: function} for function in functions]
    return pnl.TransferMechanism(name=name, input_shapes=size, output_ports=ports)


def test_transfer_and_selection_functions_and_the_standard_ports():
    size = {"default_variable": np.zeros(4)}
    first = with_ports(
        "first",
        pnl.Exponential(rate=0.5, bias=0.1, scale=2, offset=1, **size),
        pnl.Normalize(**size),
        pnl.OneHot(mode=pnl.ARG_MIN_ABS, **size),
        pnl.OneHot(direction="max", tie=pnl.LAST, indicator=True, **size),
        pnl.Reduce(weights=[1, -1, 2, 3], operation=pnl.PRODUCT, **size),
        pnl.MatrixTransform(matrix=noise(4, 2), normalize=True, **size),
        pnl.Stability(metric=pnl.ENERGY, matrix=noise(4, 4), normalize=True, **size),
    )
    standard = [pnl.MEDIAN, pnl.STANDARD_DEVIATION, pnl.MAX_ABS_ONE_HOT, pnl.MAX_VS_NEXT, "ENERGY"]
    second = pnl.LCAMechanism(input_shapes=4, output_ports=[pnl.RESULT, *standard])
    gaussian = layer("gaussian", 4, pnl.Gaussian(standard_deviation=2, bias=0.3))
    inputs = {first: [*noise(2, 4), [1, 1, 0, -0.5]]}
    assert_trials_alike(
        fan(first, second, gaussian, layer("dropout", 4, pnl.Dropout())), inputs, MODES
    )


def test_combinations_and_distances_of_two_senders():
    a, b = layer("a", 3, pnl.Logistic()), layer("b", 3, pnl.Logistic())
    metrics = pnl.EUCLIDEAN, pnl.CORRELATION, pnl.CROSS_ENTROPY, pnl.MAX_ABS_DIFF
    pair = {"default_variable": np.ones((2, 3))}
    functions = [
        *(pnl.Distance(metric=metric, normalize=True, **pair) for metric in metrics),
        pnl.Concatenate(scale=2, **pair),
        pnl.CombineMeans(operation=pnl.PRODUCT, **pair),
        pnl.PredictionErrorDeltaFunction(gamma=0.9, **pair),
    ]
    both = with_ports("both", *functions, size=[3, 3], variable=pnl.OWNER_VALUE)
    weighed = pnl.ObjectiveMechanism(monitor=[(a, 2, 3), (b, -1, 1)])
    error = pnl.ComparatorMechanism(sample=a, target=b, output_ports=[pnl.OUTCOME, "MSE"])
    comp = pnl.Composition()
    comp.add_nodes([a, b, both, weighed, error])
    for sender, port in zip((a, b), both.input_ports, strict=True):
        comp.add_projection(sender=sender, receiver=port)
    assert_trials_alike(comp, {a: noise(3, 3), b: -(noise(3, 3) ** 2)})


def test_integrators_go_on_from_where_they_stand_and_reset():
    source, size = layer("source", 2), {"default_variable": np.zeros(2)}
    functions = [
        pnl.AccumulatorIntegrator(rate=0.5, increment=[1, 2], noise=0.1, **size),
        pnl.InteractiveActivationIntegrator(rate=0.3, decay=0.1, rest=0.2, **size),
        pnl.OrnsteinUhlenbeckIntegrator(decay=-0.5, time_step_size=0.1, **size),
        pnl.FitzHughNagumoIntegrator(**size),
        pnl.DualAdaptiveIntegrator(operation=pnl.S_MINUS_L, **size),
    ]
    mechanisms = [pnl.IntegratorMechanism(function=x, input_shapes=2) for x in functions]
    simple = pnl.TransferMechanism(
        input_shapes=2,
        integrator_mode=True,
        integrator_function=pnl.SimpleIntegrator,
        initial_value=[[0.5, -0.5]],
        noise=[0.1, 0.2],
        clip=(-0.4, 0.9),
        reset_stateful_function_when=pnl.AtTrial(2),
    )
    comp, inputs = fan(source, *mechanisms, simple), {source: noise(4, 2)}
    comp.run({source: [[1, 1]]})
    assert_trials_alike(comp, inputs)


def test_mechanisms_that_run_until_they_finish():
    source = layer("source", 2)
    settling = {"input_shapes": 2, "integrator_mode": True, "termination_threshold": 0.05}
    outputs = [pnl.RESULT, pnl.DECISION_INDEX, pnl.DECISION_TIME]
    mechanisms = [
        pnl.RecurrentTransferMechanism(hetero=-0.3, has_recurrent_input_port=True, **settling),
        pnl.TransferMechanism(max_executions_before_finished=3, **settling),
        pnl.LCAMechanism(
            input_shapes=2,
            threshold=0.1,
            threshold_criterion=pnl.MAX_VS_NEXT,
            output_ports=outputs,
            reset_stateful_function_when=pnl.AtTrialStart(),
        ),
    ]
    assert_trials_alike(fan(source, *mechanisms), {source: [[1, 0], [0, 2], [0.5, -1]]}, ["llvm"])


def test_the_analytic_diffusion():
    outputs = [x[pnl.NAME] for x in pnl.DDM.standard_output_ports[1:]]
    function = pnl.DriftDiffusionAnalytical(drift_rate=0.7, starting_value=0.2, threshold=0.8)
    ddm = pnl.DDM(function=function, output_ports=outputs)
    # Without drift, the higher moments are mostly rounding error.
    flat = pnl.DDM(output_ports=outputs[:4])
    comp = pnl.Composition()
    comp.add_nodes([ddm, flat])
    assert_trials_alike(
        comp, {ddm: [[1.0], [-0.4], [400.0]], flat: [[0.0], [1e-9], [1e-3]]}, ["llvm"]
    )


def test_noise_has_its_distributions():
    kinds = {
        pnl.NormalDist(mean=1, standard_deviation=2): stats.norm(1, 2),
        pnl.UniformDist(low=-1, high=3): stats.uniform(-1, 4),
        pnl.ExponentialDist(beta=2): stats.expon(scale=2),
        pnl.GammaDist(scale=2, dist_shape=0.6): stats.gamma(0.6, scale=2),
        pnl.WaldDist(scale=2, mean=3): stats.invgauss(3 / 2, scale=2),
    }
    noisy = pnl.TransferMechanism(input_shapes=5, noise=list(kinds))
    leaky = pnl.LCAMechanism(
        input_shapes=2,
        function=pnl.Linear,
        noise=pnl.NormalDist(),
        time_step_size=0.25,
        reset_stateful_function_when=pnl.AtTrialStart(),
    )
    chooser = layer("chooser", 2, pnl.SoftMax(output=pnl.PROB_INDICATOR))
    ddm = pnl.DDM(output_ports=[pnl.DECISION_OUTCOME, pnl.PROBABILITY_UPPER_THRESHOLD])
    comp = pnl.Composition()
    comp.add_nodes([noisy, leaky, chooser, ddm])
    trial = {noisy: np.zeros(5), leaky: [0, 0], chooser: [0, math.log(3)], ddm: [0.1]}
    net, _ = gx.from_psyneulink(comp)
    draws = net.run(by_name({x: [row] * 4000 for x, row in trial.items()}))

    columns = [*draws[f"{noisy.name} [OUTPUT]"].T, *draws[f"{leaky.name} [OUTPUT]"].T]
    for column, law in zip(columns, [*kinds.values(), *[stats.norm(0, 0.5)] * 2], strict=True):
        assert stats.kstest(column, law.cdf).pvalue > 1e-4
    assert np.abs(np.corrcoef(columns) - np.eye(7)).max() < 0.07
    assert draws[f"{chooser.name} [OUTPUT]"].mean(0) == pytest.approx([0.25, 0.75], abs=0.03)
    assert draws[f"{ddm.name}:0"].mean() == pytest.approx(draws[f"{ddm.name}:1"][0, 0], abs=0.03)


def branching(x, level=0.2):
    if x[0] > level and x[1] < 0:
        return [math.exp(x[0]), max(x)]
    return np.array([float(x[2]), min(x[0], int(3 * x[1]))], float)


def in_place(x):
    y = np.zeros(3) if isinstance(x, np.ndarray) else np.ones(3)
    y[0] += np.dot(x, x)
    y[1:] = np.where(x > 0, np.sqrt(abs(x)), 0)[:2]
    x[x < 0] = 0
    return np.append(y, [x.sum(), np.linalg.norm(x)])


def test_users_functions():
    first = with_ports("first", branching, in_place, lambda x: np.sort(x)[::-1].cumsum(), size=3)
    reader = layer("reader", 2, lambda x, context: x * first.parameters.value.get(context)[0][2])
    assert_trials_alike(fan(first, reader), {first: [*noise(3, 3), [0.5, -1, 2]]}, MODES)
