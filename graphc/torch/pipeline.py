"""Cuts a graph into as few FX modules as Python's part in it allows.

Torch needs every size on the host. Most follow from the numbers of rows and from integer data,
which the host has, so they cost no cut. A size that depends on computed values, and a loop, do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Placeholder
from graphc.ir.loops import Final, Iterate, Live, Loop, Round, Table
from graphc.ir.node import Node, Op, is_float
from graphc.ir.program import Gradient
from graphc.ir.rows import Depths, Gather
from graphc.torch.collectives import AllSum, AllSumStage, Relay, RelayStage
from graphc.torch.devices import upload
from graphc.torch.loops import IterateStage, LoopStage, ReadSpan, Rounds, span_of
from graphc.torch.lowering import LOWERINGS, Host, Key, is_size_placeholder, node_of
from graphc.torch.stages import (
    Backward,
    Download,
    Evaluate,
    Region,
    Stage,
    Upload,
    Values,
    by_loss,
    has_arithmetic,
    operands_of,
)

_LOOPS: dict[type[Op], Callable[..., Rounds]] = {
    Loop: LoopStage,
    Iterate: IterateStage,
    Relay: RelayStage,
}


def _starts_on_host(node: Node) -> bool:
    # Depths are found row by row, which no device does well.
    return node.op.binder or is_size_placeholder(node) or isinstance(node.op, Depths)


def _known_to_host(roots: Sequence[Node]) -> set[Node]:
    """The nodes that the host can compute with no waiting beyond what sizes cause anyway."""
    nodes = walk(roots)
    needed = {dim for node in nodes for dim in node.shape if isinstance(dim, Node)}
    needed |= {node.operands[1] for node in nodes if isinstance(node.op, Round)}
    known: set[Node] = set()
    for node in nodes:
        if isinstance(node.op, Placeholder):
            follows = node.op.role != "variable"
        else:
            follows = type(node.op) in LOWERINGS
            follows = follows and all(x in known or x in needed for x in node.operands)
        if _starts_on_host(node) or (follows and not is_float(node.dtype)):
            known.add(node)
    return known


class Pipeline:
    """The stages that compute `roots`: at the top level, or in one round of `binder`'s loop."""

    def __init__(
        self,
        roots: Sequence[Node],
        binder: Node | None = None,
        *,
        compiled: bool,
        known: set[Node] | None = None,
    ) -> None:
        self._binder = binder
        self._span = span_of(binder)
        self._compiled = compiled
        self._known = _known_to_host(roots) if known is None else known
        self._needs: dict[Key, Sequence[Key]] = {}
        self._between: dict[Key, Stage] = {}
        """The stage of each value that no module computes."""
        keys: list[Key] = walk(roots, self._visit)
        self.inputs = [key for key in keys if key not in self._needs]
        """What `run` must find in its values."""
        self.stages = self._arrange([key for key in keys if key in self._needs], roots)

    @property
    def only_launches(self) -> bool:
        """Whether running it never waits for the device, nor sends it an array or a message."""
        return all(stage.only_launches for stage in self.stages)

    @property
    def has_loops(self) -> bool:
        return any(isinstance(stage, Rounds) for stage in self.stages)

    def run(self, values: Values, device: torch.device) -> None:
        for stage in self.stages:
            stage.run(values, device)

    def constants(self, device: torch.device) -> Values:
        values: Values = {}
        for key in self.inputs:
            node = node_of(key)
            if isinstance(node.op, Constant):
                values[key] = upload(node.op.array, device) if key is node else node.op.array
        return values

    def _visit(self, key: Key) -> Sequence[Key]:
        """Decide how `key` is computed, and return what that needs."""
        node = node_of(key)
        if self._binder is not None and self._binder not in node.free:
            return ()
        is_given = isinstance(node.op, Placeholder | Constant) or node.op.binder
        span = self._span
        needs: Sequence[Key]
        if span and key == Host(span.rows.operands[-1]):
            return ()
        if isinstance(key, Host):
            if node not in self._known:
                self._between[key], needs = Download(node), [node]
            elif is_given:
                return ()
            else:
                self._between[key], needs = Evaluate(node), [Host(x) for x in node.operands]
        elif _starts_on_host(node):
            self._between[key], needs = Upload(node), [Host(node)]
        elif is_given or isinstance(node.op, Table | Live):
            return ()
        elif isinstance(node.op, Loop | Iterate):
            body_pipeline = partial(Pipeline, compiled=self._compiled, known=self._known)
            loop = _LOOPS[type(node.op)](node, body_pipeline)
            self._between[key], needs = loop, loop.inputs
        elif span and isinstance(node.op, Gather) and node.operands[1] is span.rows:
            self._between[key], needs = ReadSpan(node, span), node.operands[:1]
        elif isinstance(node.op, AllSum):
            self._between[key], needs = AllSumStage(node), node.operands
        else:
            needs = node.operands if isinstance(node.op, Final) else operands_of(node)
        self._needs[key] = needs
        return needs

    def _arrange(self, keys: list[Key], roots: Sequence[Node]) -> list[Stage]:
        """Each phase is the stages that must come before its module, and then the module."""
        phases, members = self._earliest_phases(keys)
        last = max(phases.values(), default=0)
        users: dict[Key, list[Key]] = defaultdict(list)
        for key in keys:
            for needed in self._needs[key]:
                users[needed].append(key)
        # A node waits for its first use, so that it is fused there and not kept in memory.
        for node in reversed(members):
            if not isinstance(node.op, Gradient):
                uses = (phases[user] - (user not in members) for user in users[node])
                phases[node] = min(uses, default=last)

        grouped: list[list[Key]] = [[] for _ in range(last + 1)]
        for key in keys:
            grouped[phases[key]].append(key)
        stages: list[Stage] = []
        wanted = set(roots)
        for phase in grouped:
            nodes = [key for key in phase if isinstance(key, Node)]
            gradients = by_loss([node for node in nodes if node not in members])
            for key in phase:
                node = node_of(key)
                if key in self._between:
                    stages.append(self._between[key])
                elif isinstance(node.op, Gradient) and (loss := node.operands[0]) in gradients:
                    stages.append(Backward(loss, gradients.pop(loss), stages))
            inside = dict.fromkeys(node for node in nodes if node in members)
            results = [x for x in inside if x in wanted or any(u not in inside for u in users[x])]
            if results:
                is_whole = self._binder is None and last == 0
                compiled = self._compiled and (is_whole or has_arithmetic(list(inside)))
                stages.append(Region(list(inside), results, compiled=compiled))
        return stages

    def _earliest_phases(self, keys: list[Key]) -> tuple[dict[Key, int], dict[Node, None]]:
        """The first phase in which each key can be computed, and the nodes that modules compute."""
        phases: dict[Key, int] = {}
        members: dict[Node, None] = {}
        after_loop: set[Key] = set()
        for key in keys:
            needs = [needed for needed in self._needs[key] if needed in phases]
            if isinstance(self._between.get(key), Rounds) or not after_loop.isdisjoint(needs):
                after_loop.add(key)
            phase = max((phases[needed] for needed in needs), default=0)
            # A gradient joins the module of its loss, if that one does all the work.
            apart = Final if phase == 0 and key not in after_loop else Final | Gradient
            if isinstance(key, Node) and key not in self._between and not isinstance(key.op, apart):
                phases[key], members[key] = phase, None
            else:
                phases[key] = max((phases[x] + (x in members) for x in needs), default=0)
        return phases, members
