"""Loop fission: a loop over narrow rows keeps only its recurrence.

A round of such a loop fills no vector, while the rows of all rounds together do. So what depends on
no table is computed before the loop, and what no later round needs is computed after it. Assumes a
simplified batched graph, in which the rows of a round do not meet. Guarantees the same values.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.arrays import Broadcast, Reshape, Slice, fixed_size, full
from graphc.ir.graph import schedule, substitute, walk
from graphc.ir.leaves import Iota, iota
from graphc.ir.loops import Round, Table, changes, final, loop, round_rows, table, terms
from graphc.ir.node import Node, is_float
from graphc.ir.rows import Gather, Scatter, Window, gather, scatter
from graphc.passes.lift import ROW_WISE, rewrite_loops

NARROW = 16
"""Elements. Wider rows fill vectors as they are, and would cost more to store than is saved."""
_STEPS = ROW_WISE | Gather | Scatter | Round | Table | Window | Iota


def fission(roots: Sequence[Node]) -> list[Node]:
    return rewrite_loops(roots, _finals)


def _finals(region: Node) -> dict[Node, Node]:
    round_, increments = region.operands[0], changes(region)
    rows, total = round_rows(round_), round_.operands[2]
    steps = schedule(region.operands, round_)
    by_row = [x for x in steps if x.shape[:1] == rows.shape and is_float(x.dtype)]
    is_narrow = all(fixed_size(x.shape) <= NARROW for x in by_row)
    inner = set(steps) - {rows, rows.operands[-1], *increments}
    reads_round = round_ in walk(increments.values(), lambda x: x.operands if x in inner else ())
    if not is_narrow or reads_round or not all(isinstance(x.op, _STEPS) for x in steps):
        return {stored: final(region, stored) for stored in increments}

    recurrent = set(increments)
    for step in steps:
        if not recurrent.isdisjoint(step.operands):
            recurrent.add(step)
    read = {step.operands[0] for step in steps if isinstance(step.op, Gather)}
    kept = {
        stored: increment
        for stored, increment in increments.items()
        if stored in read or any(term.op != Scatter("sum") for term in terms(increment))
    }
    later = [term for stored, x in increments.items() if stored not in kept for term in terms(x)]

    # What the recurrence computes anyway is stored, row by row, for what comes after it.
    shared = recurrent.intersection(schedule(kept.values(), round_), by_row)
    shared = {x for x in shared if not isinstance(x.op, Gather | Broadcast | Reshape | Slice)}
    needed = walk(later, lambda x: x.operands if x in recurrent and x not in shared else ())
    writes = {x: scatter(x, rows, total) for x in needed if x in shared}
    stores = {x: table(round_, full(write.shape, 0, x.dtype)) for x, write in writes.items()}
    kept |= {stores[x]: write for x, write in writes.items()}

    # Outside the loop, the body is taken once, as if all rows were in one round.
    at_once = {rows: iota(total), rows.operands[-1]: total}
    earlier = [x for x in by_row if x not in recurrent]
    hoisted = {
        x: gather(y, rows) for x, y in zip(earlier, substitute(earlier, at_once), strict=True)
    }
    region = loop(round_, dict(zip(kept, substitute(list(kept.values()), hoisted), strict=True)))
    finals = {stored: final(region, stored) for stored in kept}
    at_once |= finals | {x: finals[stored] for x, stored in stores.items()}
    for stored in (stored for stored in increments if stored not in kept):
        initial, (added,) = stored.operands[1], substitute([increments[stored]], at_once)
        # A table turns -0 into 0, and `simplify` would drop a plain sum with zeros.
        finals[stored] = initial | added if stored.dtype == "bool" else initial - -added
    return finals
