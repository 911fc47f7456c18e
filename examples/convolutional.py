"""A convolutional net that gets over 90% of Fashion-MNIST right, in three epochs.

Run it from the project's folder, as `python -m examples.convolutional [FOLDER]`.
"""

import sys
import time
from pathlib import Path

import numpy as np

import graphc as gx
from examples.fashion_mnist import DEBIAN_FOLDER, load

MINIBATCH = 64


def block(channels, width):
    convolution = gx.nn.Conv2d(channels, width, 3, padding=1, bias=False)
    return [convolution, gx.nn.MaxPool2d(2), gx.nn.BatchNorm2d(width), gx.relu]


def build():
    net = gx.Composition(seed=0)
    features = net.add("features", gx.nn.Sequential(*block(1, 16), *block(16, 32)))
    classify = net.add("classify", gx.nn.Linear(32 * 7 * 7, 10))
    image = net.input("pixels", 784).reshape(1, 28, 28)
    net.node("logits", classify(features(image).flatten()))
    return net


def main(folder=DEBIAN_FOLDER, epochs=3):
    images, labels = load(Path(folder), "train")
    test_images, test_labels = load(Path(folder), "t10k")
    net, start = build(), time.perf_counter()
    history = net.learn(
        images,
        labels,
        loss="cross_entropy",
        optimizer=gx.Adam(gx.schedules.cosine(0.005, epochs * len(images) // MINIBATCH)),
        epochs=epochs,
        minibatch_size=MINIBATCH,
        shuffle=True,
        metrics="accuracy",
    )
    seconds = time.perf_counter() - start
    print("training accuracy by epoch:", np.round(history.metrics["accuracy"], 3))
    accuracy = np.mean(net.run(test_images)["logits"].argmax(axis=1) == test_labels)
    print(f"test accuracy {accuracy:.2%} after {seconds:.1f} s")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
