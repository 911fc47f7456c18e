import numpy as np
import pytest

import graphc as gx
from tests.models import close, data, mlp, predicted

X, _ = data(7)


@pytest.mark.parametrize("size", [None, 1, 3, 10**12])
def test_any_minibatch_size(mode, size):
    net = mlp()
    results = net.run(X, outputs=["hidden", "y"], minibatch_size=size, execution_mode=mode.upper())
    close(results["hidden"], predicted(net, X)[0])
    close(results["y"], predicted(net, X)[1])


def test_batched_results_and_no_examples(mode):
    net = mlp()
    batches = net.run(X, minibatch_size=3, batched_results=True, execution_mode=mode)["y"]
    assert [len(batch) for batch in batches] == [3, 3, 1]
    close(np.concatenate(batches), predicted(net, X)[1])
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
    doubles = net.run({"a": [1, 2]}, outputs="double", execution_mode=mode)["double"]
    assert doubles.tolist() == [2, 4]
    lengths = net.run({"b": [[5, 5], []]}, outputs="length", execution_mode=mode)["length"]
    assert lengths.tolist() == [2, 0]
    with pytest.raises(gx.InputError, match="'b' is missing"):
        net.run({"a": [1]}, execution_mode=mode)
    with pytest.raises(gx.InputError, match="dict by name"):
        net.run([1], execution_mode=mode)


def noisy(seed=0):
    net = gx.Composition(dtype="float64", seed=seed)
    net.node("y", net.input("x", 2) * net.parameter("w", 1.0) + gx.random.normal(2))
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


def test_outputs_are_given_by_name():
    net = gx.Composition()
    y = net.node("y", net.input("x", ("time",)))
    for wrong in (y, [y], 0):
        for call in (net.run, net.run_one):
            with pytest.raises(gx.InputError, match="unknown node"):
                call([], outputs=wrong)
