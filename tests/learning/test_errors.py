"""Bad options, bad indices and divergence: a clear error, and nothing lost."""

import numpy as np
import pytest

import graphc as gx
from tests.models import by_hand, constant, data, identical, mlp, same_weights

X, Y = data(7)
START = mlp().state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"execution_mode": "lvm"}, "Did you mean 'llvm'"),
        ({"epochs": -1}, "epochs"),
        ({"epochs": 1.5}, "epochs"),
        ({"minibatch_size": 0}, "minibatch_size"),
        ({"optimizations_per_minibatch": 0}, "optimizations_per_minibatch"),
        ({"reduction": "none"}, "reduction"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"patience": -1}, "patience"),
        ({"min_delta": float("nan")}, "min_delta"),
        ({"min_delta": 0.1}, "`min_delta`.*`patience`"),
        ({"retain": "epoch"}, "retain"),
        ({"retain": {"loss": "epoch"}}, "Did you mean 'losses'"),
        ({"sync": {"values": "batch"}}, "Did you mean 'minibatch'"),
        ({"callbacks": {"step": print}}, "'step'"),
        ({"callbacks": {"epoch": 3}}, "function"),
        ({"validation": X}, "validation.*pair"),
        ({"validation": (X, Y[:2])}, "validation.*2 examples"),
    ],
)
def test_bad_options(options, message):
    net = mlp()
    with pytest.raises(gx.InputError, match=message):
        net.learn(X, Y, **options)
    identical(net.state_dict(), START)


@pytest.mark.parametrize("mode", ["numpy", "llvm"])
def test_a_device_is_never_ignored(mode):
    with pytest.raises(gx.BackendError, match="torch"):
        mlp().run(X, execution_mode=mode, device="cuda")


@pytest.mark.parametrize(
    ("minibatches", "options", "message"),
    [
        (iter([(X, Y)]), {"epochs": 2}, "only once"),
        ([(X, Y)], {"shuffle": True}, "shuffle"),
        ([(X, Y)], {"minibatch_size": 4}, "minibatch_size"),
        ([], {}, "empty"),
        ([X], {}, "pair"),
        ([(X, Y), (X, Y[:3])], {}, "minibatch 1.*3 examples"),
    ],
)
def test_bad_iterables(minibatches, options, message):
    net = mlp()
    with pytest.raises(gx.InputError, match=message):
        net.learn(minibatches, **options)
    identical(net.state_dict(), START)


def lookups(read):
    net = gx.Composition()
    table = net.add("table", gx.nn.Embedding(3, 1))
    net.node("y", gx.sum(read(table, net.input("words", ("time", 2), dtype="int64"))))
    return net


READS = {
    "whole": lambda table, words: table(words),
    "a column": lambda table, words: table(words[:, 0]),
    "all but a row": lambda table, words: table(words[1:]),
    "one row": lambda table, words: table(words[-1]),
    "in a scan": lambda table, words: gx.scan(lambda c, x: (c, table(x[0])), 0.0, words)[1],
}


@pytest.mark.parametrize("read", READS)
def test_bad_indices_in_the_data_are_refused_before_the_first_step(read):
    net = lookups(READS[read])
    start = net.state_dict()
    with pytest.raises(gx.InputError, match=r"example 2.*input 'words' holds 3"):
        net.learn([[[0, 1]], [[2, 2]], [[1, 1], [3, 0]]], [1, 1, 1], execution_mode="numpy")
    identical(net.state_dict(), start)


@pytest.mark.parametrize("read", list(READS)[1:])
def test_elements_that_are_not_indices_may_be_anything(mode, read):
    net = lookups(READS[read])
    results = net.run([[[0, 99], [1, 2]], [[0, 0], [1, 2]]], execution_mode=mode)["y"]
    assert results[0] == results[1]


def test_an_index_in_a_branch_not_taken_is_not_checked(mode):
    net = gx.Composition()
    i, table = net.input("i", (), dtype="int64"), net.parameter("table", [5.0, 6.0])
    net.node("y", gx.cond(i < 2, lambda: table[i], lambda: table[0] * 0))
    assert net.run([1, 7], execution_mode=mode)["y"].tolist() == [6, 0]


def test_a_child_must_precede_its_parent():
    net = gx.Composition()
    x, children = net.input("x", ("node",)), net.input("children", ("node", 1), dtype="int64")
    sums = gx.fold(lambda x, below: x + gx.sum(below), x, children, 0.0)
    net.node("y", net.parameter("w", 1.0) * sums[-1])
    trees = {"x": [[1, 2], [1, 2]], "children": [[-1, 0], [-1, 1]]}
    with pytest.raises(gx.InputError, match=r"example 1.*earlier row"):
        net.learn(trees, [0, 0], execution_mode="numpy")
    assert net.state_dict()["w"] == 1


def test_a_computed_index_halts_learning_at_its_step(mode):
    net = gx.Composition(dtype="float64")
    net.node("y", net.parameter("table", np.zeros(3))[net.input("i", (), dtype="int64") * 2])
    with pytest.raises(gx.InputError, match="example 3"):
        options = {"minibatch_size": 2, "optimizer": gx.SGD(1), "execution_mode": mode}
        net.learn([0, 1, 0, 2, 0], [1, 2, 3, 4, 5], **options)
    assert net.state_dict()["table"].tolist() == [1, 0, 2]


@pytest.mark.parametrize("spoiled", ["input 'x'", "target 'y'"])
def test_data_that_is_not_finite_is_named(mode, spoiled):
    net, x, y = mlp(), X.copy(), Y.copy()
    (x if "x" in spoiled else y)[5, 1] = np.nan
    with pytest.raises(gx.DivergenceError, match=f"step 2 .*{spoiled} of example 5"):
        net.learn(x, y, optimizer=gx.SGD(0.1), minibatch_size=2, epochs=3, execution_mode=mode)
    same_weights(net.state_dict(), by_hand(START, X, Y, size=2)[1].weights)


@pytest.mark.parametrize("example", [3, 6])
@pytest.mark.parametrize("callbacks", [None, {"minibatch": id}])
def test_an_infinity_that_spoils_only_gradients_is_named(mode, example, callbacks):
    x = X.copy()
    x[example, 1] = np.inf
    with pytest.raises(gx.DivergenceError, match=f"input 'x' of example {example} holds inf"):
        mlp().learn(x, Y, minibatch_size=2, callbacks=callbacks, execution_mode=mode)


@pytest.mark.parametrize("mode", ["numpy", "torch-eager"])
def test_a_step_too_large_for_the_machine_is_refused(mode):
    """No address space holds 2**46 pairs."""
    net = gx.Composition()
    x = net.input("x", ("time",))
    net.node("y", gx.max(gx.outer(x, x)))
    with pytest.raises(gx.BackendError, match="minibatch_size"):
        net.run([np.zeros(2**23, np.float32)], execution_mode=mode)
    assert net.run([[2, 3]], execution_mode=mode)["y"] == 9


def test_results_too_large_for_the_machine_are_refused(mode):
    """No address space holds 2**58 numbers, though the broadcast input takes no room."""
    net = gx.Composition()
    net.node("y", gx.broadcast_to(net.input("x", ()), 2**18))
    with pytest.raises(gx.BackendError, match=r"'y' do not fit in memory.*fewer examples"):
        net.run(np.broadcast_to(np.float32(1), 2**40), execution_mode=mode)
    assert net.run([2], execution_mode=mode)["y"].sum() == 2**19


def test_a_rate_that_is_too_high(mode):
    """Each step multiplies the weight by -2**20, so the fifth loss, 2**160, overflows."""
    net = constant(1.0, "float32")
    with pytest.raises(gx.DivergenceError, match=r"step 4 .*learning rate"):
        net.learn([0], [0], optimizer=gx.SGD(2**19 + 0.5), epochs=100, execution_mode=mode)
    assert net.state_dict()["w"] == 2.0**80


def test_weights_that_end_not_finite(mode):
    net = gx.Composition()
    net.node("y", gx.sqrt(net.parameter("w", 0.0)) + net.input("x", ()))
    with pytest.raises(gx.DivergenceError, match="'w' is not finite after step 0"):
        net.learn([1], [0], execution_mode=mode)


def test_validation_data_that_is_not_finite(mode):
    with pytest.raises(gx.DivergenceError, match="validation loss of example 1"):
        constant().learn([0], [0], validation=([0, 0], [1, np.inf]), execution_mode=mode)


@pytest.mark.parametrize(("shape", "loss"), [((7, 1), "cross_entropy"), ((7,), "mse")])
def test_misplaced_class_indices_are_pointed_to_their_loss_and_shape(shape, loss):
    with pytest.raises(gx.InputError, match="Class indices need"):
        mlp().learn(X, np.zeros(shape, int), loss=loss)
