"""Optimizers that are written in ops: a user's, `RMSprop` and `Adagrad`."""

import copy
import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.saving import optimizers as saved
from tests.learning.optimizers import Anchored, MyAdam
from tests.models import by_hand, close, constant, data, identical, mlp, same_weights
from tests.populations.alone import by_member, learn_both, mlps

X, Y = data(7)
START = mlp().state_dict()
QUICK = {"minibatch_size": 4, "execution_mode": "numpy"}


def like_torch(ours, kind, arguments, mode):
    net = mlp()
    for _ in range(2):
        net.learn(X, Y, optimizer=ours, epochs=2, minibatch_size=2, execution_mode=mode)
    theirs = lambda weights: getattr(torch.optim, kind)(weights.values(), 0.05, **arguments)  # noqa: E731
    same_weights(
        net.state_dict(), by_hand(START, X, Y, epochs=4, size=2, optimizer=theirs)[-1].weights
    )


@pytest.mark.parametrize(
    ("kind", "arguments", "mode"),
    [
        ("RMSprop", {}, "numpy"),
        ("RMSprop", {"alpha": 0.9, "weight_decay": 0.1, "momentum": 0.5, "centered": True}, "llvm"),
        ("Adagrad", {}, "numpy"),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2}, "llvm"),
    ],
)
def test_formulas(kind, arguments, mode):
    like_torch(getattr(gx, kind)(0.05, **arguments), kind, arguments, mode)


def test_a_users_adam(mode):
    like_torch(MyAdam(0.05), "Adam", {}, mode)


def test_bias_corrections_are_left_to_the_host():
    text = mlp().explain(optimizer=MyAdam())
    assert "pow" not in text and text.count("sqrt") == 4


def test_they_hold_once_they_have_rounded_to_1():
    arguments = {"betas": (0.001, 0.01)}
    like_torch(MyAdam(0.05, **arguments), "Adam", arguments, "numpy")


class TorchAnchored:
    def __init__(self, weights):
        self.weights = list(weights.values())
        self.states = [[x.detach().clone(), x.detach().clone(), 0.1, 0] for x in self.weights]
        self.steps = 0

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def step(self):
        for weight, state in zip(self.weights, self.states, strict=True):
            first, last, norm, total = state
            state[1:] = weight.clone(), 0.5 * norm + weight.grad.norm(), total + weight.grad
            move = (0.3 if self.steps % 2 else -0.2) * (weight - last) + 0.1 * (first - weight)
            weight += move - 0.1 * (weight.grad + 0.01 * state[3]) / (1 + state[2])
        self.steps += 1


def test_states_of_every_kind(mode):
    net, optimizer = mlp(seed=1), Anchored(0.1)
    net.learn(X, Y, optimizer=optimizer, epochs=0, execution_mode="numpy")
    net.load_state_dict(START)  # `init` sees the weights as they are before the first step
    net.learn(X, Y, epochs=2, execution_mode=mode)
    same_weights(
        net.state_dict(), by_hand(START, X, Y, epochs=2, optimizer=TorchAnchored)[-1].weights
    )


def written(update, init=lambda self, weight: None, lr=1.0):
    return type("Mine", (gx.Optimizer,), {"init": init, "update": update})(lr)


def descend(optimizer, net=None, **options):
    """The gradient is always 1."""
    net, options = net or constant(), {"execution_mode": "numpy", **options}
    net.learn([0], [-1000], loss="l1", optimizer=optimizer, **options)
    return -net.state_dict()["w"].item()


def test_control_flow(mode):
    def update(self, weight, gradient, count, lr):
        doubled, _ = gx.scan(lambda x, _: (2 * x, None), gradient, gx.arange(3))
        return gx.cond(count % 2 == 0, lambda: weight - lr * doubled, lambda: weight), count + 1

    assert descend(written(update, lambda *_: 0), epochs=3, execution_mode=mode) == 16


@pytest.mark.parametrize("place", ["attribute", "list", "class", "closure"])
def test_a_change_counts_from_the_next_step(place):
    outer = {"gain": 1.0}

    class Scaled(gx.Optimizer):
        shared = 1.0

        def update(self, weight, gradient, state, lr):
            return weight - self.own * self.gains[0] * self.shared * outer["gain"] * gradient, None

    def change(gain):
        if place in ("attribute", "class"):
            setattr(*((optimizer, "own") if place == "attribute" else (Scaled, "shared")), gain)
        else:
            (optimizer.gains if place == "list" else outer)[0 if place == "list" else "gain"] = gain

    net, optimizer = constant(), Scaled(1.0)
    optimizer.own, optimizer.gains = 1.0, [1.0]
    assert descend(optimizer, net, epochs=2, callbacks={"epoch": lambda event: change(10)}) == 11
    assert [descend(optimizer, net, execution_mode="llvm") for _ in range(3)] == [21, 31, 41]
    change(1)  # by now the call is bound
    assert descend(optimizer, net, execution_mode="llvm") == 42


def test_a_count_may_fall_behind():
    def update(self, weight, gradient, count, lr):
        return (weight, count) if self.rests else (weight - 2.0**count, count + 1)

    net, optimizer, found = constant(), written(update, lambda *_: 0), []
    for optimizer.rests in False, True, False:
        found.append(descend(optimizer, net, epochs=2))
    assert found == [1 + 2, 1 + 2, 1 + 2 + 4 + 8]


def counting(self, weight, gradient, state, lr):
    self.steps = getattr(self, "steps", 0) + 1
    return weight - gradient / self.steps, None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: written(lambda self, w, g, s, lr: w - g), r"must return \(weight, state\)"),
        (lambda: written(lambda self, w, g, s, lr: (gx.sum(w), s)), r"the weight from f64\[1\]"),
        (lambda: written(lambda self, w, g, s, lr: (w, g)), "value where None is needed"),
        (lambda: written(lambda self, w, g, s, lr: (w + gx.random.normal(1), s)), "draws noise"),
        (lambda: written(counting), "Keep what changes in the state"),
        (lambda: gx.Optimizer(0.1), "must define `update"),
        (lambda: object.__new__(MyAdam), r"must call `super\(\).__init__"),
        (lambda: MyAdam(eps=gx.each([1, 2])), "for a population"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(gx.GraphcError, match=message):
        descend(make())


def reloaded(model, tmp_path):
    model.save(tmp_path / "file")
    return gx.load(tmp_path / "file")


COPIES = [reloaded, lambda x, _: copy.deepcopy(x), lambda x, _: pickle.loads(pickle.dumps(x))]


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("kind", [MyAdam, Anchored, gx.RMSprop, gx.Adagrad])
def test_copies_go_on(duplicate, kind, tmp_path):
    for model in mlp(), gx.Population(mlps(2)):
        lr = gx.each([0.1, 0.2]) if isinstance(model, gx.Population) else 0.1
        optimizer = kind(gx.schedules.linear(lr, 0, 9))
        setattr(optimizer, "pull" if kind is Anchored else "eps", lr)
        model.learn(X, Y, optimizer=optimizer, **QUICK)
        twin = duplicate(model, tmp_path)
        assert type(twin.optimizer) is kind
        for each in model, twin:
            each.learn(X, Y, **QUICK)
        identical(twin.state_dict(), model.state_dict())


def test_a_file_whose_optimizer_is_not_defined_loses_nothing(monkeypatch, tmp_path):
    net = mlp()
    net.learn(X, Y, optimizer=MyAdam(0.1, eps=0.5), **QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(saved, "_subclasses", lambda base: [])
        twin = reloaded(net, tmp_path)
    with pytest.raises(gx.InputError, match=r"MyAdam.*Define or import that class"):
        twin.learn(X, Y, **QUICK)
    twin = reloaded(twin, tmp_path)
    close(twin.learn(X, Y, **QUICK).losses, net.learn(X, Y, **QUICK).losses)


def test_attributes_in_a_file(tmp_path):
    net, optimizer = mlp(), Anchored(0.1)
    net.optimizer, optimizer.notes = optimizer, {1: [(None, "a")], "b": np.float32([1, 2])}
    assert repr(reloaded(net, tmp_path).optimizer) == repr(optimizer)
    optimizer.squash = np.tanh
    with pytest.raises(gx.InputError, match=r"`squash`.*pickle"):
        net.save(tmp_path / "file")
    assert pickle.loads(pickle.dumps(net)).optimizer.squash is np.tanh


@pytest.mark.parametrize(
    ("make", "numbers", "mode"),
    [
        (MyAdam, {"lr": 0.1, "betas": gx.each([(0.9, 0.99), (0.5, 0.9), (0, 0.5)])}, "llvm"),
        (Anchored, {"lr": gx.each([0.1, 0.2, 0.3])}, "llvm"),
        (Anchored, {"lr": 0.1}, "torch-eager"),
        (gx.RMSprop, {"momentum": gx.each([0, 0.5, 0.9])}, "numpy"),
        (gx.Adagrad, {"initial_accumulator_value": gx.each([0, 1, 2]), "lr_decay": 0.1}, "numpy"),
    ],
)
def test_members(make, numbers, mode):
    options = {"epochs": 3, "minibatch_size": 2}
    population, nets = learn_both(
        mlps(), *by_member(data, [7, 3, 4]), mode, make, numbers, **options
    )
    member = population[1]
    close(member.learn(X, Y, **QUICK).losses, nets[1].learn(X, Y, **QUICK).losses)


def test_members_that_have_and_have_not_learned():
    nets = mlps(2)
    for net in nets:
        net.optimizer = Anchored(0.1)
    nets[0].learn(X, Y, **QUICK)
    histories = gx.Population(nets).learn(X, Y, **QUICK)
    for net, history in zip(nets, histories, strict=True):
        close(history.losses, net.learn(X, Y, **QUICK).losses)


def test_wide_layers_whose_weights_lie_in_panels():
    def update(self, weight, gradient, state, lr):
        rows = 0.9 * state + gx.mean(gradient**2, axis=-1, keepdims=True)
        turned = gradient @ gradient.T @ gradient if gradient.ndim == 2 else gradient
        return weight - lr * (gradient + turned) / gx.sqrt(rows + 1), rows

    net, rng = gx.Composition(dtype="float64"), np.random.default_rng(0)
    net.node("y", net.add("fc", gx.nn.Linear(70, 50))(net.input("x", 70)))
    x, y = rng.standard_normal((32, 70)), rng.standard_normal((32, 50))
    for optimizer in written(update, lambda *_: 0), Anchored(0.1):
        gx.testing.assert_equivalent(net, x, y, optimizer=optimizer, minibatch_size=8, modes="llvm")
