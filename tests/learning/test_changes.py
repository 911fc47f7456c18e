"""A change counts from the next step, and one that would have no effect is refused."""

import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from tests.models import by_hand, close, constant, data, identical, mlp, same_weights

X, Y = data(7)
START = mlp().state_dict()


def weight(net):
    return net.state_dict()["w"].item()


@pytest.mark.parametrize("sync", [{}, {"parameters": None}])
@pytest.mark.parametrize("moment", ["epoch", "minibatch", "trial", "optimization_step"])
@pytest.mark.parametrize("given", [([1], [1]), ([([1], [1])],)], ids=["arrays", "iterable"])
def test_a_callback_may_replace_the_optimizer(mode, given, moment, sync):
    net, still = constant(), gx.SGD(0)
    callbacks = {moment: lambda event: setattr(net, "optimizer", still)}
    options = {"epochs": 10, "sync": sync, "callbacks": callbacks, "execution_mode": mode}
    net.learn(*given, optimizer=gx.SGD(0.1), **options)
    close(weight(net), 0.2)
    assert net.optimizer is still


def test_compiled_torch_follows_another_optimizer():
    net = constant()
    callbacks = {"epoch": lambda event: setattr(net, "optimizer", gx.SGD(0))}
    net.learn(
        [1], [1], optimizer=gx.SGD(0.1), epochs=3, callbacks=callbacks, execution_mode="torch"
    )
    close(weight(net), 0.2)


def test_optimizers_that_take_turns_keep_their_own_moments(mode):
    net, ours = mlp(), [gx.Adam(0.05), gx.SGD(0.1, 0.9)]
    turn = {"before_minibatch": lambda event: setattr(net, "optimizer", ours[event.minibatch % 2])}
    net.learn(X, Y, callbacks=turn, execution_mode=mode)

    class InTurns:
        def __init__(self, weights):
            weights = list(weights.values())
            self.both = [torch.optim.Adam(weights, 0.05), torch.optim.SGD(weights, 0.1, 0.9)]
            self.zero_grad = self.both[0].zero_grad

        def step(self):
            self.both[0].step()
            self.both.reverse()

    same_weights(net.state_dict(), by_hand(START, X, Y, optimizer=InTurns)[-1].weights)


@pytest.mark.parametrize(
    ("kind", "arguments", "change"),
    [
        ("SGD", {"momentum": 0.9}, {"nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9}, {"dampening": 0.5, "momentum": 0.5}),
        ("SGD", {}, {"dampening": 0.5, "momentum": 0.5}),
        ("Adam", {}, {"betas": [0.5, 0.9], "eps": 0.1}),
        ("AdamW", {}, {"weight_decay": 0.5}),
    ],
)
@pytest.mark.parametrize("when", ["in a callback", "between brief calls"])
def test_every_setting_may_change(mode, kind, arguments, change, when):
    net, ours = mlp(), getattr(gx, kind)(0.05, **arguments)

    def after(epoch):
        for name in change if epoch == 2 else ():
            setattr(ours, name, change[name])

    options = {"optimizer": ours, "minibatch_size": 7, "execution_mode": mode}
    if when == "in a callback":
        net.learn(X, Y, epochs=5, callbacks={"epoch": lambda e: after(e.epoch)}, **options)
    else:
        for epoch in range(5):
            net.learn(X, Y, **options)
            after(epoch)

    def theirs(weights):
        optimizer = getattr(torch.optim, kind)(weights.values(), 0.05, **arguments)
        changes = iter([{}, {}, change, {}, {}])
        optimizer.register_step_post_hook(lambda x, *_: x.param_groups[0].update(next(changes)))
        return optimizer

    same_weights(
        net.state_dict(), by_hand(START, X, Y, epochs=5, size=7, optimizer=theirs)[-1].weights
    )


@pytest.mark.parametrize(
    ("holder", "name", "value", "message"),
    [
        ("sgd", "learning_rate", 0.1, "called `lr`"),
        ("sgd", "momentun", 0.1, "Did you mean `momentum`"),
        ("sgd", "betas", (0.9, 0.9), "can set .*`momentum`"),
        ("sgd", "lr", -1, "at least 0"),
        ("sgd", "rates", 0.1, "must be a dict"),
        ("adam", "momentum", 0.9, "can set .*`betas`"),
        ("adam", "betas", 0.9, "two numbers"),
        ("net", "optimiser", gx.SGD(0), "Did you mean `optimizer`"),
        ("net", "output", "hidden", "Did you mean `outputs`"),
        ("net", "learning_rate", 0.1, "net.optimizer.lr"),
        ("net", "loss", "l1", "Pass it to `learn`"),
        ("net", "seed", 3, "Pass it to `Composition`"),
        ("history", "loss", [], "only for reading"),
        ("history", "losses", [], "only for reading"),
        ("event", "stop", True, r"Call `event.stop\(\)`"),
        ("event", "epoch", 5, "only for reading"),
    ],
)
def test_setting_what_has_no_effect_is_refused(holder, name, value, message):
    net, events = mlp(), []
    history = net.learn(X, Y, callbacks={"run": events.append}, execution_mode="numpy")
    holders = {"sgd": gx.SGD(), "adam": gx.Adam(), "net": net, "history": history}
    chosen = holders.get(holder, events[0])
    before = dict(vars(chosen))
    with pytest.raises(gx.InputError, match=message):
        setattr(chosen, name, value)
    assert vars(chosen) == before


class Counted(gx.Adam):
    def __init__(self):
        self.restarts = 0
        super().__init__(0.1)


def test_subclasses_keep_attributes_of_their_own():
    class Net(gx.Composition):
        def __init__(self):
            super().__init__()
            self.fc = self.add("fc", gx.nn.Linear(1, 1))
            self.node("y", self.fc(self.input("x", 1)))

    net, optimizer = Net(), Counted()
    net.history = net.learn([1], [1], optimizer=optimizer, execution_mode="numpy")
    optimizer.restarts += 1
    assert pickle.loads(pickle.dumps(optimizer)).restarts == len(net.history.losses) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda optimizer: optimizer.rates.update(v=0.5), "unknown name in `rates` 'v'"),
        (lambda optimizer: optimizer.rates.update(fixed=0.5), "'fixed'.*frozen"),
        (lambda optimizer: setattr(optimizer, "nesterov", True), "needs a momentum"),
    ],
)
def test_a_setting_without_effect_is_refused_at_the_next_step(mode, change, message):
    net, optimizer = constant(), gx.SGD(0.1)
    net.parameter("fixed", 1.0, trainable=False)
    options = {"epochs": 2, "callbacks": {"epoch": lambda event: change(optimizer)}}
    with pytest.raises(gx.InputError, match=message):
        net.learn([1], [1], optimizer=optimizer, execution_mode=mode, **options)
    close(weight(net), 0.2)


@pytest.mark.parametrize("given", [([1, 2, 3], [0, 0, 0]), ([([k], [0]) for k in (1, 2, 3)],)])
def test_a_callback_may_add_to_the_graph(mode, given):
    net = gx.Composition(dtype="float64")
    x, total = net.input("x", ()), net.state("total", 0.0)
    net.node("y", net.parameter("w", 1.0) * x)

    def extend(event):
        if event.minibatch == 0:
            net.update(total, lambda total: total + x)
            net.node("double", 2 * x)

    options = {"retain": {"outputs": "trial"}, "sync": {"values": "run"}, "execution_mode": mode}
    history = net.learn(*given, optimizer=gx.SGD(0), callbacks={"minibatch": extend}, **options)
    assert (net.state_dict()["total"], net.values["double"]) == (5, 6)
    identical(history.outputs, {"y": np.array([1.0, 2, 3]), "double": np.array([4.0, 6])})


def test_a_callback_may_choose_other_outputs(mode):
    net = mlp()
    options = {"epochs": 3, "retain": {"outputs": "epoch"}, "execution_mode": mode}
    choose = {"epoch": lambda e: setattr(net, "outputs", ["hidden"] if e.epoch == 0 else None)}
    history = net.learn(X, Y, optimizer=gx.SGD(0.1), callbacks=choose, **options)
    steps = by_hand(START, X, Y, epochs=3)
    close(history.outputs["y"], np.concatenate([step.output for step in steps]))
    close(history.outputs["hidden"], np.concatenate([step.hidden for step in steps[7:14]]))


@pytest.mark.parametrize("holder", [list, np.array, np.float32, torch.tensor])
def test_data_that_changes_after_an_epoch_counts(mode, holder):
    targets, held_out = holder([1.0, 1.0]), holder([3.0])

    def change(event):
        targets[1] = held_out[0] = 5.0

    options = {"optimizer": gx.SGD(0), "epochs": 2, "callbacks": {"epoch": change}}
    history = constant().learn(
        [0, 0], targets, validation=([0], held_out), execution_mode=mode, **options
    )
    assert history.losses.tolist() == [1, 1, 1, 25]
    assert history.validation_losses.tolist() == [9, 25]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_array_that_changes_within_an_epoch_counts(mode, dtype, monkeypatch):
    monkeypatch.setattr("graphc.torch.devices.free_bytes", lambda device: 1 << 30)  # as on a GPU
    targets = np.ones(3, dtype)
    change = {"minibatch": lambda event: np.add(targets, 1, out=targets)}
    options = {"optimizer": gx.SGD(0), "callbacks": change, "execution_mode": mode}
    assert constant().learn([0, 0, 0], targets, **options).losses.tolist() == [1, 4, 9]


@pytest.mark.parametrize("change", ["in place", "in the dict"])
def test_arrays_that_change_after_many_epochs_count(mode, change):
    targets = {"y": np.ones(1)}

    def each_epoch(event):
        if event.epoch == 2 and change == "in place":
            targets["y"][0] = 5
        elif event.epoch == 2:
            targets["y"] = np.full(1, 5.0)

    options = {"optimizer": gx.SGD(0), "epochs": 4, "callbacks": {"epoch": each_epoch}}
    history = constant().learn(np.zeros(1), targets, execution_mode=mode, **options)
    assert history.losses.tolist() == [1, 1, 1, 25]


def test_a_list_of_minibatches_may_be_reordered(mode):
    pairs = [([0], [1]), ([0], [2])]
    options = {"epochs": 2, "callbacks": {"epoch": lambda event: pairs.reverse()}}
    history = constant().learn(pairs, optimizer=gx.SGD(0), execution_mode=mode, **options)
    assert history.losses.tolist() == [1, 4, 4, 1]


def test_changed_data_is_checked():
    def learn(change):
        x, labels = list(X), [0] * 7
        callbacks = {"epoch": lambda event: change(x, labels)}
        options = {"loss": "cross_entropy", "epochs": 2, "execution_mode": "numpy"}
        mlp().learn(x, labels, callbacks=callbacks, **options)

    with pytest.raises(gx.InputError, match="example 3"):
        learn(lambda x, labels: labels.__setitem__(3, 2))
    with pytest.raises(gx.InputError, match=r"from 7 examples.* to 6"):
        learn(lambda x, labels: (x.pop(), labels.pop()))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda net: setattr(net, "optimizer", gx.SGD(0)), "optimizer"),
        (lambda net: net.load_state_dict(START), "weights"),
        (lambda net: setattr(net, "outputs", "y"), "graph"),
    ],
)
def test_the_harness_refuses_a_change_that_its_copies_would_miss(change, part):
    net = mlp()
    with pytest.raises(gx.InputError, match=f"callback changed the {part}"):
        gx.testing.assert_equivalent(
            net, X, Y, modes="numpy", callbacks={"run": lambda e: change(net)}
        )
