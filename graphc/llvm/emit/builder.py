"""Writes LLVM IR. Values have operators and loops are `with` blocks, so kernels read as maths.

The IR is written as text, which llvmlite parses: building its object model would take longer than
LLVM does to compile a small model. No instruction carries a fast-math flag.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from graphc.llvm.plan.machine import LINE_BYTES, Target

KINDS = {"bool": "i1", "int64": "i64", "float32": "float", "float64": "double"}
BYTES = {"i1": 1, "i8": 1, "i32": 4, "i64": 8, "float": 4, "double": 8, "ptr": 8}
_SUFFIXES = {"float": "f32", "double": "f64"}
_NEARLY_ALWAYS = ', !prof !{!"branch_weights", i32 2000, i32 1}'
_HOT_LOOP = f'!0 = distinct !{{!0, !{{!"llvm.loop.align", i32 {LINE_BYTES}}}}}'

Number: TypeAlias = "Value | float"
Count: TypeAlias = "Value | int"


def _type(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


def _literal(value: float, kind: str) -> str:
    if kind not in _SUFFIXES:
        return str(int(value))
    if kind == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex().upper()


class Value:
    """A scalar or a vector in a register. Scalars and Python numbers spread over a vector."""

    __slots__ = ("fn", "kind", "name", "width")

    def __init__(self, fn: Function, name: str, kind: str, width: int = 1) -> None:
        self.fn, self.name, self.kind, self.width = fn, name, kind, width

    @property
    def type(self) -> str:
        return _type(self.kind, self.width)

    @property
    def is_float(self) -> bool:
        return self.kind in _SUFFIXES

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def apply(self, on_ints: str, on_floats: str, a: Number, b: Number) -> Value:
        x, y = self.fn.match(a, b)
        opcode = on_floats if x.is_float else on_ints
        return self.fn.emit(f"{opcode} {x}, {y.name}", "i1" if "cmp" in opcode else x.kind, x.width)

    def __add__(self, other: Number) -> Value:
        return self.apply("add", "fadd", self, other)

    def __sub__(self, other: Number) -> Value:
        return self.apply("sub", "fsub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return self.apply("sub", "fsub", other, self)

    def __mul__(self, other: Number) -> Value:
        return self.apply("mul", "fmul", self, other)

    def __truediv__(self, other: Number) -> Value:
        return self.apply("sdiv", "fdiv", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self.apply("sdiv", "fdiv", other, self)

    def __floordiv__(self, other: Number) -> Value:
        """For counts and offsets, which are never negative. So is `%`."""
        return self.apply("udiv", "", self, other)

    def __mod__(self, other: Number) -> Value:
        return self.apply("urem", "", self, other)

    def __rfloordiv__(self, other: Number) -> Value:
        return self.apply("udiv", "", other, self)

    def __rmod__(self, other: Number) -> Value:
        return self.apply("urem", "", other, self)

    def remainder(self, other: Number) -> Value:
        """With the sign of `self`, as in C."""
        return self.apply("srem", "frem", self, other)

    def __and__(self, other: Number) -> Value:
        return self.apply("and", "", self, other)

    def __or__(self, other: Number) -> Value:
        return self.apply("or", "", self, other)

    def __xor__(self, other: Number) -> Value:
        return self.apply("xor", "", self, other)

    def __lshift__(self, bits: Number) -> Value:
        return self.apply("shl", "", self, bits)

    def __rshift__(self, bits: Number) -> Value:
        return self.apply("ashr", "", self, bits)

    def shift_in_zeros(self, bits: Number) -> Value:
        return self.apply("lshr", "", self, bits)

    def __lt__(self, other: Number) -> Value:
        return self.apply("icmp slt", "fcmp olt", self, other)

    def __le__(self, other: Number) -> Value:
        return self.apply("icmp sle", "fcmp ole", self, other)

    def __gt__(self, other: Number) -> Value:
        return self.apply("icmp sgt", "fcmp ogt", self, other)

    def __ge__(self, other: Number) -> Value:
        return self.apply("icmp sge", "fcmp oge", self, other)

    def eq(self, other: Number) -> Value:
        return self.apply("icmp eq", "fcmp oeq", self, other)

    def ne(self, other: Number) -> Value:
        return self.apply("icmp ne", "fcmp une", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self.fn.emit(f"fneg {self}", self.kind, self.width) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.kind == "i1" else -1)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def select(self, if_true: Number, if_false: Number) -> Value:
        a, b = self.fn.match(if_true, if_false, width=self.width)
        return self.fn.emit(f"select {self}, {a}, {b}", a.kind, a.width)

    def at_most(self, limit: Number) -> Value:
        """NaN stays NaN, here and in `at_least`."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Number) -> Value:
        return (self < limit).select(limit, self)

    def fma(self, factor: Number, addend: Number) -> Value:
        """`self * factor + addend`, rounded once where the CPU can."""
        if self.is_float and self.fn.module.has_fma:
            return self.intrinsic("fma", factor, addend)
        return self * factor + addend

    def intrinsic(self, name: str, *others: Number) -> Value:
        first, *rest = self.fn.match(self, *others)
        suffix = ("" if first.width == 1 else f"v{first.width}") + _SUFFIXES[first.kind]
        return self.fn.call(f"llvm.{name}.{suffix}", [first, *rest], first.kind, first.width)

    def to(self, kind: str) -> Value:
        """The same number as another kind. A float must fit the integer that it becomes."""
        if kind == self.kind:
            return self
        grows = BYTES[kind] > BYTES[self.kind] or self.kind == "i1"
        if self.is_float:
            opcode = "fptosi" if kind not in _SUFFIXES else "fpext" if grows else "fptrunc"
        elif kind in _SUFFIXES:
            opcode = "uitofp" if self.kind == "i1" else "sitofp"
        else:
            opcode = "zext" if self.kind == "i1" else "sext" if grows else "trunc"
        return self.fn.emit(f"{opcode} {self} to {_type(kind, self.width)}", kind, self.width)

    def widened(self) -> Value:
        """These bits, as the lowest of an i64."""
        if self.kind == "i64":
            return self
        return self.fn.emit(f"zext {self} to {_type('i64', self.width)}", "i64", self.width)

    def bitcast(self, kind: str, width: int | None = None) -> Value:
        width = width or self.width
        return self.fn.emit(f"bitcast {self} to {_type(kind, width)}", kind, width)

    def any(self) -> Value:
        return self if self.width == 1 else self.bitcast(f"i{self.width}", 1).ne(0)

    def lane(self, index: int) -> Value:
        if self.width == 1:
            return self
        return self.fn.emit(f"extractelement {self}, i32 {index}", self.kind)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Lanes of this vector followed by those of `other`, which defaults to zeros."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = self.fn.vector(lanes, "i32")
        second = other or f"{self.type} zeroinitializer"
        return self.fn.emit(f"shufflevector {self}, {second}, {mask}", self.kind, len(lanes))

    def splat(self, width: int) -> Value:
        if self.width == width:
            return self
        return self.fn.pack([self], width).shuffle([0] * width)

    def at(self, offset: Count, kind: str = "i8") -> Value:
        """This pointer, moved on by `offset` elements."""
        index = self.fn.constant(offset, "i64")
        element = "i8" if kind == "i1" else kind
        return self.fn.emit(f"getelementptr {element}, {self}, {index}", "ptr")

    def in_register(self) -> Value:
        """This pointer, of which LLVM may not fold the arithmetic into the loads that use it."""
        return self.fn.emit(f'call ptr asm "", "=r,0"({self}) memory(none)', "ptr")

    def load(self, kind: str, count: int = 1, width: int = 1) -> Value:
        """Exactly `count` elements, followed by zeros up to `width`."""
        stored = "i8" if kind == "i1" else kind
        text = f"load {_type(stored, count)}, {self}, align {BYTES[kind]}"
        value = self.fn.emit(text, stored, count)
        if count == 1:
            value = self.fn.pack([value], width)
        elif count < width:
            value = value.shuffle([min(lane, count) for lane in range(width)])
        return value.ne(0) if kind == "i1" else value

    def store(self, value: Value, count: int | None = None) -> None:
        """The first `count` lanes of `value`, or all of them."""
        value = value.to("i8") if value.kind == "i1" else value
        if count is not None and count < value.width:
            value = value.shuffle(range(count))
        self.fn.lines.append(f"  store {value}, {self}, align {BYTES[value.kind]}")

    def prefetch(self, *, into_l1: bool = False) -> None:
        """No address can fault."""
        to_read, nearness, as_data = (self.fn.constant(x, "i32") for x in (0, 2 + into_l1, 1))
        self.fn.call("llvm.prefetch.p0", [self, to_read, nearness, as_data])

    def load_atomic(self) -> Value:
        return self.fn.emit(f"load atomic i64, {self} acquire, align 8", "i64")

    def store_atomic(self, value: Count) -> None:
        operand = self.fn.constant(value, "i64")
        self.fn.lines.append(f"  store atomic {operand}, {self} release, align 8")

    def fetch_add(self, amount: Count) -> Value:
        operand = self.fn.constant(amount, "i64")
        return self.fn.emit(f"atomicrmw add {self}, {operand} acq_rel", "i64")


def least(a: Count, b: Count) -> Count:
    if isinstance(a, Value):
        return a.at_most(b)
    return b.at_most(a) if isinstance(b, Value) else min(a, b)


class Local:
    """A variable. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.kind, self.width = initial.kind, initial.width
        self._slot = initial.fn.stack(initial.kind, initial.width)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self.kind, self.width, self.width)

    def set(self, value: Number) -> None:
        self._slot.store(self._slot.fn.constant(value, self.kind).splat(self.width))


class Function:
    def __init__(self, module: Module, parameters: Sequence[str], returns: str = "void") -> None:
        """`parameters` are kinds. Pointers marked `ptr noalias` never reach the same memory."""
        self.module, self.returns = module, returns
        self.parameters = [Value(self, f"%a{i}", p.split()[0]) for i, p in enumerate(parameters)]
        self.signature = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(parameters))
        self.slots: list[str] = []
        self.lines: list[str] = []

    def emit(self, text: str, kind: str, width: int = 1) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {text}")
        return Value(self, name, kind, width)

    def constant(self, value: Number, kind: str, width: int = 1) -> Value:
        if isinstance(value, Value):
            return value
        text = _literal(value, kind)
        return Value(self, text if width == 1 else f"splat ({kind} {text})", kind, width)

    def vector(self, values: Sequence[int], kind: str) -> Value:
        text = ", ".join(f"{kind} {int(value)}" for value in values)
        return Value(self, f"<{text}>", kind, len(values))

    def pack(self, scalars: Sequence[Value], width: int) -> Value:
        """A vector of `scalars`, followed by zeros."""
        if width == 1:
            return scalars[0]
        vector = Value(self, "zeroinitializer", scalars[0].kind, width)
        for lane, scalar in enumerate(scalars):
            vector = self.emit(f"insertelement {vector}, {scalar}, i32 {lane}", vector.kind, width)
        return vector

    def join(self, vectors: Sequence[Value]) -> Value:
        """Vectors end to end, then lanes of no meaning. Widths are powers of two, widest first."""
        while len(vectors) > 1:
            narrow = [x for x in vectors if x.width == vectors[-1].width]
            pairs = [narrow[i : i + 2] for i in range(0, len(narrow), 2)]
            joined = [a.shuffle(range(2 * a.width), *b) for a, *b in pairs]
            vectors = [*vectors[: -len(narrow)], *joined]
        return vectors[0]

    def match(self, *operands: Number, width: int = 1) -> list[Value]:
        values = [x for x in operands if isinstance(x, Value)]
        kind, width = values[0].kind if values else "i64", max([width, *(x.width for x in values)])
        return [self.constant(x, kind, width).splat(width) for x in operands]

    def stack(self, kind: str, count: int) -> Value:
        name = f"%s{len(self.slots)}"
        element = "i8" if kind == "i1" else kind
        align = min(64, 1 << (count * BYTES[kind] - 1).bit_length())
        self.slots.append(f"  {name} = alloca [{count} x {element}], align {align}")
        return Value(self, name, "ptr")

    def call(
        self, callee: str | Value, arguments: Sequence[Count], kind: str = "void", width: int = 1
    ) -> Value:
        values = [self.constant(argument, "i64") for argument in arguments]
        if isinstance(callee, str) and callee.startswith("llvm."):
            types = ", ".join(value.type for value in values)
            self.module.declarations[callee] = f"declare {_type(kind, width)} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {_type(kind, width)} {name}({', '.join(map(str, values))})"
        if kind != "void":
            return self.emit(text, kind, width)
        self.lines.append(f"  {text}")
        return Value(self, "", kind)

    def address_of(self, function: str) -> Value:
        return Value(self, f"@{function}", "ptr")

    def leave(self, result: Count | None = None) -> None:
        returned = "void" if result is None else self.constant(result, self.returns)
        self.lines += [f"  ret {returned}", f"after{len(self.lines)}:"]

    def _branch(self, condition: Value, label: str, hint: str = "") -> None:
        self.lines += [f"  br {condition}, label %{label}, label %{label}.end{hint}", f"{label}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"then{len(self.lines)}"
        self._branch(condition, label)
        yield
        self.lines += [f"  br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def either(self, condition: Value) -> Iterator[Callable[[], None]]:
        """Like `when`, but calling what it yields starts the other arm."""
        label = f"then{len(self.lines)}"
        self._branch(condition, label)
        yield lambda: self.lines.extend([f"  br label %{label}.join", f"{label}.end:"])
        self.lines += [f"  br label %{label}.join", f"{label}.join:"]

    @contextmanager
    def repeat(self, *, is_hot: bool = False) -> Iterator[Callable[[Value], None]]:
        """A loop that goes on as long as the value given, once, to what it yields is true.

        A hot one starts a cache line, and gets even the registers of other loops' constants.
        """
        label = f"loop{len(self.lines)}"
        self.lines += [f"  br label %{label}.test", f"{label}.test:"]
        yield lambda condition: self._branch(condition, label, _NEARLY_ALWAYS if is_hot else "")
        self.lines += [f"  br label %{label}.test" + ", !llvm.loop !0" * is_hot, f"{label}.end:"]

    def range(self, start: Count, stop: Count, step: Count = 1, unroll: int = 1) -> Iterator[Count]:
        """Use with `for`. A loop known to run at most `unroll` times is written out instead."""
        match start, stop, step:
            case int(first), int(end), int(size) if end - first <= unroll * size:
                yield from range(first, end, size)
                return
        counter = Local(self.constant(start, "i64"))
        with self.repeat() as go_on_if:
            index = counter.get()
            go_on_if(index < stop)
            yield index
            counter.set(index.apply("add nsw", "", index, step))


class Module:
    def __init__(
        self, target: Target, vector_bytes: int = 16, is_fine_grained: bool = False
    ) -> None:
        self.target, self.vector_bytes = target, vector_bytes
        self.has_fma = target.has("fma") or target.is_arm
        self.is_fine_grained = is_fine_grained
        """Whether the code between its inner loops counts, and so needs all of LLVM's passes."""
        self.declarations: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._definitions: list[str] = []

    def define(self, fn: Function, name: str, *, export: bool = False, inline: bool = False) -> str:
        """Add a finished function, and return its name. Equal functions are compiled once."""
        end = "  ret void" if fn.returns == "void" else "  unreachable"
        attributes = "alwaysinline" if inline else "noinline"
        body = "\n".join([f"({fn.signature}) {attributes} #0 {{", *fn.slots, *fn.lines, end, "}"])
        if body not in self._names:
            self._names[body] = name = name if export else f"{name}.{len(self._names)}"
            linkage = "" if export else "internal "
            self._definitions.append(f"define {linkage}{fn.returns} @{name}{body}")
        return self._names[body]

    def __str__(self) -> str:
        bits = 8 * self.vector_bytes
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        header = f'target triple = "{self.target.triple}"'
        footer = f"attributes #0 = {{ nounwind {widths} }}\n{_HOT_LOOP}\n"
        return "\n\n".join([header, *self._definitions, *self.declarations.values(), footer])
