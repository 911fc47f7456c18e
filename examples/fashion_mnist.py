"""Train a 784-256-10 classifier on Fashion-MNIST.

The data is Debian's `dataset-fashion-mnist`, or any folder with the four IDX files, gzipped or not.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np

import graphc as gx

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def build():
    net = gx.Composition(seed=0)
    pixels = net.input("pixels", 784)
    fc1 = net.add("fc1", gx.nn.Linear(784, 256))
    fc2 = net.add("fc2", gx.nn.Linear(256, 10))
    hidden = net.node("hidden", gx.relu(fc1(pixels)))
    net.node("logits", fc2(hidden))
    return net


def read_idx(path):
    """An IDX file of bytes: two zeros, the type, the rank, each size, then the data."""
    zipped = path.with_name(f"{path.name}.gz")
    if not path.is_file() and not zipped.is_file():
        raise SystemExit(
            f"{path.parent} has neither {path.name} nor {zipped.name}. "
            "Run `apt install dataset-fashion-mnist`, or name the folder that holds the files."
        )
    content = path.read_bytes() if path.is_file() else gzip.decompress(zipped.read_bytes())
    if content[:3] != b"\0\0\x08":
        raise SystemExit(f"{path} is not an IDX file of bytes.")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def load(folder, split):
    images = read_idx(folder / f"{split}-images-idx3-ubyte")
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte")
    return images.reshape(-1, 784) / np.float32(255), labels


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--mode", default="llvm", choices=[str(x) for x in gx.ExecutionMode])
    parser.add_argument("--device", help="for the torch modes, such as cuda")
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args(arguments)
    where = {"execution_mode": options.mode, "device": options.device}
    images, labels = load(options.folder, "train")
    test_images, test_labels = load(options.folder, "t10k")

    net, optimizer, start = build(), gx.Adam(1e-3), time.perf_counter()

    def after_epoch(event):
        print(f"epoch {event.epoch + 1}: loss {event.loss:.4f}")
        optimizer.lr *= 0.6

    net.learn(
        images,
        labels,
        loss="cross_entropy",
        optimizer=optimizer,
        epochs=options.epochs,
        minibatch_size=32,
        shuffle=True,
        callbacks={"epoch": after_epoch},
        **where,
    )
    seconds = time.perf_counter() - start
    accuracy = np.mean(net.run(test_images, **where)["logits"].argmax(axis=1) == test_labels)
    print(f"test accuracy {accuracy:.2%} after {seconds:.1f} s in {options.mode} mode")
    return accuracy


if __name__ == "__main__":
    main()
