import numpy as np
import pytest
import torch

import graphc as gx
from tests.learning.models import close, data, forward, mlp

X, Y = data(7)


def expected(net, x=X):
    weights = {name: torch.tensor(array) for name, array in net.state_dict().items()}
    return [value.numpy() for value in forward(weights, x)]


@pytest.mark.parametrize("size", [None, 1, 3, 10**12])
def test_any_minibatch_size(mode, size):
    net = mlp()
    results = net.run(X, outputs=["hidden", "y"], minibatch_size=size, execution_mode=mode.upper())
    close(results["hidden"], expected(net)[0])
    close(results["y"], expected(net)[1])


def test_batched_results_and_no_examples(mode):
    net = mlp()
    batches = net.run(X, minibatch_size=3, batched_results=True, execution_mode=mode)["y"]
    assert [len(batch) for batch in batches] == [3, 3, 1]
    close(np.concatenate(batches), expected(net)[1])
    assert net.run(X[:0], execution_mode=mode)["y"].shape == (0, 2)
    assert net.run([], batched_results=True, execution_mode=mode) == {"y": []}


def test_no_examples_pass_through_a_loop(mode):
    net = gx.Composition()
    total, sums = gx.scan(lambda c, x: (c + x, c + x), 10.0, net.input("x", ("time",)))
    net.node("total", total)
    net.node("sums", sums)
    results = net.run([], execution_mode=mode)
    assert (results["total"].shape, results["sums"].to_list()) == ((0,), [])


def test_only_the_needed_inputs_are_required(mode):
    net = gx.Composition()
    net.node("double", 2 * net.input("a", ()))
    net.node("length", gx.length(net.input("b", ("time",))))
    assert net.run({"a": [1, 2]}, outputs="double", execution_mode=mode)["double"].tolist() == [
        2,
        4,
    ]
    lengths = net.run({"b": [[5, 5], []]}, outputs="length", execution_mode=mode)["length"]
    assert lengths.tolist() == [2, 0]
    with pytest.raises(gx.InputError, match="'b' is missing"):
        net.run({"a": [1]}, execution_mode=mode)
    with pytest.raises(gx.InputError, match="dict by name"):
        net.run([1], execution_mode=mode)


def test_run_one_gives_results_to_keep(mode):
    net = mlp()
    examples = [X[0], {"x": X[1]}, X[2], X[3].tolist(), torch.tensor(X[4]), X[5], {"x": X[6]}]
    close([net.run_one(x, execution_mode=mode)["y"] for x in examples], expected(net)[1])


def test_run_one_follows_the_weights_and_the_graph(mode):
    net = mlp()
    for change in (
        lambda: None,
        lambda: None,
        lambda: net.learn(X, Y, optimizer=gx.SGD(0.1), execution_mode="numpy"),
        lambda: net.select(outputs="hidden").load_state_dict(
            {"fc1.bias": np.ones(4)}, strict=False
        ),
    ):
        change()
        close(net.run_one(X[0], execution_mode=mode)["y"], expected(net)[1][0])
    net.outputs = ["hidden"]
    assert list(net.run_one(X[0], execution_mode=mode)) == ["hidden"]


@pytest.mark.parametrize("example", [X[:1], X[0, :1], X[0] * 1j, {"x": X[0], "z": X[0]}, {}])
def test_run_one_still_checks_when_warm(mode, example):
    net = mlp()
    net.run_one(X[0], execution_mode=mode)
    with pytest.raises(gx.InputError):
        net.run_one(example, execution_mode=mode)


def test_run_one_with_indices_and_ragged_rows(mode):
    net = gx.Composition()
    net.node("picked", net.parameter("table", [10, 20, 30])[net.input("i", (), dtype="int64")])
    net.node("doubled", 2 * net.input("x", ("time",)))
    pick = lambda i: net.run_one({"i": i}, outputs="picked", execution_mode=mode)["picked"]  # noqa: E731
    assert [pick(np.int64(0)), pick(np.int32(-1)), pick(1), pick(np.float32(2))] == [10, 30, 20, 30]
    for bad in (np.int64(3), np.float64(0.5)):
        with pytest.raises(gx.InputError, match="example 0"):
            pick(bad)
    assert net.run_one({"i": 0, "x": [1, 2]}, execution_mode=mode)["doubled"].tolist() == [2, 4]


def noisy(seed=0):
    net = gx.Composition(dtype="float64", seed=seed)
    net.node("y", net.input("x", 2) + gx.random.normal(2))
    return net


def test_noise_is_fresh_for_each_call_and_repeats_with_the_seed(mode):
    net, twin, x = noisy(), noisy(), np.zeros((5, 2))
    runs = [net.run(x, execution_mode=mode)["y"] for _ in range(2)]
    assert len(np.unique(runs)) == 20
    close(twin.run(x, minibatch_size=2, execution_mode="numpy")["y"], runs[0])
    twin.gradients(x, x, execution_mode="numpy")
    close(twin.run_one(x[0], execution_mode="numpy")["y"], runs[1][0])
    assert (noisy(seed=1).run(x, execution_mode="numpy")["y"] != runs[0]).all()


def test_noise_in_learning_follows_the_example_not_its_minibatch(mode):
    x = np.zeros((5, 2))

    def draws(*data, scale="epoch", **options):
        options |= {"epochs": 2, "retain": {"outputs": scale}, "execution_mode": mode}
        return noisy().learn(*data, **options).outputs["y"]

    plain = draws(x, x)
    close(draws(x, x, minibatch_size=3, shuffle=True), plain)
    close(draws([(x[:2], x[:2]), (x[2:], x[2:])]), plain)
    repeated = draws(x, x, scale="optimization_step", optimizations_per_minibatch=2)
    close(repeated[::2], plain)
    assert len(np.unique(repeated)) == 40
    close(noisy().gradients(x, x, execution_mode=mode)[0], (plain[:5] ** 2).mean())


def test_weights_that_only_an_unused_part_of_a_loop_reads(mode):
    net = gx.Composition(dtype="float64")
    used, unused = net.parameter("used", 1.0), net.parameter("unused", 3.0)
    fixed, x = net.parameter("fixed", 2.0, trainable=False), net.input("x", ("time",))
    net.node("y", gx.scan(lambda c, x: (c + used * x, gx.tanh(c * unused * fixed)), 0.0, x)[0])
    assert net.run([[1, 2]], execution_mode=mode)["y"] == 3
    net.learn([[1, 2]], [0], optimizer=gx.SGD(0.5, weight_decay=1), execution_mode=mode)
    assert net.state_dict() == {"used": 1 - 0.5 * (18 + 1), "unused": 3, "fixed": 2}


def test_outputs_are_given_by_name():
    net = gx.Composition()
    y = net.node("y", net.input("x", ("time",)))
    for wrong in (y, [y], 0):
        for call in (net.run, net.run_one):
            with pytest.raises(gx.InputError, match="unknown node"):
                call([], outputs=wrong)


def test_run_one_reads_any_layout_when_warm(mode):
    net = gx.Composition()
    net.input("unused", 2)
    net.node("y", net.input("x", (2, 3)) * net.input("scale", ()))
    clean = np.arange(6, dtype=np.float32).reshape(2, 3)
    misaligned = np.frombuffer(b"\0" + clean.tobytes(), np.float32, offset=1).reshape(2, 3)
    layouts = [clean, clean, clean.copy("F"), clean, clean[::-1].copy()[::-1], misaligned]
    layouts += [clean.astype(">f4"), clean.astype(np.int32), np.ma.array(clean), clean]
    for scale, x in enumerate(layouts):
        example = {"x": x.copy("K") if x is clean else x, "scale": np.array(scale, np.float32)}
        example["unused"] = np.zeros(2, np.float32)
        close(net.run_one(example, execution_mode=mode)["y"], scale * clean)
    for name, wrong in ("x", clean.T.copy()), ("x", clean.ravel()), ("unused", clean[0]):
        net.run_one(example, execution_mode=mode)
        with pytest.raises(gx.InputError, match=repr(name)):
            net.run_one(example | {name: wrong}, execution_mode=mode)


def test_run_one_checks_indices_in_arrays_when_warm(mode):
    net = gx.Composition()
    net.node("y", net.parameter("table", [10, 20, 30])[net.input("i", 2, dtype="int64")])
    for indices, picked in ([0, 1], [10, 20]), ([2, -1], [30, 30]), ([1, 0], [20, 10]):
        assert net.run_one(np.array(indices), execution_mode=mode)["y"].tolist() == picked
        with pytest.raises(gx.InputError, match="example 0"):
            net.run_one(np.array([0, 3]), execution_mode=mode)
