"""The jobs that every contender runs: same data, same initial weights, same steps."""

from __future__ import annotations

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

Arrays = dict[str, np.ndarray]
Job = Callable[[], float]  # does the work once; returns the mean loss, or a checksum of outputs


@dataclass
class Layer:
    """activation(linear(concat(sources))), with parameters `<name>_fc.weight` and `.bias`."""

    name: str
    sources: tuple[str, ...]
    width: int
    activation: str | None


@dataclass
class Dense:
    """A feed-forward graph. task: learn (an epoch), run (one call), each (a call a minibatch)."""

    task: str
    layers: list[Layer]
    inputs: Arrays
    targets: Arrays
    loss: str = "mse"
    optimizer: str = "sgd"
    rate: float = 0.1
    minibatch: int = 1

    def __post_init__(self) -> None:
        widths = {name: data.shape[1] for name, data in self.inputs.items()}
        shapes = {}
        for layer in self.layers:
            fan_in = sum(widths[source] for source in layer.sources)
            shapes |= linear_shapes(f"{layer.name}_fc", fan_in, layer.width)
            widths[layer.name] = layer.width
        self.weights = draw(shapes)
        self.count = len(next(iter(self.inputs.values())))


@dataclass
class Tagger:
    """One epoch of a bidirectional tanh RNN that labels every step of sequences of many lengths."""

    count: int = 2048
    features: int = 32
    hidden: int = 64
    tags: int = 17
    minibatch: int = 32
    rate: float = 0.1

    def __post_init__(self) -> None:
        rng = np.random.default_rng(1)
        lengths = np.clip(rng.lognormal(2.9, 0.6, self.count), 2, 96).astype(int)
        self.words = [rng.standard_normal((n, self.features), np.float32) for n in lengths]
        self.labels = [words[:, : self.tags].argmax(axis=1) for words in self.words]
        shapes = linear_shapes("out", 2 * self.hidden, self.tags)
        for cell in ("fwd", "bwd"):
            shapes[f"{cell}.weight_ih"] = (self.hidden, self.features)
            shapes[f"{cell}.weight_hh"] = (self.hidden, self.hidden)
            shapes[f"{cell}.bias_ih"] = shapes[f"{cell}.bias_hh"] = (self.hidden,)
        self.weights = draw(shapes)


@dataclass
class Voxels:
    """One step of linear, batch norm, ReLU and a max over each voxel's 1 to 100 points."""

    count: int = 12000
    features: int = 9
    channels: int = 64
    rate: float = 0.01

    def __post_init__(self) -> None:
        rng = np.random.default_rng(2)
        self.lengths = np.minimum(rng.geometric(1 / 25, self.count), 100)
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        self.points = rng.standard_normal((self.offsets[-1], self.features), np.float32)
        self.target = rng.random((self.count, self.channels), np.float32)
        self.weights = draw(linear_shapes("fc", self.features, self.channels))
        self.weights["norm.weight"] = np.ones(self.channels, np.float32)
        self.weights["norm.bias"] = np.zeros(self.channels, np.float32)


def linear_shapes(name: str, fan_in: int, width: int) -> dict[str, tuple[int, ...]]:
    return {f"{name}.weight": (width, fan_in), f"{name}.bias": (width,)}


def draw(shapes: dict[str, tuple[int, ...]]) -> Arrays:
    rng = np.random.default_rng(0)
    return {n: (rng.uniform(-1, 1, s) / s[-1] ** 0.5).astype(np.float32) for n, s in shapes.items()}


def chain(hidden: tuple[int, ...], activation: str) -> list[Layer]:
    names = ["x", *(f"h{i}" for i in range(len(hidden)))]
    pairs = zip(pairwise(names), hidden, strict=True)
    return [Layer(name, (source,), width, activation) for (source, name), width in pairs]


def xor(hidden: tuple[int, ...] = (10,), minibatch: int = 1) -> Dense:
    x = np.tile(np.float32([[0, 0], [0, 1], [1, 0], [1, 1]]), (5_000, 1))
    x = x[: len(x) // minibatch * minibatch]
    layers = chain(hidden, "sigmoid")
    layers.append(Layer("y", (layers[-1].name,), 1, "sigmoid"))
    targets = {"y": np.float32(x[:, :1] != x[:, 1:])}
    return Dense("learn", layers, {"x": x}, targets, minibatch=minibatch)


def semantic(width: int = 15, minibatch: int = 1) -> Dense:
    """The shape of Rumelhart's semantic network, on made-up facts."""
    rng = np.random.default_rng(3)
    fact = np.arange(6_000) % 24
    inputs = {"item": np.eye(8, dtype="f4")[fact // 3], "relation": np.eye(3, dtype="f4")[fact % 3]}
    heads = {"noun": 8, "is": 12, "has": 9, "can": 9}
    layers = [
        Layer("rep", ("item",), 8, "sigmoid"),
        Layer("mix", ("rep", "relation"), width, "sigmoid"),
    ]
    layers += [Layer(name, ("mix",), size, "sigmoid") for name, size in heads.items()]
    targets = {name: np.float32(rng.random((24, size)) < 0.3)[fact] for name, size in heads.items()}
    return Dense(
        "learn", layers, inputs, targets, optimizer="adam", rate=0.001, minibatch=minibatch
    )


def mlp(task: str, count: int, hidden: tuple[int, ...] = (256,), minibatch: int = 32) -> Dense:
    def read(name: str, header: int) -> np.ndarray:
        path = FASHION_MNIST / name
        return np.frombuffer(gzip.decompress(path.read_bytes()), "u1", offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)[:count] / np.float32(255)
    labels = read("train-labels-idx1-ubyte.gz", 8)[:count].astype(np.int64)
    layers = chain(hidden, "relu")
    layers.append(Layer("logits", (layers[-1].name,), 10, None))
    return Dense(
        task, layers, {"x": images}, {"logits": labels}, "cross_entropy", "sgd", 0.02, minibatch
    )


Work = Dense | Tagger | Voxels


def precision(work: Work) -> str:
    return next(iter(work.weights.values())).dtype.name


def in_float64(make: Callable[[], Work]) -> Work:
    def widened(x: object) -> object:
        if isinstance(x, dict):
            return {name: widened(value) for name, value in x.items()}
        if isinstance(x, list):
            return [widened(value) for value in x]
        return x.astype(np.float64) if getattr(x, "dtype", None) == np.float32 else x

    work = make()
    vars(work).update(widened(vars(work)))
    return work


def without_zeros(make: Callable[[], Dense]) -> Dense:
    """Centred inputs and tanh, which leave no product any term to skip."""
    work = make()
    work.inputs = {name: x - np.float32(0.3) for name, x in work.inputs.items()}
    for layer in work.layers:
        layer.activation = layer.activation and "tanh"
    return work


WORKLOADS: dict[str, Callable[[], Work]] = {
    "xor": xor,
    "semantic": semantic,
    "mlp": partial(mlp, "learn", 16_000),
    "mlp-wide": partial(mlp, "learn", 8_192, (1024, 1024), 256),
    "mlp-run": partial(mlp, "run", 30_000),
    "mlp-each": partial(mlp, "each", 5_000, (32,), 1),
    "birnn": Tagger,
    "voxels": Voxels,
}


def operations(work: Work) -> float:
    """The floating-point operations in the job's matrix products, with none for padding."""
    sizes = {name: array.size for name, array in work.weights.items() if array.ndim == 2}
    if isinstance(work, Dense):
        rows, learns = work.count, work.task == "learn"
        first = [f"{x.name}_fc.weight" for x in work.layers if set(x.sources) <= set(work.inputs)]
    else:
        rows, learns = (
            sum(map(len, work.words)) if isinstance(work, Tagger) else len(work.points),
            True,
        )
        first = ["fwd.weight_ih", "bwd.weight_ih", "fc.weight"]
    # Learning adds the weights' gradients, and past the first layer, the inputs'.
    products = {name: 1 + learns * (1 + (name not in first)) for name in sizes}
    return 2.0 * rows * sum(size * products[name] for name, size in sizes.items())
