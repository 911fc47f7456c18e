"""The two ops by which processes that share a minibatch act as one, and the stages for them.

Examples meet only in sums over the minibatch and in ordered updates of state. Every process runs
the same pipeline, so all reach these ops in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from graphc.ir.arrays import concat, fixed_size, reshape, slice_axis
from graphc.ir.example import InOrder, Pool
from graphc.ir.graph import substitute
from graphc.ir.leaves import EXAMPLES, axis_size
from graphc.ir.loops import Final, Iterate
from graphc.ir.node import Node, Op, Type
from graphc.passes import Batcher
from graphc.passes.frames import Batched, Frame
from graphc.torch import group
from graphc.torch.cotangents import Cotangents
from graphc.torch.devices import upload
from graphc.torch.loops import IterateStage
from graphc.torch.stages import Reverse, Stage, Values


@dataclass(frozen=True)
class AllSum(Op):
    """`(x)`: the sum of `x` over the processes."""

    def infer(self, *operands: Node) -> Type:
        return operands[0].type


def all_sums(nodes: Sequence[Node]) -> list[Node]:
    """The sums of nodes of one dtype and fixed shapes, in a single message."""
    parts = [reshape(node, [fixed_size(node.shape)]) for node in nodes]
    total = AllSum()(concat(parts, 0))
    spans = pairwise(accumulate((fixed_size(node.shape) for node in nodes), initial=0))
    return [
        reshape(slice_axis(total, 0, *span), node.shape)
        for node, span in zip(nodes, spans, strict=True)
    ]


@dataclass(frozen=True)
class Relay(Iterate):
    """An `Iterate` that the processes take in turn, handing on the tables with these keys."""

    handed_on: frozenset[int]


class ShareBatcher(Batcher):
    """Batches for one process's run of consecutive examples from each minibatch."""

    def __init__(self) -> None:
        super().__init__(axis_size(EXAMPLES), differentiable=True)
        self._lower_alone, self._frame.lower = self._frame.lower, self._lower

    def _lower(self, frame: Frame, node: Node) -> Batched | list[Batched]:
        value = self._lower_alone(frame, node)
        if isinstance(node.op, Pool) and isinstance(value, Batched):
            return value._replace(node=AllSum()(value.node))
        if isinstance(node.op, InOrder) and isinstance(value, list):
            finals = [state.node.operands[0] for state in value]
            (region,) = {final.operands[0] for final in finals}
            keys = frozenset(final.op.key for final in finals if isinstance(final.op, Final))
            relayed = {region: Relay(keys)(*region.operands)}
            if frame.fault is not None:
                (frame.fault,) = substitute([frame.fault], relayed)
            return [x._replace(node=substitute([x.node], relayed)[0]) for x in value]
        return value


class AllSumStage(Stage):
    only_launches = False

    def __init__(self, node: Node) -> None:
        self._node = node
        (self._operand,) = node.operands

    def run(self, values: Values, device: torch.device) -> None:
        values[self._node] = group.summed(values[self._operand])

    def reverse(self, active: set[Node]) -> Reverse | None:
        """Each process's part of the loss depends on every process's part of the sum."""

        def run(values: Values, cotangents: Cotangents, device: torch.device) -> None:
            own = cotangents.pop(self._node, values[self._node])
            cotangents.add(self._operand, group.summed(own))

        return run if self._node in active else None


class RelayStage(IterateStage):
    def run(self, values: Values, device: torch.device) -> None:
        shared, relay = self._begin(values), self._region.op
        assert isinstance(relay, Relay)
        keys = [Final(key) for key in relay.handed_on]
        for turn in range(group.size()):
            if turn == group.rank():
                self._iterate(shared, upload(values[self._first], device), device)
            for table, result in self._finals.items():
                if result.op in keys:
                    group.broadcast(shared[table], turn)
