"""Graphs as text. Equal graphs print alike in every process, so dumps can be diffed."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import fields

from graphc.ir.elementwise import Elementwise
from graphc.ir.graph import schedule
from graphc.ir.leaves import Constant, Placeholder
from graphc.ir.loops import Final
from graphc.ir.node import Node
from graphc.ir.program import Program

SHORT_DTYPES = {"bool": "bool", "int64": "i64", "float": "f", "float32": "f32", "float64": "f64"}
_UNPRINTED = {"tag", "key", "shape", "dtype"}  # arbitrary numbers, or shown by the type


def format_graph(roots: Mapping[str, Node]) -> str:
    printer = _Printer()
    printer.write(schedule(roots.values()), "")
    printer.lines += [f"{label} = {printer.names[node]}" for label, node in roots.items()]
    return "\n".join(printer.lines) + "\n"


def format_program(program: Program) -> str:
    roots = {} if program.halt is None else {"halt": program.halt}
    for name, (node, axis) in program.outputs.items():
        roots[f"output {name!r}" + ("" if axis is None else f" along {axis!r}")] = node
    for variable, value in program.updates.items():
        assert isinstance(variable.op, Placeholder)
        roots[f"update {variable.op.name!r}"] = value
    return format_graph(roots)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}

    def write(self, nodes: list[Node], indent: str) -> None:
        for node in nodes:
            if isinstance(node.op, Constant) and not node.shape:
                self.names[node] = f"{node.op.array}:{SHORT_DTYPES[node.dtype]}"
                continue
            if node.op.region:
                self.lines.append(indent + "{")
                self.write(schedule(node.operands, node.operands[0]), indent + "  ")
            name = self.names[node] = f"%{len(self.lines)}"
            call = f"{node.op.label}({', '.join(self.arguments(node))})"
            if node.op.region:
                self.lines.append(f"{indent}}} {name} = {call}")
            else:
                dims = (str(d) if isinstance(d, int) else self.names[d] for d in node.shape)
                type_ = f"{SHORT_DTYPES[node.dtype]}[{', '.join(dims)}]"
                self.lines.append(f"{indent}{name}: {type_} = {call}")

    def arguments(self, node: Node) -> list[str]:
        op, operands = node.op, [self.names[operand] for operand in node.operands]
        match op:
            case Elementwise():
                return operands
            case Constant() if op.array.size <= 8:
                return [str(op.array.tolist())]
            case Constant():
                return [f"sha256={hashlib.sha256(op.data).hexdigest()[:32]}"]
            case Final():
                region = node.operands[0]
                return [*operands, f"operand={region.operands.index(op.table_of(region))}"]
        values = {f.name: getattr(op, f.name) for f in fields(op) if f.name not in _UNPRINTED}
        return operands + [f"{name}={x!r}" for name, x in values.items() if x is not None]
