"""Columns of pandas data go by the names that `learn` saw, and rows must line up."""

import collections
import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import graphc as gx
from graphc.saving import files
from graphc.testing import assert_equivalent
from tests.helpers import close

TABLE = pd.DataFrame({"a": [1.0, 0, 1, 2], "b": [0.0, 1, 1, -1]}, index=[10, 20, 30, 40])
SWAPPED = TABLE[["b", "a"]]
Y = 3 * TABLE.a - TABLE.b
SHUFFLED = [2, 0, 3, 1]
STILL = {"optimizer": gx.SGD(0), "execution_mode": "numpy"}
REPEATS = range(5)
"""Enough for the short ways through a call to be taken."""


def linear(shape=2, w=(3, -1)):
    net = gx.Composition(dtype="float64")
    net.node("y", net.input("x", shape) @ net.parameter("w", w))
    return net


def taught(table=TABLE):
    net = linear()
    net.learn(table, Y, **STILL)
    return net


def parts(table):
    return [table.iloc[:1], table.iloc[1:]]


def rows(table):
    return [row for _, row in table.iterrows()]


@pytest.mark.parametrize("mode", ["numpy", "llvm", "torch-eager", "torch"])
def test_columns_go_by_name_and_rows_must_line_up(mode):
    net, options = linear(w=(0, 0)), {"minibatch_size": 4, "execution_mode": mode}
    with pytest.raises(gx.InputError, match=r"'x' and target 'y'.*row 0 is 30 in one and 10"):
        net.learn(SWAPPED.iloc[SHUFFLED], Y, **options)
    assert net.columns == {} and not net.state_dict()["w"].any()
    net.learn(TABLE, Y, optimizer=gx.SGD(0.4), epochs=100, **options)
    assert net.columns == {"x": ("a", "b")}
    close(net.run(pd.DataFrame({"b": [0], "a": [1]}), **options)["y"], [3])
    close(net.run([[0, 1]], **options)["y"], [-1])


FORMS = {
    "frame": lambda table: table,
    "in a dict": lambda table: {"x": table},
    "nullable": lambda table: table.astype("Int64"),
    "list of rows": rows,
    "tuple of rows": lambda table: tuple(rows(table)),
    "deque of rows": lambda table: collections.deque(rows(table)),
    "series of rows": lambda table: pd.Series(rows(table), table.index),
    "rows after an array": lambda table: [TABLE.to_numpy()[0], *rows(table)[1:]],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_call_goes_by_name(mode, form):
    net, mode = linear(), {"execution_mode": mode}
    for table in [TABLE.to_numpy()] * 3 + [list(TABLE.to_numpy())] * 3:
        net.learn(table, Y.to_numpy(), optimizer=STILL["optimizer"], **mode)
        net.run(table, **mode)
    for table in [TABLE] + [SWAPPED] * 4:
        close(net.learn(form(table), Y.to_numpy(), **mode).losses, np.zeros(4))
        close(net.run(form(table), **mode)["y"], Y)
    close(net.gradients(form(SWAPPED), Y, **mode)[0], 0)


def test_repeated_small_runs(mode):
    net = taught()
    net.node("z", net.input("first", ()) + 1)
    first, options = {"first": np.zeros(4)}, {"execution_mode": mode}
    for table in [TABLE.to_numpy()] * 3 + [SWAPPED, TABLE] * 2:
        close(net.run({**first, "x": table}, **options)["y"], Y)
        row = table[3] if isinstance(table, np.ndarray) else table.iloc[3]
        close(net.run_one({"first": 0, "x": row}, **options)["y"], 7)
    with pytest.raises(gx.InputError, match=r"'x' lacks the columns \['b'\]"):
        net.run_one({"first": 0, "x": pd.Series({"a": 1, "c": 2})}, **options)
    for _ in REPEATS:
        net.run({"first": np.zeros(4), "x": TABLE}, **options)
    with pytest.raises(gx.InputError, match="different orders"):
        net.run({"first": Y.iloc[SHUFFLED], "x": TABLE}, **options)


RAGGED_FORMS = {
    "list": parts,
    "lists of rows": lambda table: list(map(rows, parts(table))),
    "from_list": lambda table: gx.Ragged.from_list(iter(parts(table))),
    "offsets": lambda table: gx.Ragged(table, [0, 1, 4]),
    "a slice": lambda table: gx.Ragged(table, [0, 1, 4, 4])[:2],
    "pickled": lambda table: pickle.loads(pickle.dumps(gx.Ragged(table, [0, 1, 4]))),
}


@pytest.mark.parametrize("form", RAGGED_FORMS.values(), ids=RAGGED_FORMS)
def test_ragged_inputs(mode, form):
    net, mode = linear(("t", 2)), {"execution_mode": mode}
    plain, y = (gx.Ragged(x.to_numpy(), [0, 1, 4]) for x in (TABLE, Y))
    for x in [plain] * 3 + [form(TABLE)] + [form(SWAPPED)] * 3:
        close(net.learn(x, y, optimizer=STILL["optimizer"], **mode).losses, [0, 0])
        close(net.run(x, **mode)["y"].values, Y)
    for _ in REPEATS:
        close(net.run_one(SWAPPED, **mode)["y"], Y)


def test_frames_of_one_list_may_differ_in_order_only_where_names_decide():
    mixed = [TABLE, SWAPPED]
    for shape in ("t", 2), (4, 2):
        net = linear(shape)
        with pytest.raises(gx.InputError, match=r"example 0 of input 'x' and example 1.*orders"):
            net.run(mixed, execution_mode="numpy")
        close(net.learn(mixed, [Y, Y], **STILL).losses, [0, 0])
    with pytest.raises(gx.InputError, match=r"example 1 has the columns \['b', 'a'\], but ex"):
        gx.Ragged.from_list(mixed)


def test_targets_validation_and_streams(mode):
    wanted, swapped = (x.add_prefix("twice ") * 2 for x in (TABLE, SWAPPED))
    options = {"optimizer": gx.SGD(0), "execution_mode": mode, "validation": (SWAPPED, swapped)}
    pairs = [(TABLE, wanted), (SWAPPED, wanted), (TABLE, swapped)]
    for data in (TABLE, wanted), (pairs,), (iter(pairs),):
        net = linear(w=2 * np.eye(2))
        history = net.learn(*data, **options)
        assert not (history.losses.any() or history.validation_losses.any())
        assert net.columns == {"x": ("a", "b"), "y": ("twice a", "twice b")}


def test_a_stream_names_columns_only_with_a_step():
    net, bare = linear(), (TABLE.to_numpy(), Y)
    with pytest.raises(gx.InputError, match=r"minibatch 1: input 'x' lacks the columns"):
        net.learn([(TABLE, Y), (TABLE.add_prefix("_"), Y)], **STILL)
    net.learn(SWAPPED, Y, epochs=0, **STILL), net.run(SWAPPED), net.gradients(SWAPPED, Y)
    assert net.columns == {}
    close(net.learn(iter([bare, (TABLE, Y), (SWAPPED, Y)]), **STILL).losses, [0, 0, 0])
    assert net.columns == {"x": ("a", "b")}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"b": "B"}), r"lacks the columns \['b'\] and has the extra.*'B'"),
        (TABLE.assign(c=1), r"has the extra columns \['c'\]\. `learn` saw \['a', 'b'\]"),
        (TABLE[["a"]], r"lacks the columns \['b'\]"),
        (TABLE[["a", "a"]], r"lacks the columns \['b'\]"),
        (pd.DataFrame(TABLE.to_numpy(), TABLE.index), r"\[0, 1\].*to_numpy"),
    ],
)
def test_other_names_are_refused(table, message):
    net = taught()
    for call in (
        lambda: net.run(table),
        lambda: net.run_one(table.iloc[0]),
        lambda: net.gradients(table, Y),
        lambda: net.learn(table, Y),
        lambda: net.learn(TABLE, Y, validation=(table, Y)),
    ):
        with pytest.raises(gx.InputError, match=message):
            call()


LABELS = {
    "default": [0, 1],
    "odd text": ['"\n✓', ""],
    "mixed": [1, "1"],
    "floats": [0.5, np.nan],
    "booleans": [False, True],
    "levels": pd.MultiIndex.from_tuples([("x", 1), ("x", 2)]),
    "dates": pd.date_range("2020", periods=2),
    "bins": pd.CategoricalIndex(pd.interval_range(0, 2)),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_any_kind_of_label(labels):
    table = TABLE.set_axis(labels, axis=1)
    net = pickle.loads(pickle.dumps(taught(table)))
    close(net.run(table.iloc[:, ::-1], execution_mode="numpy")["y"], Y)
    close(net.run_one(table.iloc[3, ::-1], execution_mode="numpy")["y"], 7)
    x, y = (data.iloc[:2].set_axis(labels) for data in (TABLE, Y))
    with pytest.raises(gx.InputError, match="same labels in different orders"):
        linear().learn(x, y.iloc[::-1])


def test_a_name_that_occurs_twice_must_stay_in_place():
    net, table = linear(3, (3, -1, 0)), TABLE[["a", "b", "a"]]
    net.learn(table, Y, **STILL)
    close(net.run(table, execution_mode="numpy")["y"], Y)
    with pytest.raises(gx.InputError, match="occurs twice"):
        net.run(TABLE[["a", "a", "b"]])


def nested(inner, shape=2, call=lambda part, x: part(x)["y"]):
    net = gx.Composition(dtype="float64")
    net.node("out", call(net.add("inner", inner), net.input("features", shape)))
    return net


def reloaded(net, tmp_path):
    net.save(tmp_path / "net.safetensors")
    return gx.load(tmp_path / "net.safetensors")


SHARING = {
    "selection": lambda net: net.select(),
    "nested": nested,
    "nested deeper": lambda net: nested(nested(net).select(), call=lambda f, x: f(x)["out"]),
    "scaled": lambda net: nested(net, call=lambda f, x: f((x + np.ones(2)) * 1.0 - 1)["y"]),
    "in a branch": lambda net: nested(
        net, call=lambda f, x: gx.cond(x[0] > -9, lambda: f(x)["y"], lambda: 0.0)
    ),
}


def result(net, table):
    (y,) = net.run(table, execution_mode="numpy").values()
    return y


@pytest.mark.parametrize("derive", SHARING.values(), ids=SHARING)
def test_models_that_share_weights_share_names(derive, tmp_path):
    close(result(derive(taught()), SWAPPED), Y)
    for learner in 0, 1:
        net = linear()
        family = net, derive(net)
        apart = copy.deepcopy(family[1 - learner])
        family[learner].learn(TABLE, Y, **STILL)
        for x in family:
            for twin in x, copy.deepcopy(x), pickle.loads(pickle.dumps(x)), reloaded(x, tmp_path):
                close(result(twin, SWAPPED), Y)
        assert apart.columns == {}


def test_nesting_keeps_the_names_of_rows_and_of_targets():
    inner = linear(w=np.eye(2))
    inner.learn(TABLE, TABLE.add_prefix("_"), **STILL)
    assert nested(inner).columns == {"features": ("a", "b"), "out": ("_a", "_b")}
    net = nested(taught(), ("t", 2), lambda f, x: gx.scan(lambda c, r: (c, f(r)["y"]), 0, x)[1])
    close(result(net, [SWAPPED]).values, Y)
    for mixing in (lambda x: x[::-1]), (lambda x: x @ np.ones((2, 2))):
        assert nested(taught(), call=lambda f, x, g=mixing: f(g(x))["y"]).columns == {}


def test_two_inputs_of_one_nested_composition_keep_their_own_names():
    net = gx.Composition(dtype="float64")
    part = net.add("inner", linear())
    net.node("y", part(net.input("left", 2))["y"] + part(net.input("right", 2))["y"])
    with pytest.raises(gx.InputError, match=r"'left' and input 'right' have the same columns"):
        net.run({"left": TABLE, "right": SWAPPED})
    net.learn({"left": TABLE, "right": TABLE.add_prefix("_")}, Y, **STILL)
    for twin in net, pickle.loads(pickle.dumps(net)):
        close(result(twin, {"left": SWAPPED, "right": SWAPPED.add_prefix("_")}), 2 * Y)


def test_parts_that_learned_different_orders():
    net = gx.Composition(dtype="float64")
    x = net.input("x", 2)
    net.node("y", net.add("p", taught())(x)["y"] + net.add("q", taught(SWAPPED))(x)["y"])
    for twin in net, pickle.loads(pickle.dumps(net)):
        with pytest.raises(gx.InputError, match="learned input 'x' in two orders"):
            twin.run(TABLE)


def test_rows_out_of_line_are_refused_everywhere():
    net, ragged, y = linear(), linear(("t", 2)), Y.iloc[SHUFFLED]
    pair = linear()
    pair.node("z", pair.input("u", ()) + pair.input("v", ()))
    twice = pd.Index([1, 1, 2, 3])
    for call in (
        lambda: net.gradients(TABLE, y),
        lambda: net.learn(TABLE, Y, validation=(TABLE, y)),
        lambda: net.learn([(TABLE, Y), (TABLE, y)]),
        lambda: net.learn(iter([(TABLE, y)])),
        lambda: net.learn(TABLE.set_axis(twice), Y.set_axis(twice[::-1])),
        lambda: net.learn(TABLE, y.set_axis(y.index.astype(float))),
        lambda: pair.run({"x": TABLE.reset_index(drop=True), "u": Y, "v": y}),
        lambda: ragged.learn([TABLE, TABLE], [Y, y]),
        lambda: ragged.learn(*(gx.Ragged(x, [0, 1, 4]) for x in (TABLE, y))),
        lambda: ragged.learn(*(gx.Ragged.from_list([x]) for x in (TABLE, y))),
        lambda: linear((4, 2)).learn([TABLE], [y]),
        lambda: linear(4, np.ones(4)).run([Y, y]),
        lambda: assert_equivalent(net, TABLE, y),
    ):
        with pytest.raises(gx.InputError, match=r"same labels in different orders.*\.loc"):
            call()
    assert net.columns == ragged.columns == {}


def test_rows_that_may_go_by_position():
    x, y = TABLE.iloc[SHUFFLED], Y.iloc[SHUFFLED]
    for pair in [
        (x, y),
        (x.reset_index(drop=True), y),
        (x, y.to_numpy()),
        (TABLE, Y.set_axis([20, 30, 40, 50])),
        (TABLE.set_axis([1, 1, 1, 2]), Y.set_axis([1, 2, 2, 2])),
    ]:
        assert not linear().learn(*pair, validation=(TABLE, Y), **STILL).losses.any()
    assert not linear(("t", 2)).learn([TABLE, x], [Y, y], **STILL).losses.any()


def test_the_times_of_a_window_are_no_names():
    net, series = linear(), pd.Series([1.0, 0, 1, 2], pd.date_range("2020", periods=4))
    windows = [series.iloc[i : i + 2] for i in range(3)]
    close(net.learn(windows[:2], [3, -1], **STILL).losses, [0, 0])
    close(net.run_one(windows[2], execution_mode="numpy")["y"], 1)


def test_assert_equivalent_goes_by_name():
    net = gx.Composition()
    net.node("y", net.add("fc", gx.nn.Linear(2, 1))(net.input("x", 2)))
    assert "2 steps" in assert_equivalent(net, [(TABLE, Y), (SWAPPED, Y)], None, modes="llvm")


DATA = Path(__file__).parents[1] / "samples"


def test_a_file_of_version_2(mode):
    """It holds y = 3a - b and z = 2y, and learned from the columns [a, 7] to [y, z]."""
    net = gx.load(DATA / "version-2.safetensors")
    assert net.columns == {"x": ("a", 7), "y": ("y", "z")}
    close(net.run(pd.DataFrame({7: [0], "a": [1]}), execution_mode=mode)["y"], [[3, 6]])


def test_a_file_of_version_1_has_no_names_until_it_learns(tmp_path):
    net = gx.load(DATA / "0.1.0" / "tied.safetensors")
    assert net.columns == {}
    table = TABLE.assign(c=1.0)
    net.learn(table, table, **STILL)
    close(result(reloaded(net, tmp_path), table.iloc[:, ::-1]), result(net, table.to_numpy()))


@pytest.mark.parametrize(
    "columns", [{"q": []}, {"x": [["a"]]}, {"x": ["ab"]}, {"x": [[1, []]]}, []]
)
def test_a_file_with_columns_that_do_not_fit(columns, tmp_path):
    description, tensors = files.unpack((DATA / "version-2.safetensors").read_bytes())
    (tmp_path / "net").write_bytes(files.pack({**description, "columns": columns}, tensors))
    with pytest.raises(gx.InputError, match="cannot be loaded"):
        gx.load(tmp_path / "net")


def test_pandas_is_not_needed():
    program = (
        "import sys, graphc as gx\n"
        f"net = gx.load({str(DATA / 'version-2.safetensors')!r})\n"
        "net.learn([[1, 0]], [[3, 6]], execution_mode='numpy')\n"
        "assert net.columns and 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_columns_of_mixed_dtypes():
    net, table = linear(), pd.DataFrame({"a": [True, False], "b": pd.Categorical([2, 5])})
    close(net.learn(table, [1, -5], **STILL).losses, [0, 0])
    close(result(net, table[["b", "a"]]), [1, -5])
    with pytest.raises(gx.InputError, match=r"column 'b' of input 'x' must hold real.*not str"):
        net.run(table.assign(b=["left", "right"]))
    with pytest.raises(gx.InputError, match=r"item 1 of column 'b' of input 'x'.*NAType"):
        net.run(table.assign(b=pd.array([1, None])))
