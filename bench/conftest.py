"""Collects the benchmarks' rows, and prints them as the tables of docs/performance.md."""

import compileall
import json
import platform
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest
from contenders import CORES

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "build" / "bench"
_tables = defaultdict(list)


@pytest.fixture(scope="session", autouse=True)
def _bytecode():
    """Installing writes it, as it did for the peers. A checkout may have none."""
    compileall.compile_dir(ROOT / "graphc", quiet=1)


@pytest.fixture
def report():
    """`report(table, row)` adds a row, a dict by column."""
    return lambda table, row: _tables[table].append(row)


@pytest.fixture
def claim(report):
    """`claim(what, measured, at_most= or at_least=)` adds a figure beside its aim.

    With `bar`, a workload and its peer, the figure is also a bar of the README's chart.
    """

    def add(what, measured, *, at_most=None, at_least=None, bar=None):
        if bar:
            report("Jobs", {"workload": bar[0], "fastest peer": bar[1], "ratio": measured})
        is_met = measured <= at_most if at_least is None else measured >= at_least
        aim = f"at most {at_most}" if at_least is None else f"at least {at_least}"
        row = {"what": what, "measured": measured, "aim": aim, "met": "yes" if is_met else "no"}
        report("Scaling, memory and start-up", row)

    return add


def _cell(value):
    if isinstance(value, float):
        return (
            f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
        )
    return "" if value is None else str(value)


def _markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(r.get(c)) for c in columns] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def pytest_terminal_summary(terminalreporter):
    if not _tables:
        return
    import cpuinfo  # comes with pytest-benchmark

    versions = ", ".join(f"{name} {version(name)}" for name in ("llvmlite", "jax", "torch"))
    machine = (
        f"{cpuinfo.get_cpu_info()['brand_raw']}, {CORES} cores, {platform.system()}; {versions}"
    )
    sections = [f"## {title}\n\n{_markdown(rows)}" for title, rows in _tables.items()]
    text = "\n\n".join([machine, *sections]) + "\n"
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / "results.md").write_text(text)
    (RESULTS / "results.json").write_text(json.dumps(_tables, indent=1))
    terminalreporter.write_line("\n" + text)
