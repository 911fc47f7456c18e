"""Train one classifier of handwritten digits in LLVM mode and in torch mode, and compare them."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import graphc as gx


def build():
    net = gx.Composition(dtype="float64", seed=0)
    pixels = net.input("pixels", 64)
    fc1 = net.add("fc1", gx.nn.Linear(64, 128))
    fc2 = net.add("fc2", gx.nn.Linear(128, 10))
    hidden = net.node("hidden", gx.relu(fc1(pixels / 16)))
    net.node("logits", fc2(hidden))
    return net


def timed_learning(net, images, labels, epochs, mode):
    start = time.perf_counter()
    history = net.learn(
        images,
        labels,
        loss="cross_entropy",
        epochs=epochs,
        minibatch_size=32,
        shuffle=True,
        execution_mode=mode,
    )
    return history.losses, time.perf_counter() - start


def main(modes=("llvm", "torch"), epochs=30):
    images, unseen, labels, answers = train_test_split(
        *load_digits(return_X_y=True), test_size=0.25, random_state=0
    )
    print(f"{len(images)} digits to learn from, {len(unseen)} to test on, {epochs} epochs\n")
    print(f"{'mode':12}{'accuracy':>9}{'first epoch, with compiling':>30}{'other epochs':>15}")
    accuracies, losses = [], []
    for mode in modes:
        net = build()
        net.optimizer = gx.Adam(3e-3)
        first, compiling = timed_learning(net, images, labels, 1, mode)
        others, seconds = timed_learning(net, images, labels, epochs - 1, mode)
        guesses = net.run(unseen, execution_mode=mode)["logits"].argmax(axis=1)
        accuracies.append(np.mean(guesses == answers))
        losses.append(np.concatenate([first, others]))
        print(f"{mode:12}{accuracies[-1]:9.1%}{compiling:28.2f} s{seconds:13.2f} s", flush=True)
    difference = np.ptp(losses, axis=0).max()
    print(f"\nlargest difference between their losses in {len(losses[0])} steps: {difference:.1e}")
    return min(accuracies), difference


if __name__ == "__main__":
    main()
