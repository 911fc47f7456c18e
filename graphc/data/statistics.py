"""Refuses minibatches that are all too small for a batch norm to take statistics of."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.data.dataset import Dataset
from graphc.errors import InputError
from graphc.ir.example import Pool
from graphc.ir.graph import walk
from graphc.ir.interpreter import Interpreter
from graphc.ir.leaves import Constant, Placeholder
from graphc.ir.node import Node, is_float
from graphc.ir.program import placeholders
from graphc.model import Model


class Statistics:
    """The batch norms that normalise by the minibatch, over one number of rows an example."""

    def __init__(self, nodes: Sequence[Node], rows: Node, training: bool) -> None:
        self._training = training
        self._layers = _layers(nodes, rows)
        self._sizes, self._count = placeholders([rows], "size"), Interpreter(rows.operands)

    def has_rows(self, data: Dataset, size: int) -> bool:
        """Whether some minibatch of `size` of these examples could have two rows."""
        (rows,) = self._count({x: data.lengths(axis) for axis, x in self._sizes.items()})
        return bool(rows.max() > 1 or (size > 1 and np.broadcast_to(rows, data.count).sum() > 1))

    def check(self, model: Model, data: Dataset, size: int) -> None:
        """A lone row may be one short sequence, or the short end of the caller's own loop."""
        is_excused = (data.count == 1 and self._sizes) or (size > 1 and self._have_moved(model))
        if not (is_excused or self.has_rows(data, size)):
            more = "a `minibatch_size` of 2 or more" if data.count > 1 else ""
            raise self.error(more or "2 or more examples at a time, in one minibatch")

    def error(self, remedy: str) -> InputError:
        which = ", ".join(map(repr, self._layers[:4])) or "without weights"
        otherwise = (
            "use `LayerNorm`, or freeze a batch norm that has running statistics"
            if self._training
            else "give the layer `track_running_stats=True`"
        )
        return InputError(
            f"the BatchNorm {which} needs two rows in a minibatch to normalise, and no minibatch "
            f"has more than one. Pass {remedy}; or {otherwise}."
        )

    def _have_moved(self, model: Model) -> bool:
        """Whether there are running statistics for a lone row to use."""
        counts = [model.variables.get(f"{x}.num_batches_tracked") for x in self._layers]
        return bool(counts) and all(count is not None and count.array > 0 for count in counts)


def find_statistics(roots: Sequence[Node], training: bool) -> list[Statistics]:
    """In specialized nodes, where the only integer that is pooled is a batch norm's count."""
    nodes = walk(roots)
    counts = [x for x in nodes if isinstance(x.op, Pool) and not is_float(x.dtype)]
    return [Statistics(nodes, rows, training) for rows in counts]


def _layers(nodes: Sequence[Node], rows: Node) -> list[str]:
    """The owners of the variables that meet a statistic over `rows` before any example does."""
    variables: dict[Node, set[str]] = {}
    """For each value that all examples share, the variables that it is made from."""
    statistics, met = {rows}, set()
    for node in nodes:
        op, operands = node.op, node.operands
        if isinstance(op, Placeholder):
            if op.role == "variable":
                variables[node] = {op.name}
        elif isinstance(op, Pool | Constant):
            variables[node] = set()
        elif operands and all(x in variables for x in operands):
            variables[node] = set().union(*(variables[x] for x in operands))
            if not statistics.isdisjoint(operands):
                statistics.add(node)
                met |= variables[node]
    return sorted({name.rpartition(".")[0] or name for name in met})
