"""What a trace assumes of its symbolic sizes, and which of the module's lines made it do so."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import graphc
from graphc import ops
from graphc.errors import TraceError
from graphc.importers.torch.blame import current_line
from graphc.importers.torch.formulas import Formula, evaluate
from graphc.importers.torch.sampling import Sizes
from graphc.importers.torch.symbolic import Numbers
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ops.indexing import checked
from graphc.value import Value, apply, asarray

_LIBRARIES = tuple(os.path.dirname(inspect.getfile(x)) + os.sep for x in (torch, graphc))
_ITERATIONS = ("__iter__", "unbind", "split", "chunk", "tensor_split", "tolist", "__len__")
FEW = 3
"""So many lengths can be tried one by one."""
_EVERY_LENGTH = 1100
"""Guards are evaluated at every length up to this, and at ever fewer beyond."""


class FixedSize(TraceError):
    """The trace holds for hardly any size but the one that it was made with."""


class Guard(NamedTuple):
    holds: Callable[[Mapping[str, Any]], Any]
    """Takes each axis's length, as ints, arrays or values."""
    axes: tuple[str, ...]
    text: str
    line: str = ""
    is_branch: bool = False
    """Whether the module's own Python asked. Otherwise an op did, perhaps to take a shortcut."""
    is_rare: bool = False
    """Whether it fails at only a few lengths, so that each of them can be tried."""

    @classmethod
    def on(cls, axis: str, compare: Callable[[Any, int], Any], length: int) -> Guard:
        return cls(lambda sizes: compare(sizes[axis], length), (axis,), "")

    @property
    def subject(self) -> str:
        return "the length of " + " and that of ".join(f"`{axis}`" for axis in self.axes)

    @property
    def condition(self) -> str:
        """What the subject must do, such as "be at most 8"."""
        if len(self.axes) == 1:
            lengths = np.arange(1 << 20)
            passes = self.holds(dict.fromkeys(self.axes, lengths))
            good, bad = lengths[passes], lengths[~passes]
            choices = {
                f"be at most {good[-1]}": lengths <= good[-1],
                f"be at least {good[0]}": lengths >= good[0],
                f"be from {good[0]} to {good[-1]}": (lengths >= good[0]) & (lengths <= good[-1]),
                f"differ from {bad[:1].sum()}": lengths != bad[:1].sum(),
                f"be a multiple of {np.gcd.reduce(good)}": lengths % np.gcd.reduce(good) == 0,
            }
            for words, meaning in choices.items():
                if np.array_equal(meaning, passes):
                    return words
        return f"satisfy `{self.text}`"

    def enforced(self, x: Value, lengths: Mapping[str, Value]) -> Value:
        """`x`, in a graph that fails for an example that breaks the guard."""
        who = self.line.removesuffix(": ") or "the module"
        what = f"{self.subject}, which for {who} must {self.condition},"
        flag = ops.astype(~asarray(self.holds(lengths)), int)
        zero = apply(lambda node: checked(node, 1, what, wrap=False), flag)
        return x | (zero != 0) if x.dtype == bool else x + zero


class Guards(TorchFunctionMode):
    """Collects them op by op, and ends the trace as soon as a size is fixed."""

    def __init__(self, traced: Sizes, numbers: Numbers) -> None:
        self.traced = traced
        self.axes: dict[Formula, str] = {}
        """The axis that each symbol is the size of."""
        self.found: dict[Formula, Guard] = {}
        self.samples = _samples(traced)
        """Many sizes to evaluate formulas at: an array for each axis."""
        self.allowed = np.ones(max(map(len, self.samples.values()), default=0), bool)
        """At which of the samples every guard holds."""
        self._numbers = numbers
        self._read: dict[Any, int] = {}
        """How many of each trace's guards have been collected."""

    @contextmanager
    def watching(self, sizes: Sequence[tuple[str, torch.SymInt]]) -> Iterator[None]:
        """For one call of the module, given the size of each input's open axis."""
        self.axes |= {size.node.expr: axis for axis, size in sizes}
        self._read |= {size.node.shape_env: 0 for _, size in sizes}
        firsts = dict(reversed(sizes))
        for axis, size in sizes:
            torch._check(size == firsts[axis])  # type: ignore[no-untyped-call]
        with self._numbers.kept_symbolic(), self:
            yield
        self.collect()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._numbers.note_callers()
        self.collect()
        found = func(*args, **kwargs or {})
        self.collect(getattr(func, "__name__", ""))
        return found

    def collect(self, op: str = "") -> None:
        """Take in the guards that are new, which `op` added if one has just run."""
        for environment, count in self._read.items():
            self._read[environment] = len(environment.guards)
            for formula, location, *_ in environment.guards[count:]:
                symbols = formula.free_symbols
                if symbols and symbols <= self.axes.keys() and formula not in self.found:
                    self._add(formula, location.framework_loc, op)

    def branch_alike(self, sizes: Sizes) -> bool:
        """Whether the module's own Python takes the traced path at these sizes too."""
        return all(x.holds(sizes) for x in self.found.values() if x.is_branch and not x.is_rare)

    def by_symbol(self, sizes: Mapping[str, Any]) -> dict[Formula, Any]:
        return {symbol: sizes[axis] for symbol, axis in self.axes.items() if axis in sizes}

    def _add(self, formula: Formula, frame: object, op: str) -> None:
        def holds(sizes: Mapping[str, Any]) -> Any:
            with np.errstate(all="ignore"):
                return evaluate(formula, self.by_symbol(sizes))

        line, is_branch, text = current_line() if op else "", False, str(formula)
        if isinstance(frame, traceback.FrameSummary) and not frame.filename.startswith(_LIBRARIES):
            line, is_branch = f"{os.path.basename(frame.filename)}:{frame.lineno}: ", True
        if formula.is_Relational:
            text = f"{formula.lhs} {formula.rel_op} {formula.rhs}"
        for symbol in sorted(formula.free_symbols, key=lambda x: -len(x.name)):
            text = text.replace(symbol.name, f"len({self.axes[symbol]})")
        axes = tuple(sorted({self.axes[symbol] for symbol in formula.free_symbols}))
        passes = np.broadcast_to(holds(self.samples), self.allowed.shape)
        is_linear = formula.is_Relational and (formula.lhs - formula.rhs).is_polynomial()
        is_rare = is_linear and len(axes) == 1 and 0 < len({*self.samples[axes[0]][~passes]}) <= FEW
        self.found[formula] = Guard(holds, axes, text, line, is_branch, is_rare)
        self.allowed &= passes
        for axis in axes:
            sizes = self.samples[axis][self.allowed]
            if sizes.max() == sizes.min() or (
                formula.is_Equality and sizes.max() < 2 * sizes.min()
            ):
                raise FixedSize(line + self._why_fixed(axis, op))

    def _why_fixed(self, axis: str, op: str) -> str:
        if axis == EXAMPLES:
            return (
                f"the module works only on {self.traced[axis]} examples: it mixes examples, or "
                "has their number written into it. They must lie on `batch_axis`, and shapes must "
                "follow it, as in `x.view(x.shape[0], -1)`. If it takes one example alone, such as "
                "a whole graph, give `x[None]` and `batch_axis=None`."
            )
        if op and op not in _ITERATIONS:
            return (
                f"`{op}` ties the module to one length of {axis!r}, which differs between "
                "examples. If it needs that length, give them as one tensor. Otherwise take sizes "
                "from `x.shape`, or write that part with other ops."
            )
        return (
            f"the module loops in Python over the ragged axis of {axis!r}, or needs its length as "
            "a plain number, and a trace would keep one length for ever. Use `nn.LSTM`, `cumsum` "
            "or another op along the axis, or import the loop's body and run it with `gx.scan`."
        )


def _samples(traced: Sizes) -> dict[str, Array]:
    """Sizes along each axis and along all together, both through the traced ones, and others."""
    if not traced:
        return {}
    centre = np.array([*traced.values()])
    line = np.r_[:_EVERY_LENGTH, np.geomspace(_EVERY_LENGTH, 2**24, 200).astype(int)][:, None]
    along_each = [np.where(is_free, line, centre) for is_free in np.eye(len(centre), dtype=bool)]
    together = [line + centre - centre.min(), line + 0 * centre, np.arange(1, 64)[:, None] * centre]
    scattered = np.random.default_rng(0).choice(line[:, 0], (_EVERY_LENGTH, len(centre)))
    return dict(zip(traced, np.concatenate([*along_each, *together, scattered]).T, strict=True))
