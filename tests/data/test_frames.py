"""Data frames in place of dicts, and their rows grouped into examples."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import graphc as gx
from graphc.frames import group_rows
from tests.helpers import close

TRIALS = pd.DataFrame(
    {
        "subject": ["s2", "s10", "s2", "s1", "s10"],
        "block": [2, 1, 1, 1, 1],
        "a": [1.0, 2, 3, 4, 5],
        "b": pd.array([10, 20, 30, 40, 50], "Int64"),
        "y": [0.0, 1, 0, 1, 1],
        "note": list("vwxyz"),
    },
    index=[7, 7, 3, 9, 8],
)
A, B = np.arange(1.0, 6), np.arange(10.0, 60, 10)


def model(**shapes):
    net = gx.Composition(dtype="float64")
    total = sum(gx.sum(net.input(name, shape)) for name, shape in shapes.items())
    net.node("y", net.parameter("w", 1.0) * total)
    return net


def test_run_takes_columns_by_name():
    for net, expected in (model(a=(), b=(1,)), A + B), (model(a=()), A), (model(b=(1,)), B):
        for _ in range(3):  # the last is a bound call
            close(net.run(TRIALS)["y"], expected)


@pytest.mark.parametrize("targets", [TRIALS, TRIALS[["y"]], TRIALS["y"], {"y": TRIALS["y"]}])
def test_learn_takes_columns_by_name(targets):
    net = model(a=(), b=())
    net.learn(TRIALS, targets, optimizer=gx.SGD(1e-4), minibatch_size=5)
    close(net.state_dict()["w"], 1 - 2e-4 * np.mean((A + B - TRIALS["y"]) * (A + B)))


def test_a_frame_to_minimize_on():
    net = model(a=(), b=())
    net.learn(TRIALS, minimize="y", validation=(TRIALS, None), optimizer=gx.SGD(0.1))
    close(net.state_dict()["w"], 1 - 0.1 * (A + B).sum())


def test_a_frame_that_fits_the_only_input_stays_its_features():
    close(model(a=(2,)).run(TRIALS[["a", "y"]])["y"], A + TRIALS["y"])


def test_cells_and_subcolumns_may_hold_vectors():
    cells = pd.DataFrame({"a": [[1, 2], [3, 4]], "b": [np.ones(3), np.ones(1)]})
    close(model(a=(2,), b=("t",)).run(cells)["y"], np.array([6, 8]))
    close(model(a=(2,)).run(cells)["y"], np.array([3, 7]))
    nested = pd.concat({"a": TRIALS[["a", "b"]], "b": TRIALS[["y"]]}, axis=1)
    close(model(a=(2,), b=(1,)).run(nested)["y"], A + B + TRIALS["y"])


def test_run_one_takes_the_rows_as_one_example():
    close(model(a=("t",), b=("t",)).run_one(TRIALS)["y"], (A + B).sum())


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array([1, None, 3], "Int64"), [1, np.nan, 3]),
        (pd.array([1.5, None, 3], "Float32"), [1.5, np.nan, 3]),
        (pd.array([True, None, False], "boolean"), [1, np.nan, 0]),
        (pd.array([True, True, False], "boolean"), [True, True, False]),
        (pd.array([2**60 + 1, 0, 0], "Int64"), [2**60 + 1, 0, 0]),
        (pd.Categorical([5, None, 2]), [5, np.nan, 2]),
        (pd.Categorical([5, 2, 2]), [5, 2, 2]),
        ([True, np.nan, False], [1, np.nan, 0]),
        ([Decimal("0.5"), None, pd.NA], [0.5, np.nan, np.nan]),
        ([None] * 3, [np.nan] * 3),
    ],
)
def test_columns_as_people_hold_them(column, expected):
    values = gx.Ragged.from_frame(pd.DataFrame({"x": column, "id": 0}), "x", "id").values
    np.testing.assert_array_equal(values, expected, strict=True)


@pytest.mark.parametrize(
    ("frame", "by", "groups"),
    [
        (TRIALS, "subject", [[4], [2, 5], [1, 3]]),
        (TRIALS.astype({"subject": "string"}), ["subject", "block"], [[4], [2, 5], [3], [1]]),
        (TRIALS.set_index("subject"), "subject", [[4], [2, 5], [1, 3]]),
        (
            TRIALS.astype({"subject": pd.CategoricalDtype(["s1", "s2", "s3", "s10"])}),
            "subject",
            [[4], [1, 3], [2, 5]],
        ),
        (TRIALS[:0], "subject", []),
    ],
)
def test_rows_are_grouped_in_sorted_order(frame, by, groups):
    assert [x.tolist() for x in gx.Ragged.from_frame(frame, "a", by)] == groups
    expected = frame.groupby(by, observed=True).size().index.to_frame(index=False)
    pd.testing.assert_frame_equal(group_rows(frame, by).keys, expected)


def test_several_columns_are_a_row_and_are_matched_by_name():
    net = gx.Composition(dtype="float64")
    net.node("y", gx.sum(net.input("x", ("t", 2)) @ net.parameter("w", [1.0, 0])))
    net.learn(gx.Ragged.from_frame(TRIALS, ["a", "b"], "block"), minimize="y", optimizer=gx.SGD(0))
    close(net.run(gx.Ragged.from_frame(TRIALS, ["b", "a"], "block"))["y"], np.array([14, 1]))


@pytest.mark.parametrize(
    ("frame", "columns", "by", "message"),
    [
        (TRIALS, "note", "block", r"column 'note' must hold real .* row 0 \(index 7\) has 'v'"),
        (TRIALS.assign(a=[1, None, "n/a", 4, 5]), "a", "block", r"row 2 \(index 3\) has 'n/a'"),
        (TRIALS.assign(a=pd.to_timedelta(A, "s")), "a", "block", "total_seconds"),
        (TRIALS.assign(block=[1, 1, 1, None, 2]), "a", "block", "'block' is missing in row 3"),
        (TRIALS.assign(block=[1, "1", 2, 2, 2]), "a", "block", "mixes text .* row 1 .* has '1'"),
        (TRIALS, "a", "subj", "no column 'subj'. The frame has"),
        (TRIALS, "a", None, "`by` must name a column"),
        (TRIALS, [], "block", "`columns` must name a column"),
        (TRIALS[["a", "a", "block"]], "a", "block", "2 columns are called 'a'"),
        (dict(TRIALS), "a", "block", "must be a pandas DataFrame"),
    ],
)
def test_what_cannot_be_grouped(frame, columns, by, message):
    with pytest.raises(gx.InputError, match=message):
        gx.Ragged.from_frame(frame, columns, by)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": ("t",)}, "which rows .*Ragged.from_frame"),
        ({"a": (), "c": ()}, "the input 'c' is missing"),
        ({"a": (), "note": ()}, "column 'note' must hold real numbers"),
    ],
)
def test_what_cannot_be_run(shapes, message):
    with pytest.raises(gx.InputError, match=message):
        model(**shapes).run(TRIALS)


def test_targets_must_line_up_with_the_frame():
    frame = TRIALS.reset_index(drop=True)
    with pytest.raises(gx.InputError, match="same labels in different orders"):
        model(a=(), b=()).learn(frame, frame["y"][::-1])
