"""Pictures of compositions, laid out by Graphviz."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphc.composing.builder import is_role, name_of
from graphc.composing.summary import sources
from graphc.errors import BackendError, InputError, MissingExtraError
from graphc.ir.example import Named
from graphc.ir.node import Node
from graphc.model import Model, Variable
from graphc.value import Value, describe

_FONT = "Helvetica,Arial,sans-serif"
_INK, _FAINT = "#1f2933", "#616e7c"
_SOURCE_FORMATS = ("dot", "gv")


class _Look(NamedTuple):
    fillcolor: str
    color: str
    style: str = "rounded,filled"


_INPUT = _Look("#dbeafe", "#3b82f6")
_NODE = _Look("#ffffff", "#52606d")
_OUTPUT = _Look("#dcfce7", "#16a34a")
_WEIGHTS = _Look("#f1f3f5", "#cbd2d9", "filled")
_STATE = _Look("#fef3c7", "#d97706", "filled")


class Drawing:
    """A picture that shows itself in a notebook."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    @property
    def source(self) -> str:
        """The picture in Graphviz's DOT language."""
        return str(self._graph.source)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file in the format that its suffix names, such as .svg, .png, .pdf or .dot."""
        file = Path(path)
        kind = file.suffix.removeprefix(".").lower()
        if kind not in _graphviz().FORMATS:
            raise InputError(f"End {file.name!r} with a format, such as .svg, .png, .pdf or .dot.")
        file.write_bytes(self.source.encode() if kind in _SOURCE_FORMATS else self._render(kind))

    def _repr_svg_(self) -> str:
        return self._render("svg").decode()

    def _render(self, kind: str) -> bytes:
        graphviz, graph = _graphviz(), self._graph.copy()
        if kind == "png":
            graph.attr(dpi="144")
        try:
            return bytes(graph.pipe(format=kind, quiet=True))
        except graphviz.ExecutableNotFound:
            raise BackendError(
                "`draw` needs Graphviz's program `dot` on the PATH. Install it with "
                "`apt install graphviz`, `brew install graphviz` or `conda install graphviz`."
            ) from None
        except graphviz.CalledProcessError as error:
            reason = error.stderr.decode(errors="replace").strip()
            raise BackendError(f"Graphviz could not draw the composition: {reason}") from None


def draw(model: Model, outputs: Sequence[str], path: str | os.PathLike[str] | None) -> Drawing:
    drawing = Drawing(_Sketch(model, outputs).graph)
    if path is None:
        drawing._repr_svg_()  # a missing program is reported here, not deep inside a notebook
    else:
        drawing.save(path)
    return drawing


class _Sketch:
    """A box for each input and node, and one for each layer's weights or states."""

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        self.graph = _graphviz().Digraph(
            "composition",
            strict=True,
            graph_attr={"rankdir": "LR", "nodesep": "0.22", "ranksep": "0.4", "pad": "0.15"},
            node_attr={"shape": "box", "margin": "0.14,0.07", "fontname": _FONT, "fontcolor": _INK},
            edge_attr={"color": _NODE.color, "arrowsize": "0.7"},
        )
        self._model = model
        self._boxes: dict[str, str] = {}  # users' names appear only in labels, never as ids
        for name, node in model.inputs.items():
            self._add_value(name, node, _INPUT)
        for name, node in model.nodes.items():
            self._add_value(name, node, _OUTPUT if name in outputs else _NODE)
        groups: dict[tuple[str, bool], list[str]] = {}
        for name, variable in model.variables.items():
            layer, _, own = name.rpartition(".")
            title = layer if layer and own.isidentifier() else name
            groups.setdefault((title, _is_state(variable)), []).append(name)
        for (title, is_state), names in groups.items():
            self._add_variables(title, names, _STATE if is_state else _WEIGHTS)

        for name, node in model.nodes.items():
            for source in sources(node):
                faint = {"color": "#9aa5b1"} if is_role(source, "variable") else {"weight": "4"}
                self.graph.edge(self._box(source), self._boxes[name], **faint)
        for update in model.updates:
            for state, result in zip(update.states, update.results, strict=True):
                self._add_update(state, result)

    def _box(self, node: Node) -> str:
        name = name_of(node)
        return self._boxes[name.removeprefix("input:") if is_role(node, "data") else name]

    def _add_value(self, name: str, node: Node, look: _Look) -> None:
        self._add_box([name], name, [describe(Value(node, self._model))], look, size=13)

    def _add_variables(self, title: str, names: list[str], look: _Look) -> None:
        lines = []
        for name in names:
            variable = self._model.variables[name]
            fixed = "" if self._model.learns(variable) or _is_state(variable) else "fixed"
            parts = (
                name.removeprefix(title).removeprefix("."),
                str(list(variable.array.shape)),
                fixed,
            )
            lines.append(" ".join(filter(None, parts)))
        self._add_box(names, title, lines, look, size=11)

    def _add_box(
        self, names: list[str], title: str, lines: list[str], look: _Look, *, size: int
    ) -> None:
        box = f"n{len(self._boxes)}"
        self._boxes |= dict.fromkeys(names, box)
        rows = [f'<font point-size="{size}"><b>{_escaped(title)}</b></font>']
        rows += [
            f'<font point-size="{size - 2}" color="{_FAINT}">{_escaped(x)}</font>' for x in lines
        ]
        cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
        label = f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'
        self.graph.node(box, label, **look._asdict())

    def _add_update(self, state: Node, result: Node) -> None:
        if _is_state(self._model.variables[name_of(state)]):
            for source in sources(Named("new")(result)):  # the result may itself be a source
                if not is_role(source, "variable"):
                    self.graph.edge(
                        self._box(source), self._box(state), style="dashed", color=_STATE.color
                    )


def _is_state(variable: Variable) -> bool:
    return variable.initial is not None


def _escaped(text: str) -> str:
    """As it reads in Python, inside an HTML-like label. Graphviz expands backslashes there too."""
    visible = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return html.escape(visible).replace("\\", "\\\\")


def _graphviz() -> Any:
    try:
        import graphviz
    except ImportError as error:
        raise MissingExtraError("`draw` needs graphviz: pip install 'graphc[plot]'.") from error
    return graphviz
