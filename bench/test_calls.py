"""What it costs to vary a call, to watch it, and to let graphc choose its sizes."""

import numpy as np
from contenders import isolated, timed
from measures import classifier, noise, peak_growth

import graphc as gx


def seconds_of_sizes(sizes):
    classifier((2, 2)).learn(noise(1, 2), noise(1, 2))  # whatever is paid once a process
    net, x, y = classifier((8, 16, 4)), noise(64, 8), noise(64, 4)
    return timed(lambda: [net.learn(x[:k], y[:k], minibatch_size=k) for k in sizes])[0]


def test_many_minibatch_sizes(claim, tmp_path):
    one, many = (
        isolated(seconds_of_sizes, sizes, GRAPHC_CACHE_DIR=str(tmp_path / name))
        for name, sizes in {"one": [32] * 50, "many": range(1, 51)}.items()
    )
    claim("`learn` at 50 minibatch sizes over one, compiling included", many / one, at_most=6)


def seconds_of_watching(epochs):
    net, x, y = classifier((8, 16, 4)), noise(64, 8), noise(64, 4)
    watch = {"retain": {"outputs": "trial"}, "callbacks": {"epoch": lambda e: e.history.outputs}}
    net.learn(x, y, minibatch_size=32, **watch)
    return timed(lambda: net.learn(x, y, minibatch_size=32, epochs=epochs, **watch))[0]


def test_reading_outputs_in_each_epoch(claim):
    few, many = (isolated(seconds_of_watching, epochs) for epochs in (1000, 4000))
    claim("reading `history.outputs` in each epoch, 4,000 epochs over 1,000", many / few, at_most=5)


def pairs_memory(call):
    net = gx.Composition()
    x = net.input("x", ("time", 8))
    net.node("y", gx.mean(gx.sigmoid(x @ net.parameter("w", np.eye(8)) @ x.T) @ x, 0))

    def job(x, y):
        if call == "run":
            return net.run(x, progress=False)
        validation = (x, y) if call == "validation" else None
        return net.learn(x[:4], y[:4], minibatch_size=2, validation=validation, progress=False)

    x, y = noise(256, 1000, 8), noise(256, 8)
    job(x[:4, :2], y[:4])  # compiles
    return peak_growth(lambda: job(x, y))


def test_memory_of_chosen_sizes(claim):
    learning, validating, running = (
        isolated(pairs_memory, call) for call in ("learn", "validation", "run")
    )
    what = (
        "a score for each pair in 256 sequences of 1,000, memory over that of learning 2 at a time"
    )
    claim(f"{what}: with validation", validating / learning, at_most=1.5)
    claim("the same: `run`", running / learning, at_most=1)


def seeded(seed):
    net = gx.Composition(seed=seed)
    hidden = gx.tanh(net.add("hidden", gx.nn.Linear(2, 10))(net.input("x", 2)))
    net.node("y", net.add("out", gx.nn.Linear(10, 1))(hidden))
    return net


def seconds_of_seeds():
    old, x, y = seeded(0), noise(4, 2), noise(4, 1)
    weights = [seeded(seed).state_dict() for seed in range(50)]

    def learn(net):
        net.learn(x, y, optimizer=gx.SGD(0.1), epochs=100)

    def rebuilding():
        for seed in range(50):
            learn(seeded(seed))

    def reloading():
        for each in weights:
            old.load_state_dict(each)
            learn(old)

    return np.min([[timed(rebuilding)[0], timed(reloading)[0]] for _ in range(7)], axis=0)


def test_a_second_composition(claim):
    rebuilding, reloading = isolated(seconds_of_seeds)
    text = "a new seed's model built and trained briefly, over new weights loaded and trained"
    claim(text, rebuilding / reloading, at_most=5)
