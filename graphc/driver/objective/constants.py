"""The numbers and arrays that a user's loss reads. Those that change become variables.

Each use of a constant counts by itself, since two numbers that are equal today are one node.
"""

from __future__ import annotations

import numpy as np

from graphc.driver.cache import ModelCache
from graphc.driver.objective.nodes import own_nodes
from graphc.ir.example import Named, Scan
from graphc.ir.graph import walk
from graphc.ir.leaves import Constant, Iota, placeholder
from graphc.ir.node import Node
from graphc.model import Variable
from graphc.tracing.sizes import ragged_axes


def with_variables(cache: ModelCache, loss: Node) -> tuple[Node, dict[str, Variable]]:
    """A graph for a loss that has just been traced, and the variables with which it is that loss.

    The graph is the same node as last time, unless a constant has changed for the first time.
    """
    trace = _Trace(loss)
    family = cache.get((_Family, trace.form), lambda: _Family(trace))
    lifted, graph = family.covering(trace)
    variables = {}
    for use in lifted:
        op = trace.constants[use].op
        assert isinstance(op, Constant)
        with np.errstate(over="ignore"):
            array = np.array(op.array, cache.model.dtype if op.dtype == "float" else op.dtype)
        variables[_name(use)] = Variable(array)
    return graph, variables


def _name(use: int) -> str:
    return f"<constant {use} of the loss>"


class _Trace:
    """A loss taken apart into its constants, and its `form`, which is all the rest."""

    def __init__(self, loss: Node) -> None:
        self._nodes = own_nodes(loss)
        sizes = set(walk({dim for node in self._nodes for dim in ragged_axes(node.shape)}))
        self.constants: list[Node] = []
        self._uses: dict[tuple[Node, int], int] = {}
        """For an operand, by its user and its position, its place in `constants`."""
        places: dict[Node, int] = {}
        form: list[object] = []
        for node in self._nodes:
            if isinstance(node.op, Constant | Named):
                continue
            places[node] = len(places)
            form.append(type(node.op) if node.op.binder else node.op)  # each binder is a new one
            sets_size = node in sizes or isinstance(node.op, Iota | Scan)
            for position, x in enumerate(node.operands):
                if isinstance(x.op, Constant) and not (sets_size and x.dtype == "int64"):
                    self._uses[node, position] = len(self.constants)
                    self.constants.append(x)
                    form.append(x.type)
                else:
                    form.append(places.get(x, x))
        self.form = tuple(form) or loss

    def graph(self, lifted: frozenset[int]) -> Node:
        """The loss, with a variable for each of these uses."""
        new: dict[Node, Node] = {}
        for node in self._nodes:
            operands = [new.get(x, x) for x in node.operands]
            for position, x in enumerate(node.operands):
                if (use := self._uses.get((node, position), -1)) in lifted:
                    operands[position] = placeholder("variable", _name(use), *x.type)
            new[node] = node if isinstance(node.op, Named) else node.with_operands(operands)
        return new[self._nodes[-1]]


class _Family:
    """The losses of one form that a composition has seen."""

    def __init__(self, first: _Trace) -> None:
        self._first = first.constants
        self._widest = frozenset[int](), first.graph(frozenset())  # one tuple, for threads' sake

    def covering(self, trace: _Trace) -> tuple[frozenset[int], Node]:
        """The uses that have ever changed, and the graph that has variables for them."""
        lifted, graph = self._widest
        pairs = enumerate(zip(trace.constants, self._first, strict=True))
        changed = {use for use, (now, first) in pairs if now is not first}
        if not changed <= lifted:
            lifted |= changed
            graph = trace.graph(lifted)
            self._widest = lifted, graph
        return lifted, graph
