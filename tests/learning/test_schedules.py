"""Learning rates that follow the count of steps, and weight decay by name."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import graphc as gx
from graphc import schedules
from graphc.schedules import cosine, exponential, linear, warmup
from tests.learning.optimizers import MyAdam
from tests.models import by_hand, close, constant, data, identical, mlp, same_weights
from tests.populations.alone import by_member, learn_both, mlps

X, Y = data(7)
QUICK = {"minibatch_size": 4, "execution_mode": "numpy"}


def wave(step, start=0.5, steps=700, end=0.1):
    return end + (start - end) * (1 + math.cos(math.pi * min(step, steps) / steps)) / 2


@pytest.mark.parametrize(
    ("schedule", "formula"),
    [
        (linear(0.5, 0.1, 700), lambda t: 0.5 - 0.4 * min(t, 700) / 700),
        (cosine(0.5, 700, 0.1), wave),
        (cosine(2, 3), lambda t: wave(t, 2, 3, 0)),
        (exponential(0.5, 0.999), lambda t: 0.5 * 0.999**t),
        (exponential(0.5, 0.9, every=7), lambda t: 0.5 * 0.9 ** (t // 7)),
        (warmup(300, 0.5), lambda t: 0.5 * min(t / 300, 1)),
        (warmup(300, cosine(0.5, 700, 0.1)), lambda t: t / 600 if t < 300 else wave(t - 300)),
        (warmup(0, wave), wave),
    ],
)
def test_formulas_wherever_blocks_end(schedule, formula):
    expected = [formula(step) for step in range(1300)]
    close(whole := schedule(np.arange(1300)), expected)
    assert schedule(2) == whole[2] and type(schedule(2)) is float
    for start, stop in (0, 1300), (5, 6), (3, 290), (299, 1111), (600, 900), (1000, 1300):
        found = schedules.values(schedule, range(start, stop), "it")
        assert (found == whole[start:stop]).all()


def scheduled(kind, rates, decays={}):  # noqa: B006
    """PyTorch's optimizer, under its own scheduler."""

    def make(weights):
        groups = [{"params": x, "weight_decay": decays.get(n, 0)} for n, x in weights.items()]
        optimizer = getattr(torch.optim, kind)(groups, lr=1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [rates(n) for n in weights])
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    return make


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "RMSprop"])
def test_rates_and_decays_by_name(mode, kind):
    def own(step):
        return 0.1 if step < 5 else 0.02

    net, decay = mlp(), {"fc1": 0.3, "fc1.bias": 0.1}
    rates = lambda name: own if "fc2" in name else lambda step: wave(step, 0.1, 10, 0.01)  # noqa: E731
    theirs = scheduled(kind, rates, {"fc1.weight": 0.3, "fc1.bias": 0.1})
    steps = by_hand(net.state_dict(), X, Y, epochs=4, size=2, optimizer=theirs)
    ours = getattr(gx, kind)(cosine(0.1, 10, 0.01), weight_decay=decay, rates={"fc2": own})
    for _ in range(4):  # in LLVM mode, the last call is bound
        net.learn(X, Y, optimizer=ours, minibatch_size=2, execution_mode=mode)
    same_weights(net.state_dict(), steps[-1].weights)


def test_a_change_to_the_decays_counts():
    net, optimizer = constant(1.0), gx.SGD(0.5, weight_decay={"w": 1})
    net.node("flat", 0 * gx.sum(net.parameter("v", 1.0) + net.parameter("u", 1.0)))

    def change(event):
        optimizer.weight_decay["v"] = 0.5 + event.epoch

    optimizer.weight_decay = {"u": 1}
    options = {"callbacks": {"epoch": change}, "execution_mode": "numpy"}
    net.learn([0], minimize="flat", optimizer=optimizer, epochs=3, **options)
    same_weights(net.state_dict(), {"w": [1], "v": 0.75 * 0.25, "u": 0.125})


def test_a_schedule_weighs_a_node():
    net = constant()
    options = {"optimizer": gx.SGD(1), "epochs": 4, "execution_mode": "numpy"}
    net.learn([0], minimize={"y": linear(-3, 0, 3)}, **options)
    close(net.state_dict()["w"], [3 + 2 + 1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gx.SGD(linear(0.1, -0.1, 5)), "cannot be negative"),
        (lambda: gx.SGD(cosine(0.1, 0)), "`steps`.*at least 1"),
        (lambda: gx.SGD(exponential("1", 0.5)), "`start` must be a finite number"),
        (lambda: gx.SGD(lambda step: 1 - step), "at step 2.*`lr`.*at least 0, not -1"),
        (lambda: gx.SGD(rates={"fc1": lambda step: None}), r"rates\['fc1'\].*not None"),
        (lambda: gx.SGD(cosine(gx.each([1, 2]), 5)), "for a population"),
        (lambda: gx.SGD(momentum=linear(0, 1, 5)), "`momentum` must be a number"),
        (lambda: gx.SGD(weight_decay={"fc": 0.1}), "unknown name in `weight_decay` 'fc'"),
        (lambda: gx.SGD(weight_decay={"fc1": -1}), "at least 0"),
    ],
)
def test_bad_rates(make, message):
    with pytest.raises(gx.InputError, match=message):
        mlp().learn(X, Y, optimizer=make(), execution_mode="numpy")


def test_saving_and_copying(tmp_path):
    net, path = mlp(), tmp_path / "file"
    rates, decay = {"fc1": exponential(0.1, 0.5, 2)}, {"fc2": 0.1}
    optimizer = gx.AdamW(warmup(3, cosine(0.1, 4)), weight_decay=decay, rates=rates)
    net.learn(X, Y, optimizer=optimizer, **QUICK)
    net.save(path)
    twins = [gx.load(path)]
    assert repr(twins[0].optimizer) == repr(optimizer)
    for each in net, *twins:
        each.learn(X, Y, **QUICK)
    identical(twins[0].state_dict(), net.state_dict())

    optimizer.rates["fc1"], before = warmup(2, wave), path.read_bytes()
    with pytest.raises(gx.InputError, match=r"rates\['fc1'\].*gx.schedules"):
        net.save(path)
    twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), gx.Population([net])[0]]
    expected = net.learn(X, Y, **QUICK).losses
    for twin in twins:
        close(twin.learn(X, Y, **QUICK).losses, expected)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("make", "numbers", "mode"),
    [
        (gx.SGD, {"lr": gx.each([cosine(0.1 * i, 4 * i) for i in (1, 2, 3)])}, "llvm"),
        (
            gx.SGD,
            {"lr": warmup(gx.each([1, 2, 5]), linear(gx.each([0.1, 0.2, 0.3]), 0, 4))},
            "numpy",
        ),
        (MyAdam, {"lr": gx.each([0.1, wave, exponential(0.1, 0.9)])}, "numpy"),
        (gx.Adam, {"lr": wave, "rates": {"fc1": gx.each([0, 0.1, linear(0, 1, 9)])}}, "numpy"),
        (gx.AdamW, {"lr": cosine(0.1, 5), "weight_decay": {"fc1": gx.each([0, 1, 2])}}, "llvm"),
    ],
)
def test_members(make, numbers, mode):
    options = {"epochs": 3, "minibatch_size": 2}
    population, nets = learn_both(
        mlps(), *by_member(data, [7, 3, 4]), mode, make, numbers, **options
    )
    histories = pickle.loads(pickle.dumps(population[1:])).learn(X, Y, **QUICK)
    for net, history in zip(nets[1:], histories, strict=True):
        close(history.losses, net.learn(X, Y, **QUICK).losses)


def test_members_bring_their_own_schedules(tmp_path):
    nets = mlps()
    for net, lr in zip(nets, [0.1, cosine(0.2, 3), linear(0, 0.3, 3)], strict=True):
        net.optimizer = gx.SGD(lr)
    gx.Population(nets).save(tmp_path / "file")
    for net, history in zip(nets, gx.load(tmp_path / "file").learn(X, Y, **QUICK), strict=True):
        close(history.losses, net.learn(X, Y, **QUICK).losses)
