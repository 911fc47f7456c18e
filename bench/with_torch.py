"""The workloads as a practised PyTorch user writes them. Converting the data, and moving it to
the device, is not timed."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from workloads import Dense, Job, Tagger, Voxels, precision

ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu, None: lambda x: x}
LOSSES = {"mse": F.mse_loss, "cross_entropy": F.cross_entropy}
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


def build(
    work: Dense | Tagger | Voxels, compiled: bool, threads: int, device: str = "cpu"
) -> Job | None:
    torch.set_num_threads(threads)
    torch.set_default_dtype(getattr(torch, precision(work)))
    wrap = torch.compile if compiled else lambda f: f
    if isinstance(work, Tagger):
        return None if compiled else tagger(work, device)  # Dynamo skips nn.RNN
    return (voxels if isinstance(work, Voxels) else dense)(work, wrap, device)


def tensors(
    arrays: dict[str, np.ndarray], device: str, grad: bool = False
) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(x, device=device, requires_grad=grad) for name, x in arrays.items()}


def epoch(loss: Callable, optimizer: torch.optim.Optimizer, batches: Iterable[tuple]) -> float:
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        value = loss(*batch)
        value.backward()
        optimizer.step()
        losses.append(value.detach())  # reading it here would make the host wait for a GPU
    return torch.stack(losses).mean().item()


def dense(work: Dense, wrap: Callable, device: str, epoch: Callable = epoch) -> Job:
    p = tensors(work.weights, device, grad=work.task == "learn")
    inputs, targets = tensors(work.inputs, device), tensors(work.targets, device)

    def forward(given: dict) -> dict:
        values = dict(given)
        for layer in work.layers:
            parts = [values[source] for source in layer.sources]
            x = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            x = F.linear(x, p[f"{layer.name}_fc.weight"], p[f"{layer.name}_fc.bias"])
            values[layer.name] = ACTIVATIONS[layer.activation](x)
        return {name: values[name] for name in targets}

    def loss(x: dict, y: dict) -> torch.Tensor:
        return sum(LOSSES[work.loss](out, y[name]) for name, out in forward(x).items())

    def cut(data: dict, size: int) -> list[dict]:
        return [{k: v[i : i + size] for k, v in data.items()} for i in range(0, work.count, size)]

    if work.task == "learn":
        batches = list(zip(cut(inputs, work.minibatch), cut(targets, work.minibatch), strict=True))
        optimizer = OPTIMIZERS[work.optimizer](p.values(), work.rate, fused=True)
        step = wrap(loss)
        return lambda: epoch(step, optimizer, batches)

    call, chunks = wrap(forward), cut(inputs, work.minibatch if work.task == "each" else work.count)

    @torch.inference_mode()
    def job() -> float:
        return float([call(chunk) for chunk in chunks][-1][work.layers[-1].name][-1].abs().sum())

    return job


def tagger(work: Tagger, device: str) -> Job:
    p = tensors(work.weights, device, grad=True)
    rnn = nn.RNN(work.features, work.hidden, bidirectional=True, device=device)
    ends = {"fwd": "_l0", "bwd": "_l0_reverse"}
    rnn.load_state_dict({k[4:] + ends[k[:3]]: v for k, v in p.items() if k[:3] in ends})

    def pack(arrays: list[np.ndarray]) -> nn.utils.rnn.PackedSequence:
        return pack_sequence([torch.tensor(a) for a in arrays], enforce_sorted=False).to(device)

    batches = []
    for i in range(0, work.count, work.minibatch):
        words, labels = work.words[i : i + work.minibatch], work.labels[i : i + work.minibatch]
        shares = [np.full(len(w), 1 / len(w) / len(words), w.dtype) for w in words]
        batches.append((pack(words), pack(labels).data, pack(shares).data))

    def loss(words, labels, shares) -> torch.Tensor:
        logits = F.linear(rnn(words)[0].data, p["out.weight"], p["out.bias"])
        return F.cross_entropy(logits, labels, reduction="none") @ shares

    optimizer = torch.optim.SGD([*rnn.parameters(), p["out.weight"], p["out.bias"]], work.rate)
    return lambda: epoch(loss, optimizer, batches)


def voxels(work: Voxels, wrap: Callable, device: str) -> Job:
    """Flat points and a scatter max: no padding."""
    p = tensors(work.weights, device, grad=True)
    owner = torch.repeat_interleave(torch.tensor(work.lengths, device=device))

    @wrap
    def loss(points, target) -> torch.Tensor:
        x = F.linear(points, p["fc.weight"], p["fc.bias"])
        x = F.batch_norm(x, None, None, p["norm.weight"], p["norm.bias"], training=True).relu()
        lowest = torch.full_like(target, -torch.inf)
        return F.mse_loss(lowest.scatter_reduce(0, owner[:, None].expand_as(x), x, "amax"), target)

    optimizer = torch.optim.SGD(p.values(), work.rate)
    batches = [(torch.tensor(work.points, device=device), torch.tensor(work.target, device=device))]
    return lambda: epoch(loss, optimizer, batches)
