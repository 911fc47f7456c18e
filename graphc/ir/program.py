"""What the driver hands to a backend, and the protocol that every backend implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from graphc.ir.elementwise import broadcast_shapes
from graphc.ir.graph import walk
from graphc.ir.leaves import Placeholder, Role
from graphc.ir.node import Array, Node, Op, Type, is_float, require


@dataclass(frozen=True)
class Gradient(Op):
    """`(loss, variable)`. The `differentiate` pass expands it; torch uses its own autograd."""

    def infer(self, *operands: Node) -> Type:
        loss, variable = operands
        require(is_float(loss.dtype) and not loss.shape, "a loss is a float scalar")
        require(isinstance(variable.op, Placeholder), "gradients are taken of placeholders")
        return variable.type


@dataclass(frozen=True)
class Fma(Op):
    """`a * b + c`, which a backend may round once. Only products and optimizers' steps form it."""

    def infer(self, *operands: Node) -> Type:
        return Type(operands[0].dtype, broadcast_shapes(x.shape for x in operands))

    def evaluate(self, *operands: Array) -> Array:
        a, b, c = operands
        return np.asarray(a * b + c)


class Output(NamedTuple):
    node: Node
    axis: str | None = None
    """The axis that the node's rows run along, or None for one value a step."""


@dataclass(frozen=True, eq=False)
class Program:
    """One step on one minibatch: a pure function of its placeholders, in the batched IR."""

    outputs: Mapping[str, Output]
    updates: Mapping[Node, Node] = field(default_factory=dict)
    """The new value of each variable that changes, by its placeholder."""
    halt: Node | None = None
    """If this boolean is true, the step gives its outputs, updates nothing and is the last."""
    examples: int = 1
    """The most examples that a step is expected to have. Speed and rounding depend on it."""
    is_prepared: bool = False
    """Whether the passes are done with it, as they are once it has been vectorized."""

    @property
    def roots(self) -> list[Node]:
        halt = [] if self.halt is None else [self.halt]
        return [*halt, *(output.node for output in self.outputs.values()), *self.updates.values()]

    def transformed(self, transform: Callable[[Sequence[Node]], Sequence[Node]]) -> Program:
        new = dict(zip(self.roots, transform(self.roots), strict=True))
        return replace(
            self,
            outputs={name: Output(new[node], axis) for name, (node, axis) in self.outputs.items()},
            updates={variable: new[value] for variable, value in self.updates.items()},
            halt=None if self.halt is None else new[self.halt],
        )

    def placeholders(self, role: Role) -> dict[str, Node]:
        return placeholders([*self.roots, *self.updates], role)


def placeholders(roots: Iterable[Node], role: Role) -> dict[str, Node]:
    """Those with this role that `roots` depend on, by name."""
    return {
        node.op.name: node
        for node in walk(roots)
        if isinstance(node.op, Placeholder) and node.op.role == role
    }


class Column(NamedTuple):
    """Rows of an array, not yet copied: a backend may keep `source` on its device instead."""

    source: Array
    rows: slice | Array = slice(None)
    """With two axes, a row of the column is several of the source's, one for each lane."""

    def part(self, start: int, stop: int) -> Column:
        if not isinstance(self.rows, slice):
            return Column(self.source, self.rows[start:stop])
        rows = range(len(self.source))[self.rows][start:stop]
        return Column(self.source, slice(rows.start, rows.stop, rows.step))

    def pick(self, rows: Array) -> Column:
        """Some of its rows. An index past the end stands for the last."""
        if not isinstance(self.rows, slice):
            return Column(self.source, self.rows.take(rows, axis=0, mode="clip"))
        own = range(len(self.source))[self.rows]
        rows = np.minimum(rows, len(own) - 1)
        return Column(self.source, rows if own == range(len(own)) else rows * own.step + own.start)

    def take(self, dtype: str | np.dtype[Any]) -> Array:
        """The rows, aligned and contiguous. Nothing is copied where they already are."""
        if isinstance(self.rows, slice):
            rows = self.source[self.rows]
        elif self.source.flags.c_contiguous:
            rows = self.source.take(self.rows, axis=0)
        else:  # `take` would first copy the whole source
            rows = self.source[self.rows]
        rows = np.ascontiguousarray(rows, dtype)
        return rows if rows.flags.aligned else rows.copy()


class Block(NamedTuple):
    """The data of consecutive steps, laid end to end."""

    steps: int
    bounds: Mapping[str, Array]
    """For `EXAMPLES` and each ragged axis, `steps + 1` int64 offsets from 0 that cut its rows."""
    data: Mapping[str, Column]
    """By `data` placeholder: rows along its axis."""
    scalars: Mapping[str, Array]
    """By `step` placeholder: one value a step."""


class Session(Protocol):
    """A compiled program with its own copy of the variables. One thread uses it at a time."""

    @property
    def completed(self) -> int:
        """How many steps of the latest block were applied, even if `run` raised."""

    def rewind(self) -> None:
        """Set `completed` to 0, which `run` may be interrupted too early to do."""

    def write(self, variables: Mapping[str, Array]) -> None:
        """Copy in some of the program's variables. Those that passes have removed are skipped."""

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        """Copies of some of the program's variables."""

    def run(self, block: Block, outputs: Mapping[str, Array]) -> None:
        """Take the block's steps, or those up to a halt.

        `outputs` has a contiguous array to fill for each of the program's outputs: rows along its
        axis, cut by `block.bounds`, or one entry a step. It may raise `MemoryError`.
        """

    def bind(self, block: Block, outputs: Mapping[str, Array]) -> Callable[[], object]:
        """`run`, prepared once for many calls, between which the arrays' contents may change.

        The columns must be whole, contiguous and of the program's dtypes. The bounds may change
        too, but never grow. A later `run` or `bind` ends the binding.
        """


Borrow: TypeAlias = Callable[[dict[str, Any]], object]
"""Takes a bound step on the arrays in a dict. A true result means that it did not."""


@runtime_checkable
class Borrower(Protocol):
    """A session that may be able to read the data of a brief step where it lies."""

    def borrower(self, inputs: Mapping[str, tuple[str, Array]]) -> Borrow | None:
        """For each key of the dicts: its column, and what stands for it in the bound block.

        The result serves only while the bounds are as they are now.
        """


class Executable(Protocol):
    def start(self) -> Session: ...
