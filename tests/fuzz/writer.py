"""Writes a random composition as Python source, so that a failing one can be read and rerun.

Each line is also traced into a scratch composition, which tells the types of its values.
"""

import math
import re
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import graphc as gx

TYPICAL_LENGTH = 6


def weights(seed, *shape):
    """Numbers that keep a product with them near the size of its other operand."""
    return np.random.default_rng(seed).standard_normal(shape) / math.sqrt(max((1, *shape[:1])))


def is_ragged(dim):
    return not isinstance(dim, int)


class Variable(NamedTuple):
    name: str
    kind: str
    """As NumPy's: `f`, `i` or `b`."""
    shape: tuple
    """Ints, and the nodes of ragged axes, which tell `x[1:]` from `x`."""

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    @property
    def ragged(self):
        return [axis for axis, dim in enumerate(self.shape) if is_ragged(dim)]

    @property
    def fixed(self):
        return [axis for axis, dim in enumerate(self.shape) if not is_ragged(dim)]

    @property
    def elements(self):
        return math.prod(TYPICAL_LENGTH if is_ragged(dim) else dim for dim in self.shape)


class Input(NamedTuple):
    shape: tuple
    contents: str | range
    """`floats`, `flags`, `children`, or the range of its integers."""


class Unsuitable(Exception):
    """The rule cannot go on from the values at hand. What it wrote is taken back."""


class Writer:
    def __init__(self, draw, dtype, widths, most_elements):
        self._draw, self._widths, self._most_elements = draw, widths, most_elements
        self._names = {"gx": gx, "np": np, "weights": weights, "net": gx.Composition(dtype=dtype)}
        self._count = 0
        self._declarations, self._lines = {}, []
        self.depth = self.least_depth = 0
        """Above the least depth, every body begins with more control flow."""
        self.has_small_bodies = False
        """Whether the program is a loop, whose body has no loop and no ragged value."""
        self.visible, self.unread = [], []
        self.inputs, self.parameters = {}, []
        self.traits = set()
        """What the composition holds that rules out some comparison."""

    @property
    def has_functions(self):
        return any(line.startswith("def ") for line in self._lines)

    def below(self, limit):
        """Every choice comes from here, and 0 is always the simplest."""
        return self._draw(st.integers(0, limit - 1))

    def choose(self, *options):
        if not options:
            raise Unsuitable
        return options[self.below(len(options))]

    def one_in(self, times):
        return self.below(times) == times - 1

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.below(len(items))) for _ in range(len(items))]

    def width(self):
        return self.choose(*self._widths)

    def pick(self, suits=lambda x: True):
        """A value in scope, most often a recent one."""
        found = [x for x in reversed(self.visible) if suits(x)]
        return self.choose(*(found if self.one_in(2) else found[:2]))

    def name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def write(self, line):
        self._lines.append("    " * self.depth + line)
        words = set(re.findall(r"\w+\b(?!\.shape)", line))
        self.unread = [x for x in self.unread if x.name not in words]

    def stand_in(self, expression, prefix="v"):
        """A new name with the type of `expression`, for the caller to bind in the source."""
        name = self.name(prefix)
        value = self._names[name] = eval(expression, self._names)
        x = Variable(name, value.dtype.kind, value._node.shape)
        if x.elements * 4**self.depth > self._most_elements and prefix != "w":
            raise Unsuitable
        if (
            self.has_small_bodies
            and (self.depth or prefix == "c")
            and (x.ragged or x.elements > 16)
        ):
            raise Unsuitable
        if x.rank > 4 or len(x.ragged) > 2:
            raise Unsuitable
        return x

    def let(self, expression):
        x = self.stand_in(expression)
        self.write(f"{x} = {expression}")
        return x

    def offer(self, *values):
        """Let later rules use the values. Those that none reads end up in the result."""
        self.visible += values
        self.unread += values

    def declare(self, prefix, call, *arguments):
        """`net.call(name, *arguments)`, at the top of the source wherever it is asked for."""
        name = self.name(prefix)
        line = f'{name} = net.{call}("{name}", {", ".join(arguments)})'
        exec(line, self._names)
        self._declarations[name] = line
        value = self._names[name]
        return name if call == "add" else Variable(name, value.dtype.kind, value._node.shape)

    def input(self, shape, contents="floats"):
        dtype = {"floats": [], "flags": ['"bool"']}.get(contents, ['"int64"'])
        x = self.declare("x", "input", repr(tuple(shape)), *dtype)
        if x.elements > self._most_elements:
            raise Unsuitable
        self.inputs[x.name] = Input(tuple(shape), contents)
        return x

    def array(self, shape):
        return f"weights({', '.join(map(str, [self._count, *shape]))})"

    def weight(self, *shape):
        """A new parameter, one that is used elsewhere, a frozen one or a constant."""
        if math.prod(shape) > 1 << 21:
            raise Unsuitable
        used = [x for x in self.parameters if x.shape == shape]
        if used and self.one_in(2):
            return self.choose(*used)
        if self.one_in(16):
            return self.let(f"gx.asarray({self.array(shape)})")
        frozen = ["trainable=False"] * self.one_in(10)
        self.parameters.append(self.declare("w", "parameter", self.array(shape), *frozen))
        return self.parameters[-1]

    @contextmanager
    def function(self, name, arguments, offered):
        """The body of a function, which sees all that is in scope outside it."""
        self.write(f"def {name}({arguments}):")
        visible, unread = self.visible, self.unread
        self.visible, self.unread = list(visible), []
        self.depth += 1
        try:
            self.offer(*offered)
            yield
        finally:
            self.visible, self.unread = visible, unread
            self.depth -= 1

    def attempt(self, rule):
        before = list(self._lines), list(self.visible), list(self.unread), set(self.traits)
        try:
            rule(self)
        except Unsuitable:
            self._lines, self.visible, self.unread, self.traits = before

    def source(self):
        body = "\n".join(self._lines)
        used = set(re.findall(r"\w+", body))
        self.inputs = {name: given for name, given in self.inputs.items() if name in used}
        return "\n".join([*(x for name, x in self._declarations.items() if name in used), body])
