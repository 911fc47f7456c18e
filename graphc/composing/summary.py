"""The table that `print(net)` shows."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.composing.builder import is_role, name_of
from graphc.ir.example import Named
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.model import Model, Variable
from graphc.value import Value, describe


def sources(node: Node) -> list[Node]:
    """The inputs, nodes and variables that a node reads directly."""
    reached = walk(node.operands, lambda n: () if isinstance(n.op, Named) else n.operands)
    return [
        source
        for source in reached
        if isinstance(source.op, Named)
        or is_role(source, "variable")
        or (is_role(source, "data") and name_of(source).startswith("input:"))
    ]


def summarize(model: Model, outputs: Sequence[str]) -> str:
    rows: list[tuple[str, ...]] = [("name", "kind", "shape", "reads", "weights")]
    for name, node in model.inputs.items():
        rows.append((name, "input", describe(Value(node, model)), "", ""))
    for name, node in model.nodes.items():
        read = sources(node)
        values = [name_of(x).removeprefix("input:") for x in read if not is_role(x, "variable")]
        weights = [name_of(x) for x in read if is_role(x, "variable")]
        kind = "output" if name in outputs else "node"
        rows.append((name, kind, describe(Value(node, model)), *map(", ".join, (values, weights))))
    parts = [f"Composition, {model.dtype}", table(rows)]

    if variables := model.variable_names():
        listing = [
            (" = ".join(names), _kind(model, v), str(list(v.array.shape)), f"{v.array.size:,}")
            for v, names in variables.items()
        ]
        parts.append(table([("weight", "kind", "shape", "size"), *listing]))
    trainable = sum(v.array.size for v in variables if model.learns(v))
    others = sum(v.array.size for v in variables) - trainable
    parts.append(f"{trainable:,} trainable weights" + (f", {others:,} others" if others else ""))
    return "\n\n".join(parts)


def _kind(model: Model, variable: Variable) -> str:
    return (
        "trainable" if model.learns(variable) else "fixed" if variable.initial is None else "state"
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
