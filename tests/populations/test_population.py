"""Making, indexing and saving populations, and what they refuse."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import graphc as gx
from tests.models import close, data, identical, mlp
from tests.populations.alone import SIZE, mlps, restless, same_history, sequences

X, Y = data()


def scaled(gain=2.0, name="y", **options):
    net = gx.Composition()
    net.node(name, gain * net.parameter("w", 1.0, **options) * net.input("x", ()))
    return net


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (scaled(gain=3.0), "member 2 differs from member 0 in the node 'y'"),
        (scaled(name="z"), "member 2 lacks the node 'y'"),
        (scaled(trainable=False), "member 2 .* the variable 'w'"),
        (scaled(bounds=(0, 2)), "member 2 .* the variable 'w'"),
        ("net", "member 2 must be a Composition"),
    ],
)
def test_members_that_differ_are_refused(other, message):
    with pytest.raises(gx.InputError, match=message):
        gx.Population([scaled(), scaled(), other])


@pytest.mark.parametrize(
    ("inputs", "targets", "options", "message"),
    [
        (gx.each([X, X]), Y, {}, "2 values for the inputs.*member 2 has none"),
        (X, {"y": gx.each([Y] * 4)}, {}, "4 values for target 'y'.*no member 3"),
        (X, Y, {"optimizer": gx.Adam(gx.each([1, 2]))}, "2 values for `lr`"),
        (X, Y, {"validation": gx.each([(X, Y)])}, "`validation`.*member 1 has none"),
        (X, Y, {"validation": gx.each([(X, Y), X, (X, Y)])}, "`validation`: in member 1"),
        (gx.each([X, X[:, :2], X]), Y, {}, "member 1: input 'x' has shape"),
        (gx.each([X, X[:3], X[:4]]), gx.each([Y, Y[:4], Y[:3]]), {}, "member 1: target 'y' has 4"),
        (gx.each([X, X, X[:0]]), gx.each([Y, Y, Y[:0]]), {}, "member 2: there are no examples"),
        (gx.each([X, "x", X]), gx.each([Y] * 3), {}, "member 1: input 'x' must hold real"),
        (gx.each([X] * 3), gx.each(np.eye(3, 7, 4, int) * 2), {"loss": "nll"}, "member 0.*4"),
    ],
)
def test_bad_input_names_the_member_and_changes_nothing(inputs, targets, options, message):
    population = gx.Population(mlps())
    before = pickle.dumps(population)
    with pytest.raises(gx.InputError, match=message):
        population.learn(inputs, targets, **options)
    assert len(pickle.dumps(population)) == len(before)
    identical(population.state_dict(), pickle.loads(before).state_dict())


def test_an_index_that_a_step_finds_at_fault_names_the_member_and_changes_nothing(mode):
    net = gx.Composition()
    place = gx.astype(net.input("x", ()) * net.parameter("gain", 1.0), "int64")
    net.node("y", net.parameter("table", np.ones(3))[place])
    population, x = gx.Population.repeat(net, 2), gx.each([[0, 1, 2, 0], [0, 1, 1, 7]])
    before = population.state_dict()
    with pytest.raises(gx.InputError, match=r"member 1: .*example 3"):
        population.learn(x, np.zeros(4), execution_mode=mode)
    with pytest.raises(gx.InputError, match=r"member 1: .*example 3"):
        population.run(x, repeats=2, execution_mode=mode)
    identical(population.state_dict(), before)


def test_marks_are_checked_and_are_for_populations_alone():
    with pytest.raises(gx.InputError, match="`lr` of member 1 must be a number"):
        gx.SGD(gx.each(np.array([0.1, -1])))
    with pytest.raises(gx.InputError, match="For data by name"):
        gx.each({"x": [X]})
    with pytest.raises(gx.InputError, match="Population"):
        mlp().learn(X, Y, optimizer=gx.SGD(gx.each([0.1])))
    with pytest.raises(gx.InputError, match="Population"):
        mlp().run(gx.each([X]))


def test_members_with_unlike_optimizers_keep_them_until_they_are_given_one(tmp_path):
    nets = mlps(2)
    nets[1].learn(X, Y, optimizer=gx.Adam(0.1))
    gx.Population(nets).save(tmp_path / "unlike")
    population = gx.load(tmp_path / "unlike")
    same_history(population[1].learn(X, Y), nets[1].learn(X, Y))
    with pytest.raises(gx.InputError, match="member 1 came with the optimizer Adam"):
        population.learn(X, Y)
    assert len(population.learn(X, Y, optimizer=gx.SGD())) == 2


def test_indexing():
    population = gx.Population(mlps(4))
    assert [population[i].seed for i in (np.int64(1), -1)] == [1, 3]
    assert population[1::2].seeds == population[np.arange(4) % 2 == 1].seeds == [1, 3]
    with pytest.raises(IndexError, match="4 members"):
        population[4]


def test_weights_are_loaded_with_members_on_axis_0():
    population = gx.Population.repeat(scaled(bounds=(0, 5)), 3)
    population.load_state_dict({"w": [1, 2, 3]})
    for wrong, message in (1.0, r"shape \(3,\)"), ([1, 9, 1], r"at \[1\]"):
        with pytest.raises(gx.InputError, match=message):
            population.load_state_dict({"w": wrong})
    close(population.run([1.0])["y"], [[2], [4], [6]])


@pytest.mark.parametrize("how", ["file", "pickle"])
def test_a_saved_population_goes_on_where_it_stood(how, tmp_path):
    population, (x, y) = gx.Population([restless(seed) for seed in range(SIZE)]), sequences(6)
    options = {"shuffle": True, "minibatch_size": 3, "execution_mode": "numpy"}
    population.learn(x, y, optimizer=gx.Adam(gx.each([0.1, 0.2, 0.3])), **options)
    population.save(tmp_path / "saved")
    twin = gx.load(tmp_path / "saved") if how == "file" else pickle.loads(pickle.dumps(population))
    for one in population, twin:
        one.learn(x, y, **options)
        one.run(x, execution_mode="numpy")
    identical(twin.state_dict(), population.state_dict())


def test_columns_of_frames_go_by_name_in_every_member():
    frame = pd.DataFrame(X, columns=list("abc"))
    population = gx.Population.repeat(mlp(), 2)
    first, second = population.learn(gx.each([frame, frame[list("cab")]]), Y)
    same_history(first, second)
    assert population[1].columns["x"] == ("a", "b", "c")


def test_shared_data_and_frozen_weights_are_held_once():
    net = gx.Composition()
    wide = net.parameter("wide", np.ones((200, 200)), trainable=False)
    net.node("y", net.parameter("w", 0.0) * gx.sum(wide @ net.input("x", 200)))
    population, x = gx.Population.repeat(net, 500), np.zeros((100, 200), np.float32)
    targets = gx.each(np.zeros((500, 100), np.float32))
    population.learn(x, targets, minibatch_size=50)
    tracemalloc.start()
    population.learn(x, targets, minibatch_size=50)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 500 * x.nbytes / 10
