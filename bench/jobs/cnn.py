"""An epoch of LeNet on Fashion-MNIST."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from workloads import Job, linear_shapes, mlp


@dataclass
class Work:
    count: int = 6400
    channels: tuple[int, int] = (6, 16)
    minibatch: int = 32

    def __post_init__(self) -> None:
        data, (a, b), rng = mlp("learn", self.count), self.channels, np.random.default_rng(0)
        self.images, self.labels = data.inputs["x"].reshape(-1, 1, 28, 28), data.targets["logits"]
        shapes = {"c1.weight": (a, 1, 5, 5), "c1.bias": (a,)}
        shapes |= {"c2.weight": (b, a, 5, 5), "c2.bias": (b,)}
        shapes |= linear_shapes("f1", 16 * b, 120) | linear_shapes("f2", 120, 84)
        shapes |= linear_shapes("f3", 84, 10)
        self.weights = {
            name: np.float32(rng.normal(size=shape) / np.prod(shape[1:] or 100) ** 0.5)
            for name, shape in shapes.items()
        }

    def graphc(self, mode: str) -> Job:
        from with_graphc import load, training

        import graphc as gx

        net, (a, b) = gx.Composition(), self.channels
        x = net.input("x", (1, 28, 28))
        for name, layer in {"c1": gx.nn.Conv2d(1, a, 5), "c2": gx.nn.Conv2d(a, b, 5)}.items():
            x = net.add(f"{name}_pool", gx.nn.MaxPool2d(2))(gx.relu(net.add(name, layer)(x)))
        x = gx.relu(net.add("f1", gx.nn.Linear(16 * b, 120))(x.flatten()))
        x = gx.relu(net.add("f2", gx.nn.Linear(120, 84))(x))
        net.node("logits", net.add("f3", gx.nn.Linear(84, 10))(x))
        load(net, self.weights)
        options = {"loss": "cross_entropy", "optimizer": gx.SGD(0.003), "execution_mode": mode}
        return training(net, self.images, self.labels, minibatch_size=self.minibatch, **options)

    def torch(self, compiled: bool, threads: int) -> Job:
        import torch
        import torch.nn.functional as F
        from with_torch import epoch, tensors

        torch.set_num_threads(threads)
        p = tensors(self.weights, "cpu", grad=True)

        def loss(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            for name in ("c1", "c2"):
                x = F.conv2d(x, p[f"{name}.weight"], p[f"{name}.bias"])
                x = F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2).relu()
            x = F.linear(x.flatten(1), p["f1.weight"], p["f1.bias"]).relu()
            x = F.linear(x, p["f2.weight"], p["f2.bias"]).relu()
            return F.cross_entropy(F.linear(x, p["f3.weight"], p["f3.bias"]), labels)

        parts = (torch.tensor(a).split(self.minibatch) for a in (self.images, self.labels))
        batches, optimizer = list(zip(*parts, strict=True)), torch.optim.SGD(p.values(), 0.003)
        step = torch.compile(loss) if compiled else loss
        return lambda: epoch(step, optimizer, batches)

    def jax(self) -> Job:
        import jax
        from with_jax import cross_entropy, stepper, training

        def loss(p: dict, x: jax.Array, labels: jax.Array) -> jax.Array:
            for name in ("c1", "c2"):
                x = jax.lax.conv_general_dilated(
                    x, p[f"{name}.weight"], (1, 1), "VALID", None, None, ("NHWC", "OIHW", "NHWC")
                )
                n, h, w, c = x.shape
                peaks = x.reshape(n, h // 2, 2, w // 2, 2, c).max((2, 4))
                x = jax.nn.relu(peaks + p[f"{name}.bias"])
            x = x.transpose(0, 3, 1, 2).reshape(n, -1)
            x = jax.nn.relu(x @ p["f1.weight"].T + p["f1.bias"])
            x = jax.nn.relu(x @ p["f2.weight"].T + p["f2.bias"])
            return cross_entropy(x @ p["f3.weight"].T + p["f3.bias"], labels).mean()

        images, size = self.images.transpose(0, 2, 3, 1), self.minibatch
        starts = range(0, self.count, size)
        batches = [(images[i : i + size], self.labels[i : i + size]) for i in starts]
        return training(*stepper(loss, self.weights, "sgd", 0.003), batches)
