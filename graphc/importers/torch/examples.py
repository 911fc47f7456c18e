"""Follows the axis of examples through an exported graph, to refuse the ops that mix them.

It is the one axis whose size is symbolic. A reshape may merge it with others, as attention does
with its heads, so it is `outer * examples * inner` long, and `inner` is tracked beside each value.

A module with ragged inputs is traced on one example. Then nothing can mix examples, and the
symbolic sizes are lengths.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphc.errors import TraceError
from graphc.importers.torch.blame import line_of
from graphc.importers.torch.lengths import Lengths
from graphc.value import Value

if TYPE_CHECKING:
    from graphc.importers.torch.weights import Weights

HALF = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.uint16, torch.uint32, torch.int8, torch.int16, torch.int32)
DTYPES = {torch.bool, *_INTEGERS, torch.int64, *HALF, torch.float32, torch.float64}
"""Those whose every value graphc can hold."""


class Traced(NamedTuple):
    value: Value
    """The tensor, for a batch of one."""
    inner: int | None = None
    """None if it has no axis of examples, or is the same all along it."""
    counts_examples: bool = False
    """Whether it is `arange(examples)`, which may only pick each example's own row."""
    pooled_by: Site | None = None
    """If it is one value for the whole minibatch, the op that looked across the examples."""
    share: Value | None = None
    """If it is a sum over the examples, this example's term, give or take a shared constant."""


def value_dtype(dtype: torch.dtype) -> str:
    is_float = dtype.is_floating_point or dtype.is_complex
    return "float" if is_float else "bool" if dtype == torch.bool else "int64"


def size_at(size: int | torch.SymInt, examples: int) -> int:
    if isinstance(size, int):
        return size
    formula = size.node.expr
    return int(formula.subs(dict.fromkeys(formula.free_symbols, examples)))


def per_example(fake: Tensor) -> tuple[int, ...]:
    return tuple(size_at(size, 1) for size in fake.shape)


def open_axes(fake: Tensor) -> list[int]:
    sizes = enumerate(fake.shape)
    return [axis for axis, x in sizes if not isinstance(x, int) and x.node.expr.free_symbols]


class Site:
    """One op of the exported graph."""

    def __init__(
        self, node: fx.Node, weights: Weights, lengths: Lengths | None, *, fixes_noise: bool
    ) -> None:
        self.node = node
        self.weights = weights
        self.lengths = lengths
        """None if the trace is of many examples."""
        self.fixes_noise = fixes_noise
        self.name = getattr(node.target, "__name__", "").partition(".")[0]

    @property
    def result(self) -> Tensor:
        """The fake tensor of its result, or of the first of them."""
        found = self.node.meta["val"]
        return found if isinstance(found, Tensor) else found[0]

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.shape_of(self.result)

    def shape_of(self, fake: Tensor) -> tuple[Any, ...]:
        """The shape of the value that stands for it, which has the name of each ragged axis."""
        return self.lengths.shape(fake) if self.lengths else per_example(fake)

    def batch_axis(self, fake: Tensor) -> int | None:
        return None if self.lengths else next(iter(open_axes(fake)), None)

    def operand(self, position: int = 0) -> Tensor:
        return self.node.args[position].meta["val"]  # type: ignore[union-attr, no-any-return]

    def within_examples(self, axes: Iterable[int]) -> None:
        """For an op that combines entries along `axes` of its first operand, but keeps them."""
        fake = self.operand()
        if self.batch_axis(fake) in [axis % max(fake.dim(), 1) for axis in axes]:
            raise self.mixes()

    def inner(self, operands: Sequence[tuple[Tensor, int | None]], *, reshapes: bool) -> int | None:
        """The result's `inner`, given each operand's. Raises if the examples do not stay apart."""
        if free_unbacked_symbols(self.result.shape):
            raise self.depends_on_values()
        if self.lengths:
            return None
        axes, shape = open_axes(self.result), self.shape
        batched = [(x, at, n) for x, n in operands if (at := self.batch_axis(x)) is not None]
        if not axes and not batched:
            return None
        if len(axes) != 1 or size_at(self.result.shape[axes[0]], 1009) != 1009 * shape[axes[0]]:
            raise self.mixes()
        size = shape[axes[0]]
        if reshapes:
            ((fake, at, inner),) = batched
            stride = math.prod(per_example(fake)[at + 1 :]) * (inner or per_example(fake)[at])
            inner, rest = divmod(stride, max(1, math.prod(shape[axes[0] + 1 :])))
            if rest or (inner and size % inner):
                raise self.mixes()
            return inner or 1
        inners = {inner for _, _, inner in batched if inner is not None}
        sizes = [per_example(fake)[at] for fake, at, _ in batched]
        inner = next(iter(inners), None)
        if self.name == "cat" and any(part < size for part in sizes):  # as in a decomposed `stack`
            inner = inner or 1
            sizes = [part for part in sizes if part % inner]
        if len(inners) > 1 or any(part != size for part in sizes):
            raise self.mixes()
        return inner

    def mixes(self) -> TraceError:
        return TraceError(
            f"{line_of(self.node)}{self} mixes examples, or depends on their number. A composition "
            "describes one example, so only batch norm and a scalar result may look across the "
            "minibatch. If the module puts time first, give `batch_axis=1`."
        )

    def depends_on_values(self) -> TraceError:
        return TraceError(
            f"{self} has a shape that depends on values, as a selection by a mask does. Index "
            "with integers, or keep the shape with `torch.where`."
        )

    def unsupported(self) -> TraceError:
        return TraceError(
            f"{self} is not supported. Rewrite that part with other ops, or compose it in graphc "
            "and nest the rest with `net.add`."
        )

    def __str__(self) -> str:
        name, meta = str(self.node.target), self.node.meta
        if "torch_fn" in meta:  # the call that the user wrote, which may have been decomposed
            written = meta["torch_fn"][1].removesuffix(".default").rpartition(".")[2]
            name = name if written in name.split(".") else f"{written} ({name})"
        path, kind = list(meta.get("nn_module_stack", {}).values() or [("", "")])[-1]
        kind = str(kind).rpartition(".")[2]
        return f"the op {name} in the module " + (f"{path!r} ({kind})" if path else kind)
