"""PyTorch at its quickest on a GPU: a compiled loss, its gradient and the update in one CUDA graph.

It needs minibatches of one shape.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
import with_torch
from workloads import Dense, Job, Work

WARM_UP_STEPS = 3


def build(work: Work) -> Job | None:
    if not isinstance(work, Dense):
        return None
    return with_torch.dense(work, torch.compile, "cuda", Epochs())


class Epochs:
    """As `with_torch.epoch`, with every step after the first few replayed."""

    def __init__(self) -> None:
        self.graph, self.stream, self.steps = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0

    def __call__(
        self, loss: Callable, optimizer: torch.optim.Optimizer, batches: Iterable[tuple]
    ) -> float:
        def step() -> torch.Tensor:
            optimizer.zero_grad()
            value = loss(*self.batch)
            value.backward()
            optimizer.step()
            return value.detach()

        losses = []
        for batch in batches:
            if not self.steps:
                self.batch = [{name: x.clone() for name, x in part.items()} for part in batch]
            for own, part in zip(self.batch, batch, strict=True):
                for name, x in part.items():
                    own[name].copy_(x)
            if self.steps < WARM_UP_STEPS:
                torch.cuda.synchronize()
                with torch.cuda.stream(self.stream):
                    self.loss = step()
                torch.cuda.synchronize()
            else:
                if self.steps == WARM_UP_STEPS:
                    with torch.cuda.graph(self.graph, stream=self.stream):
                        self.loss = step()
                self.graph.replay()
            losses.append(self.loss.clone())
            self.steps += 1
        return torch.stack(losses).mean().item()
