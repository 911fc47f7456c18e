"""A cross-validated sweep of learning rates for a small GRU: every rate on every fold at once.

The task is to say whether a sequence's first number was larger than its last. Each member has its
own rate and its own folds, and stops early by itself.
"""

import itertools

import numpy as np

import graphc as gx

RATES, FOLDS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 1.0), 5


def build(width=12):
    net = gx.Composition()
    cell = net.add("cell", gx.nn.GRUCell(1, width))
    last, _ = gx.scan(lambda h, x: (cell(x, h), None), gx.zeros(width), net.input("x", ("time", 1)))
    net.node("logits", net.add("out", gx.nn.Linear(width, 2))(last))
    return net


def make_data(count):
    rng = np.random.default_rng(0)
    sequences = [rng.standard_normal((length, 1)) for length in rng.integers(3, 12, count)]
    return gx.Ragged.from_list(sequences), np.array([int(x[0, 0] > x[-1, 0]) for x in sequences])


def main(mode="llvm", count=500, epochs=40):
    x, y = make_data(count)
    rates, folds = zip(*itertools.product(RATES, range(FOLDS)), strict=True)
    held_out = [np.arange(count) % FOLDS == fold for fold in folds]

    population = gx.Population.repeat(build(), len(rates))
    histories = population.learn(
        gx.each([x[~rows] for rows in held_out]),
        gx.each([y[~rows] for rows in held_out]),
        validation=gx.each([(x[rows], y[rows]) for rows in held_out]),
        loss="cross_entropy",
        optimizer=gx.Adam(gx.each(rates)),
        minibatch_size=16,
        shuffle=True,
        epochs=epochs,
        patience=5,
        execution_mode=mode,
    )

    losses = np.nanmin(histories.validation_losses, axis=1).reshape(len(RATES), FOLDS)
    lasted = np.reshape([len(history.epoch_losses) for history in histories], losses.shape)
    print("  rate   validation loss   epochs")
    for rate, by_fold, counts in zip(RATES, losses, lasted, strict=True):
        print(f"{rate:6}   {by_fold.mean():.3f} ± {by_fold.std():.3f}     {counts.mean():4.0f}")
    return dict(zip(RATES, losses.mean(axis=1), strict=True))


if __name__ == "__main__":
    main()
