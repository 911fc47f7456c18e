"""Imports point one way: from what users call, down through the driver, to the IR."""

import ast
import graphlib
from pathlib import Path

import pytest

import graphc

ROOT = Path(graphc.__file__).parent

LAYERS = [
    "importers testing",
    "loading fitting",
    "population",
    "composition",
    "runnable torch.module drawing",
    "saving",
    "populations",
    "learning",
    "driver",
    "data llvm torch",
    "nn schedules stats",
    "composing",
    "arguments control derivatives linalg random",
    "ops",
    "value",
    "tracing",
    "model ragged passes",
    "frames",
    "coercion tables attributes",
    "ir marks",
    "errors interrupts limits",
]
"""From the top. A part may import itself and those on later lines."""
DEPTHS = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"}


def statements(node):
    """Those that can run, inside functions too."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from statements(child)


def imported_names(module):
    for node in statements(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imports(module):
    names = [x.removeprefix("graphc.") for x in imported_names(module) if x.startswith("graphc.")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} - {""}


def part_of(module):
    return max((part for part in DEPTHS if f"{module}.".startswith(f"{part}.")), key=len)


def test_imports_point_down():
    upward = [
        (module, other)
        for module in MODULES
        for other in imports(module)
        if part_of(other) != part_of(module) and DEPTHS[part_of(other)] <= DEPTHS[part_of(module)]
    ]
    assert upward == []


def test_there_is_no_cycle():
    graphlib.TopologicalSorter({module: imports(module) for module in MODULES}).prepare()


@pytest.mark.parametrize(
    ("library", "parts"),
    [
        ("llvmlite", ("llvm.emit", "llvm.runtime")),
        (
            "torch",
            ("torch", "importers", "testing", "driver.distributed"),
        ),
        ("psyneulink", ("importers.psyneulink",)),
    ],
)
def test_a_backends_library_stays_in_its_part(library, parts):
    users = [x for x in MODULES if any(n.split(".")[0] == library for n in imported_names(x))]
    assert users and [x for x in users if not x.startswith(parts)] == []
