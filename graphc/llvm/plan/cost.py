"""The cost model: the cycles that a loop nest takes at its kernel's expected sizes.

It counts instructions, at two a cycle, and takes the data to be in cache.
"""

from __future__ import annotations

from collections.abc import Iterable

from graphc.ir.elementwise import Cast, Elementwise
from graphc.ir.node import Node, Op
from graphc.ir.program import Fma
from graphc.llvm.plan.formulas import AXES, REDUCED_AXES, Load, computed, stride
from graphc.llvm.plan.machine import Machine
from graphc.llvm.plan.nests import LoopNest, Tile
from graphc.llvm.plan.statements import Kernel, Range, expected_points

_FMA_LATENCY = 4
CHAINS = 2 * _FMA_LATENCY
"""Independent sums that keep two pipelined units busy."""
TASK_CYCLES = 4000
"""The least work that is worth handing to another core."""
_INSTRUCTIONS = {"div": 4, "sqrt": 5, "exp": 14, "sigmoid": 18, "tanh": 20, "log": 26, "log1p": 32}
_INSTRUCTIONS |= {"sin": 40, "cos": 40, "erf": 48, "floordiv": 48, "mod": 48, "pow": 100}
_INSTRUCTIONS |= {"expm1": 18, "lgamma": 100}


def op_cost(op: Op) -> int:
    """Roughly how many vector instructions an op takes."""
    if isinstance(op, Elementwise):
        return _INSTRUCTIONS.get(op.name, 1)
    return int(isinstance(op, Cast | Fma | Load))


def instructions(formulas: Iterable[Node]) -> int:
    return sum(op_cost(node.op) for node in computed(formulas))


def is_long_chain(node: Node) -> bool:
    """Whether it is a function, such as `exp`, whose many instructions each wait for the last."""
    return len(node.operands) == 1 and op_cost(node.op) >= _INSTRUCTIONS["exp"]


def step_cycles(rows: int, vectors: int, machine: Machine) -> float:
    """For one step of a product's tile: its multiply-adds, its loads, or the wait for a total."""
    loading = (rows + vectors) * machine.core.load_cycles
    return max(rows * vectors / 2, loading, _FMA_LATENCY) if rows and vectors else 0


def covering_cycles(tile: Tile, rows: int, vectors: int, machine: Machine) -> float:
    """For one step of a product over a result of `rows × vectors`, edges included."""
    heights = {tile.rows: rows // tile.rows, rows % tile.rows: 1}
    widths = {tile.vectors: vectors // tile.vectors, vectors % tile.vectors: 1}
    cycles = sum(
        m * n * step_cycles(r, v, machine) for r, m in heights.items() for v, n in widths.items()
    )
    loads = 1 / tile.rows + 1 / tile.vectors  # for each multiply-add; they are never quite free
    outruns_l2 = tile.rows <= 2 and rows > 4  # it needs a new vector of the wide factor every cycle
    return cycles * (1 + 0.1 * loads) * (1.15 if outruns_l2 else 1)


def _work(formulas: Iterable[Node], axis: Node, span: Range, lanes: int) -> float:
    """Instructions for each element, when vectors of `lanes` run along `axis`."""
    length = max(span.expected, 1)

    def count(node: Node) -> float:
        if isinstance(node.op, Load) and stride(node.operands[0], axis, lanes) not in (0, 1):
            return 1.5 * min(lanes, length)  # lane by lane
        return op_cost(node.op)

    passes = -(-length // lanes) if span.is_bounded else length // lanes + length % lanes
    return sum(map(count, computed(formulas))) * passes / length


def cost(kernel: Kernel, nest: LoopNest, machine: Machine) -> float:
    (column, lanes, across), tile = nest.simd, nest.tile
    axis, columns, depth = AXES[column], kernel.spans[column], expected_points(kernel.reduced)
    results = [x for store in kernel.stores for x in (store.place, store.value)]
    each = _work(results, axis, columns, lanes)
    if across:
        last = len(kernel.reduced) - 1
        each += depth * _work(kernel.terms, REDUCED_AXES[last], kernel.reduced[last], machine.lanes)
        each += 3 * len(kernel.totals)  # to combine the lanes
    elif kernel.is_product and nest.blocks:
        step = 2 * step_cycles(*tile, machine) / tile.vectors + instructions(kernel.terms) - 2
        steps = depth / 2 if nest.skipping else depth
        each += steps * step / tile.rows * -(-columns.expected // lanes) / max(columns.expected, 1)
    elif tile.rows > 1:  # a transposing copy
        each = 1
    else:
        each += depth * _work(kernel.terms, axis, columns, lanes)
    return expected_points(kernel.domain) * each / 2
