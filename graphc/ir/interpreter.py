"""The NumPy interpreter: the plain meaning of the batched IR, and the `numpy` execution mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from graphc.ir.graph import schedule
from graphc.ir.leaves import Placeholder
from graphc.ir.loops import Final, Iterate, Live, Loop, Round, Table, changes, terms
from graphc.ir.node import Array, Node
from graphc.ir.program import Block, Program
from graphc.ir.rows import Scatter


class Interpreter:
    """Evaluates fixed roots, given a value for each placeholder that they depend on."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self._roots = roots
        self._steps = schedule(roots)
        self._bodies: dict[Node, list[Node]] = {}

    def __call__(self, given: Mapping[Node, Array]) -> list[Array]:
        values = dict(given)
        with np.errstate(all="ignore"):
            self._evaluate(self._steps, values, {})
        return [values[root] for root in self._roots]

    def _evaluate(
        self, steps: list[Node], values: dict[Node, Array], ended: dict[Node, dict[Node, Array]]
    ) -> None:
        for node in steps:
            op = node.op
            if isinstance(op, Loop | Iterate):
                tables = {table: np.array(values[table.operands[1]]) for table in changes(node)}
                values.update(tables)
                (self._loop if isinstance(op, Loop) else self._iterate)(node, values, ended)
                ended[node] = tables
            elif isinstance(op, Final):
                values[node] = ended[node.operands[0]][op.table_of(node.operands[0])]
            elif not (op.binder or isinstance(op, Placeholder | Table | Live)):
                values[node] = op.evaluate(*[values[operand] for operand in node.operands])

    def _body(self, region: Node, written: Iterable[Node]) -> list[Node]:
        """The steps of one round. A scatter into a table is applied in place, never built."""
        if region not in self._bodies:
            roots = [x for n in written for x in (n.operands if isinstance(n.op, Scatter) else [n])]
            self._bodies[region] = schedule(roots, region.operands[0])
        return self._bodies[region]

    def _loop(
        self, loop: Node, values: dict[Node, Array], ended: dict[Node, dict[Node, Array]]
    ) -> None:
        round_ = loop.operands[0]
        assert isinstance(round_.op, Round)
        added = [(table, term) for table, total in changes(loop).items() for term in terms(total)]
        body = self._body(loop, [term for _, term in added])
        for number in range(int(values[round_.operands[0]]))[:: -1 if round_.op.reverse else 1]:
            values[round_] = np.array(number)
            self._evaluate(body, values, ended)
            for table, term in added:
                if not isinstance(term.op, Scatter):
                    values[table] += values[term]
                elif len(values[table]):
                    np.add.at(values[table], values[term.operands[1]], values[term.operands[0]])

    def _iterate(
        self, region: Node, values: dict[Node, Array], ended: dict[Node, dict[Node, Array]]
    ) -> None:
        remaining, keep = region.operands[:2]
        writes = changes(region)
        body = self._body(region, [keep, *writes.values()])
        live, live_node = values[remaining.operands[0]], Live()(remaining)
        while len(live):
            values[remaining], values[live_node] = np.array(len(live)), live
            self._evaluate(body, values, ended)
            for table, write in writes.items():
                values[table][values[write.operands[1]]] = values[write.operands[0]]
            live = live[values[keep]]


class InterpretedProgram:
    """An `Executable` for a program whose gradients have been expanded."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.interpreter = Interpreter(program.roots)

    def start(self) -> InterpreterSession:
        return InterpreterSession(self.program, self.interpreter)


class InterpreterSession:
    def __init__(self, program: Program, interpreter: Interpreter) -> None:
        self._program = program
        self._interpreter = interpreter
        self._variables = program.placeholders("variable")
        self._sizes = program.placeholders("size")
        self._data = program.placeholders("data")
        self._scalars = program.placeholders("step")
        # One tuple, so that an interrupt cannot part the count from the values.
        self._state: tuple[int, dict[Node, Array]] = (0, {})

    @property
    def completed(self) -> int:
        return self._state[0]

    def rewind(self) -> None:
        self._state = (0, self._state[1])

    def write(self, variables: Mapping[str, Array]) -> None:
        for name, array in variables.items():
            if node := self._variables.get(name):
                self._state[1][node] = np.array(array, node.dtype)

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return {name: np.array(self._state[1][self._variables[name]], order="C") for name in names}

    def bind(self, block: Block, outputs: Mapping[str, Array]) -> Callable[[], object]:
        return partial(self.run, block, outputs)

    def run(self, block: Block, outputs: Mapping[str, Array]) -> None:
        program = self._program
        self.rewind()
        data = {node: block.data[name].take(node.dtype) for name, node in self._data.items()}
        for step in range(block.steps):
            rows = {axis: slice(*ends[step : step + 2]) for axis, ends in block.bounds.items()}
            given = dict(self._state[1])
            for axis, node in self._sizes.items():
                given[node] = np.array(rows[axis].stop - rows[axis].start)
            for name, node in self._scalars.items():
                given[node] = np.asarray(block.scalars[name][step], node.dtype)
            for node, array in data.items():
                assert isinstance(node.op, Placeholder) and node.op.axis is not None
                given[node] = array[rows[node.op.axis]]
            values = dict(zip(program.roots, self._interpreter(given), strict=True))
            for name, (node, along) in program.outputs.items():
                outputs[name][step if along is None else rows[along]] = values[node]
            if program.halt is not None and values[program.halt]:
                return
            updated = {old: np.array(values[new]) for old, new in program.updates.items()}
            self._state = (step + 1, self._state[1] | updated)
