"""Tables as people hold them give the fit of clean arrays, or an error with the column and row."""

import numpy as np
import pandas as pd
import pytest

import graphc as gx
from tests.fitting.test_optima import close, fitted, regression

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def table(**changes):
    columns = {
        "subject": [*"babacbca"],
        "block": [2, 1, 1, 2, 1, 2, 1, 1],
        "condition": [0, 1, 1, 0, 0, 1, 0, 0],
        "x": [1.0, 2, 4, 8, 16, 32, 64, 128],
        "note": "unused",
    }
    return pd.DataFrame(columns | changes).set_axis(range(10, 90, 10))


def means(shape=()):
    """A mean for each condition, of the trials that were not missed."""
    net = gx.Composition(dtype="float64")
    x, condition = net.input("x", shape), net.input("condition", shape, "int64")
    error = gx.where(gx.isnan(x), 0, x) - net.parameter("mean", [0.5, 0.5])[condition]
    net.node("nll", gx.where(gx.isnan(x), 0, error**2 / 2 + 1))
    return net


def first_rows():
    """The mean of the examples' first rows, each less a number that the example has once."""
    net = gx.Composition(dtype="float64")
    first = net.input("x", "trial")[0] - net.input("block", ())
    net.node("nll", (first - net.parameter("w", 0.0)) ** 2)
    return net


@pytest.mark.parametrize("shape", [(), "trial"])
@pytest.mark.parametrize(
    "held",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype({"subject": pd.CategoricalDtype([*"abzc"])}),
        lambda frame: frame.set_index(["subject", "condition"]),
    ],
)
def test_a_weight_by_condition_with_missed_trials(shape, held):
    frame = table(x=[1, 2, 4, 8, 16, np.nan, 64, 128])
    fit = fitted(means(shape), held(frame), by="subject")
    assert fit.groups.tolist() == fit.to_frame().index.tolist() == [*"abc"]
    close(fit.estimates["mean"], [[68, 2], [1, 4], [40, 0.5]])
    close(fit.standard_errors["mean"], np.array([[2, 1], [1, 1], [2, np.nan]]) ** -0.5)
    close(fit.bic, 2 * fit.objective + 2 * np.log([3, 2, 2]))


def test_several_columns_make_the_groups():
    fit = fitted(first_rows(), table(), by=["subject", "block"])
    assert fit.groups.tolist() == [("a", 1), ("a", 2), ("b", 1), ("b", 2), ("c", 1)]
    close(fit.estimates["w"], [1, 6, 3, -1, 15])
    close(fit.to_frame().loc[("b", 1), "w"], 3)


def test_sequence_cuts_a_group_into_examples():
    frame, expected = table(), [3.5, 1, 15]
    close(fitted(first_rows(), frame, by="subject", sequence="block").estimates["w"], expected)
    parts = gx.each(part for _, part in frame.groupby("subject"))
    close(fitted(first_rows(), parts, sequence="block").estimates["w"], expected)
    close(fitted(first_rows(), frame, sequence="block").estimates["w"], 0)


def test_vectors_and_sequences_in_cells():
    frame = pd.DataFrame({"x": [[1, 0], [0, 1], [1, 1]], "y": [1, 2, 3], "block": 1})
    close(fitted(regression(2), frame).estimates["w"], [[1, 2]])
    close(fitted(first_rows(), frame.assign(x=[[1], [2, 0], [6]])).estimates["w"], 2)


@pytest.mark.parametrize(
    ("net", "frame", "options", "message"),
    [
        (means(), table(subject=[*"ab", None, *"acbca"]), {}, r"'subject' is missing.*index 30"),
        (means(), table(x=[1, 2, "n/a", 4, 5, 6, 7, 8]), {}, r"column 'x'.*index 30.*'n/a'"),
        (means(), table(condition=[0, 1, None, *[0] * 5]), {}, r"'condition'.*missing.*index 30"),
        (means(), table(condition=[0, 1, 0.5, *[0] * 5]), {}, r"'condition'.*index 30\) has 0.5"),
        (means(), table(condition=[0, 1, 2, *[0] * 5]), {}, r"index 30.*'condition' holds 2"),
        (means("t"), table(condition=[0, 1, 2, *[0] * 5]), {}, r"index 30.*'condition' holds 2"),
        (means(), table(condition=pd.Categorical([*"xy"] * 4)), {}, r"'condition'.*index 10"),
        (means(), table().drop(columns="x"), {}, "no column 'x'"),
        (means(), table()[:0], {}, "no rows"),
        (means(), table(), {"sequence": "block"}, "each row is an example already"),
        (means(), table(), {"by": "subjet"}, "no column 'subjet'"),
        (first_rows(), table(), {}, r"'block' has 1 in .*index 20.*2 in .*index 40"),
        (regression(2), table(y=0), {}, r"shape \(2,\) from each row, but column 'x'"),
    ],
)
def test_what_is_ambiguous_is_refused(net, frame, options, message):
    with pytest.raises(gx.InputError, match=message):
        fitted(net, frame, **{"by": "subject", **options})


def test_an_index_that_only_a_step_checks_is_traced_to_its_row():
    net = gx.Composition()
    net.node("nll", net.parameter("w", [1.0, 2.0])[gx.astype(net.input("x", "t"), int)] ** 2)
    with pytest.raises(gx.InputError, match=r"index 60.*'x' holds NaN"):
        fitted(net, table(x=[0, 1, 0, 1, 0, np.nan, 0, 1]), by="subject")


def test_a_nan_that_is_masked_after_its_use_stays_out_of_the_gradient(mode):
    net = gx.Composition(dtype="float64")
    rate, other = net.parameter("rate", 0.5, bounds=(0, 1)), net.input("other", "trial")

    def trial(value, x):
        new, term = value + rate * (x - value), (gx.log(x) - gx.log(value)) ** 2
        return gx.where(gx.isnan(x), value, new), gx.where(gx.isnan(x), 0, term)

    net.node("nll", gx.scan(trial, 1.0, net.input("x", "trial"))[1] * other)
    x = [2, 3, np.nan, 2, 4, 3, np.nan, 3, 1, 2, 2, 3]
    frame = pd.DataFrame({"id": [*"aaaaaabbbbcc"], "x": x, "other": [*[1] * 11, np.nan]})
    with pytest.warns(RuntimeWarning, match=r"for 'c', of 3.*row 11, column 'other' holds NaN"):
        fit = fitted(net, frame, by="id", execution_mode=mode)
    clean = fitted(net, frame[:10].dropna(), by="id").to_frame()
    pd.testing.assert_frame_equal(fit.to_frame()[:2], clean)
    assert np.isnan(fit.estimates["rate"][2]) and not fit.converged[2]


def test_a_frame_may_be_the_matrix_of_the_only_input():
    net = gx.Composition()
    net.node("nll", (net.input("x", 2) - net.parameter("w", [0, 0])) ** 2)
    close(fitted(net, pd.DataFrame({"x": [1, 3], "y": [2, 6]})).estimates["w"], [[2, 4]])
