"""Merges kernels, so that a value goes from one to the next in a register.

A kernel is *open* until another statement reads what it writes. A new kernel absorbs the open
kernels over the same domain that feed it element by element, and open reductions over the same
data. Nothing depends on an open kernel, so running it later, as part of the new one, is safe.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphc.ir.graph import substitute, walk
from graphc.ir.node import Node
from graphc.llvm.formulas import Buffer, Total, buffer_of, loads
from graphc.llvm.statements import Kernel, Statement, Store, needs

_LARGEST = 300
"""Formula nodes in a kernel. Past this, registers spill and compile time grows faster than size."""
_MOST_TOTALS = 4


class Fuser:
    """Collects the statements of a step or of a loop's body."""

    def __init__(self) -> None:
        self._statements: dict[Statement, None] = {}
        self._writers: dict[Buffer, list[Statement]] = defaultdict(list)
        self._open: dict[Kernel, None] = {}
        self._open_reductions: dict[Buffer, list[Kernel]] = defaultdict(list)

    def add(self, statement: Statement) -> None:
        if isinstance(statement, Kernel):
            for other in self._neighbours(statement):
                if other in self._open and (merged := _merged(other, statement)):
                    del self._statements[other], self._open[other]
                    statement = merged
        for buffer in needs(statement):
            for writer in self._writers[buffer]:
                if isinstance(writer, Kernel):
                    self._open.pop(writer, None)
        for buffer in statement.writes:
            self._writers[buffer].append(statement)
        self._statements[statement] = None
        if isinstance(statement, Kernel):
            self._open[statement] = None
            for buffer in statement.reads if statement.reduced else ():
                self._open_reductions[buffer].append(statement)

    def _neighbours(self, kernel: Kernel) -> list[Kernel]:
        reads = kernel.reads
        found = [writer for buffer in reads for writer in self._writers[buffer]]
        for buffer in reads if kernel.reduced else ():
            still_open = [other for other in self._open_reductions[buffer] if other in self._open]
            self._open_reductions[buffer] = still_open
            found += still_open if buffer.shape else []
        return [other for other in dict.fromkeys(found) if isinstance(other, Kernel)]

    def finish(
        self, kept: set[Buffer], commits: dict[Buffer, Node]
    ) -> tuple[list[Statement], list[Statement]]:
        """The statements that commit nothing, and then those that do.

        `kept` is what is read afterwards. `commits` sends each of some temporaries to the place
        that it is to replace; that happens last, and without the temporary where possible.
        """
        statements = _without_dead_stores(list(self._statements), kept | set(commits))
        read = kept | {buffer for statement in statements for buffer in needs(statement)}
        early: list[Statement] = []
        late: list[Statement] = []
        read_later: set[Buffer] = set()
        for statement in reversed(statements):
            if isinstance(statement, Kernel) and _can_commit(statement, commits, read, read_later):
                stores = [s._replace(place=commits[buffer_of(s.place)]) for s in statement.stores]
                late.append(Kernel(statement.domain, statement.reduced, stores))
                read_later.update(statement.reads)
            else:
                early.append(statement)
        copies = [
            Kernel(statement.domain, (), [Store(commits[buffer_of(store.place)], store.place)])
            for statement in reversed(early)
            if isinstance(statement, Kernel)
            for store in statement.stores
            if buffer_of(store.place) in commits
        ]
        return early[::-1], [*reversed(late), *copies]


def _merged(first: Kernel, second: Kernel) -> Kernel | None:
    if first.domain != second.domain:
        return None
    if first.reduced and second.reduced:
        totals = first.totals + second.totals
        has_product = any(total.op == Total("dot") for total in totals)
        if first.reduced != second.reduced or has_product or len(totals) > _MOST_TOTALS:
            return None
    written = set(first.writes)
    ready = {store.place: store.value for store in first.stores if not store.combine}
    wanted = [load for load in second.loads if buffer_of(load) in written]
    if any(load not in ready for load in wanted) or written & set(second.writes):
        return None
    # Totals, addresses and loop bounds are all worked out before the first kernel's values are.
    early = Kernel(second.domain, second.reduced, []).loads + loads(second.totals)
    early += loads(x for store in second.stores for x in store.place.operands)
    early += loads(buffer.rows for buffer in second.writes if buffer.rows)
    if any(buffer_of(load) in written for load in early):
        return None
    offsets = [x for load in second.loads for x in load.operands]
    if any(buffer_of(load) in written for load in loads(offsets)):
        return None
    values = substitute([store.value for store in second.stores], ready)
    stores = first.stores + [
        s._replace(value=v) for s, v in zip(second.stores, values, strict=True)
    ]
    if len(walk(store.value for store in stores)) > _LARGEST:
        return None
    return Kernel(first.domain, first.reduced or second.reduced, stores)


def _without_dead_stores(statements: Sequence[Statement], live: set[Buffer]) -> list[Statement]:
    kept: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, Kernel):
            stores = [store for store in statement.stores if buffer_of(store.place) in live]
            if not stores:
                continue
            if len(stores) < len(statement.stores):
                has_totals = Kernel((), (), stores).totals
                statement = Kernel(
                    statement.domain, statement.reduced if has_totals else (), stores
                )
        live.update(needs(statement))
        kept.append(statement)
    return kept[::-1]


def _can_commit(
    kernel: Kernel, commits: dict[Buffer, Node], read: set[Buffer], read_later: set[Buffer]
) -> bool:
    """Whether the kernel can run among the last, and overwrite what its results replace."""
    if any(buffer not in commits or buffer in read for buffer in kernel.writes):
        return False
    places = {commits[buffer] for buffer in kernel.writes}
    targets = set(map(buffer_of, places))
    in_totals = set(loads(kernel.totals))
    own = [load for load in kernel.loads if buffer_of(load) in targets]
    return not targets & read_later and all(x in places and x not in in_totals for x in own)
