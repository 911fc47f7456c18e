"""What a modeler tries first gives the right fit, or says what to change."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import graphc as gx
from tests.fitting.test_optima import close, fitted, normal, of_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TIMES = pd.DataFrame({"id": [*"ababab"], "rt": [1, np.nan, 2, 3, 3, -1]}, index=[*"uvwxyz"])


def waiting(shape=(), is_summed=False, has_state=False):
    net = gx.Composition(dtype="float64")
    rt, scale = net.input("rt", shape), net.parameter("scale", 1.0, bounds=(0, None))
    if has_state:
        count = net.state("count", 0.0)
        net.update(count, lambda count: count + 1)
        scale = scale + count / 100
    terms = gx.where(gx.isnan(rt), 0, -gx.stats.expon.logpdf(rt, scale=scale))
    net.node("nll", gx.sum(terms) if is_summed else terms)
    return net


@pytest.mark.parametrize(
    ("model", "place"),
    [
        ({}, "row 5"),
        ({"shape": "trial"}, "row 5"),
        ({"has_state": True}, "row 5"),
        ({"shape": "trial", "is_summed": True}, "the example that begins in row 1"),
    ],
)
def test_an_impossible_trial_is_named_and_a_missed_one_is_not_blamed(model, place):
    with pytest.warns(RuntimeWarning, match=f"For 'b'.*infinite in {place} "):
        assert fitted(waiting(**model), TIMES, by="id").converged.tolist() == [True, False]


def test_an_impossible_example_is_named():
    with pytest.warns(RuntimeWarning, match="For 1.*infinite in example 2"):
        fitted(waiting(), gx.each([[1.0], [1.0, 2, -1]]))


def test_a_term_without_a_slope_gets_a_remedy():
    net = of_weights(lambda w: gx.sqrt(w * np.arange(2)) + (w - 1) ** 2, 2.0)
    with pytest.warns(RuntimeWarning, match="gradient was not finite.*mask those terms"):
        fitted(net)


def test_a_float32_model_stays_within_its_bounds_as_they_were_written():
    net = gx.Composition()
    w = net.parameter("w", [0.05, 0.05, 0.1], bounds=(0.01, 0.1))
    net.node("nll", (w - np.array([-1, 1, 1])) ** 2)
    fit = fitted(net)
    assert fit.estimates["w"].tolist() == [[0.01, 0.1, 0.1]] and fit.converged.all()


@pytest.mark.parametrize("collect", [dict, lambda terms: [x for _, x in terms]])
def test_a_prior_may_be_a_collection_of_terms(collect):
    net = gx.Composition(dtype="float64")
    net.node("nll", (net.parameter("a", [0.0, 0]) + net.parameter("b", 0.0) - 4) ** 2 / 2)
    standard = gx.stats.norm(0, 1)
    fit = fitted(net, log_prior=lambda p: collect([(x, standard.logpdf(x=p[x])) for x in p]))
    close(fit.estimates["a"], [[1, 1]], 1e-8)
    close(fit.objective, 1 - stats.norm.logpdf([1, 1, 2]).sum())


def test_a_column_in_place_of_its_name_is_refused():
    with pytest.raises(gx.InputError, match="`by` takes names of columns"):
        fitted(normal(), TIMES.rename(columns={"rt": "x"}), by=TIMES["id"])
