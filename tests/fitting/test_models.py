"""What a fit makes of states, noise, shared weights and failures, and what it returns."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import graphc as gx
from examples import q_learning
from tests.fitting.test_optima import close, fitted, normal, of_weights, regression
from tests.interrupting import is_interrupted

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def stateful_q_learning():
    net = gx.Composition(dtype="float64")
    chosen, reward = gx.one_hot(net.input("choice", (), "int64"), 2), net.input("reward", ())
    alpha, beta = (
        net.parameter("alpha", 0.5, bounds=(0, 1)),
        net.parameter("beta", 3, bounds=(0, 20)),
    )
    values, seen = net.state("values", np.zeros(2)), net.state("seen", 0)
    net.node("nll", gx.where(seen >= 0, -gx.sum(chosen * gx.log_softmax(beta * values)), 0))
    net.update(values, lambda old: old + chosen * alpha * (reward - old))
    net.update(seen, lambda old: old + 1)
    return net


def test_a_state_goes_from_trial_to_trial_with_its_gradient(mode):
    trials, net = q_learning.simulate(subjects=3, trials=30)[0][:-1], stateful_q_learning()
    fit = fitted(net, trials, by="subject", execution_mode=mode)
    scanned = fitted(q_learning.build(), trials, by="subject")
    close(fit.to_frame().astype(float), scanned.to_frame().astype(float), 1e-7)
    first = fit.population[0].run(trials[trials.subject == 0], execution_mode="numpy")
    close(first["nll"].sum(), fit.objective[0])


def test_a_state_between_ragged_examples_is_refused():
    net = gx.Composition()
    x, last = net.input("x", "t"), net.state("last", 0.0)
    net.node("nll", (x - last - net.parameter("w", 0.0)) ** 2)
    net.update(last, lambda old: gx.mean(x))
    close(fitted(net, [[1.0, 3.0]]).estimates["w"], 2)
    with pytest.raises(gx.InputError, match=r"state 'last'.*gx\.scan"):
        fitted(net, [[1.0], [2.0, 3.0]])


def test_noise_is_that_of_a_seeded_run_and_dropout_and_batch_norm_rest(mode):
    net, x = gx.Composition(dtype="float64"), np.random.default_rng(0).normal(3, 1, (20, 1))
    h = net.add("norm", gx.nn.BatchNorm(1, affine=False))(net.input("x", 1))
    h = net.node("h", net.add("drop", gx.nn.Dropout(0.5))(h) + gx.random.normal(1))
    net.node("nll", (h - net.parameter("w", 0.0)) ** 2)
    fit = fitted(net, gx.each([x, x[:5]]), seed=7, restarts=2, execution_mode=mode)
    drawn = net.run(x, outputs="h", seed=7, execution_mode="numpy")["h"]
    close(fit.estimates["w"], [drawn.mean(), drawn[:5].mean()])


def test_frozen_and_shared_weights():
    inner, net = gx.Composition(dtype="float64"), gx.Composition(dtype="float64")
    inner.node("y", inner.input("x", ()) * inner.parameter("gain", 1.0))
    x, fixed = net.input("x", ()), net.parameter("fixed", 2.0, trainable=False)
    pinned = net.parameter("pinned", 3.0, bounds=(3, 3))
    twice = net.add("a", inner)(x)["y"] + net.add("b", inner)(x)["y"]
    held = net.add("held", gx.nn.Linear(1, 1).freeze())(fixed[None])[0]
    net.load_state_dict({"held.weight": [[1]], "held.bias": [1]}, strict=False)
    net.node("nll", (twice - held - pinned) ** 2 / 2)
    fit = fitted(net, [1.0], log_prior=lambda p: 0 * p["fixed"])
    assert {name: x[0] for name, x in fit.estimates.items()} == pytest.approx(
        {"pinned": 3, "a.gain": 3}
    )
    close([fit.standard_errors["a.gain"], fit.aic], [[0.5], [2]])


def test_the_model_is_left_as_it_was_even_by_ctrl_c():
    net, x = normal(), np.arange(5.0)
    whole = fitted(net, x, restarts=2).to_frame()
    for countdown in 300, 1000, 2000:
        assert is_interrupted(countdown, fitted, net, x, restarts=2)
    assert net.state_dict() == {"mean": 0, "spread": 1}
    pd.testing.assert_frame_equal(fitted(net, x, restarts=2).to_frame(), whole)


def test_a_group_that_fails_leaves_the_others_as_they_would_be_alone(mode):
    frame = pd.DataFrame({"id": [*"aabbcc"], "x": [1, 2, 3, np.nan, 4, 4]}, index=[*"uvwxyz"])
    message = r"for 'b', 'c', of 3 groups.*For 'b'.*index 'x'.*column 'x' holds NaN"
    with pytest.warns(RuntimeWarning, match=message):
        fit = fitted(normal(), frame, by="id", restarts=2, execution_mode=mode)
    assert fit.converged.tolist() == [True, False, False]
    assert fit.to_frame().loc["b"].drop("converged").isna().all()
    close([fit.estimates["mean"][0], fit.estimates["spread"][0]], [1.5, 0.5])
    assert "3 groups, of which 1 converged" in str(fit)


def test_data_that_groups_share():
    x = np.random.default_rng(0).normal(size=(9, 2))
    weights = np.array([[1.0, 2], [3, 4], [5, 6]])
    close(fitted(regression(2), {"x": x, "y": gx.each(weights @ x.T)}).estimates["w"], weights)


def test_the_result_is_copied_printed_and_plotted(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MPLBACKEND", "agg")
    net, name = gx.Composition(), r"$\nonsense{$"
    net.node("nll", (net.input("x", ()) - net.parameter(name, np.zeros(2))) ** 2 / 2)
    frame = pd.DataFrame({name: [name, name, "b"], "x": [1, 3, 5]})
    fit = fitted(net, frame, by=name, progress=True)
    assert "2/2" in capsys.readouterr().err and f"{name}[1]" in str(fit)
    table = fit.to_frame()
    weights = [f"{name}[{i}]{suffix}" for i in (0, 1) for suffix in ("", "_se")]
    assert list(table) == [*weights, "objective", "aic", "bic", "converged"]
    close(table.loc["b", weights].astype(float), [5, 1, 5, 1])
    for twin in pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit):
        pd.testing.assert_frame_equal(twin.to_frame(), table)
        close(twin.population.state_dict()[name], [[2, 2], [5, 5]])
    axes = fit.plot(tmp_path / "fit.png")
    assert [ax.get_ylabel() for ax in axes] == weights[::2] and (tmp_path / "fit.png").exists()


def test_too_many_weights_for_a_hessian():
    fit = fitted(of_weights(lambda w: (w - np.arange(5000)) ** 2, np.zeros(5000)))
    close(fit.estimates["w"][0], np.arange(5000), atol=1e-6)
    assert fit.to_frame().shape == (1, 5004) and "4,980 more" in str(fit)
    with pytest.raises(gx.InputError, match="more than 4,096 weights"):
        fit.standard_errors["w"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimize": "nl"}, "Did you mean 'nll'"),
        ({"restarts": 0}, "`restarts` must be"),
        ({"by": "subject"}, "`by` names columns of a pandas DataFrame"),
        ({"log_prior": 3}, "must be a function"),
        ({"log_prior": lambda p: None}, "returned None"),
        ({"log_prior": lambda p: p["men"]}, "Did you mean 'mean'"),
        ({"log_prior": lambda p: p["mean"] * gx.random.normal(())}, "reads an input or noise"),
        ({"data": gx.each([[1.0], []])}, "member 1: there are no examples"),
        ({"data": gx.each([])}, "no group"),
        ({"net": of_weights(gx.stop_gradient, 1.0), "data": {}}, "nothing to fit"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(gx.InputError, match=message):
        gx.fit(**{"net": normal(), "data": [1.0, 2.0], "minimize": "nll", **options})
