"""Merges kernels, so that a value goes from one to the next in a register.

A kernel is *open* until another statement touches what it writes. A new kernel absorbs the open
kernels over the same domain that feed it element by element, and open reductions over the same
data. Nothing depends on an open kernel, so running it later, as part of the new one, is safe.
Failing that, a reduction runs earlier, as part of a closed one over the same data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from graphc.ir.graph import substitute, walk
from graphc.ir.node import Node
from graphc.llvm.plan.formulas import Buffer, Load, buffer_of, loads
from graphc.llvm.plan.statements import Kernel, Statement, Store, needs

_LARGEST = 300
"""Formula nodes in a kernel. Past this, registers spill and compile time grows faster than size."""
_MOST_TOTALS = 4
"""More would leave too few registers for each to have several vectors in flight."""
_SIBLINGS = 8
"""The latest reductions over the same data that are tried. To try all would take quadratic time."""


class Fuser:
    """Collects the statements of a step or of a loop's body."""

    def __init__(self) -> None:
        self._statements: list[Statement | None] = []
        """An absorbed kernel leaves a gap, so that places never change."""
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        self._open: dict[int, Kernel] = {}
        self._reductions: dict[Hashable, list[int]] = defaultdict(list)

    def add(self, statement: Statement) -> None:
        place = len(self._statements)
        self._statements.append(None)
        if isinstance(statement, Kernel):
            statement = self._with_open_neighbours(statement)
            if joined := self._in_closed_sibling(statement):
                place, statement = joined
            else:
                self._open[place] = statement
                for sweep in _sweeps(statement):
                    self._reductions[sweep].append(place)
        self._statements[place] = statement
        for buffer in needs(statement) + statement.writes:
            for writer in self._writers[buffer]:
                self._open.pop(writer, None)
        for buffer in statement.writes:
            self._writers[buffer].append(place)

    def _with_open_neighbours(self, kernel: Kernel) -> Kernel:
        places = [place for buffer in kernel.reads for place in self._writers[buffer]]
        places += [
            place for sweep in _sweeps(kernel) for place in self._reductions[sweep][-_SIBLINGS:]
        ]
        for place in dict.fromkeys(places):
            if place in self._open and (merged := _merged(self._open[place], kernel)):
                del self._open[place]
                self._statements[place], kernel = None, merged
        return kernel

    def _in_closed_sibling(self, kernel: Kernel) -> tuple[int, Kernel] | None:
        """The place of a sibling that follows all that the kernel needs, and the two as one."""
        latest = [place for sweep in _sweeps(kernel) for place in self._reductions[sweep][-1:]]
        if not latest or any(self._writers[buffer] for buffer in kernel.writes):
            return None
        ready = max((x for buffer in needs(kernel) for x in self._writers[buffer]), default=-1)
        for place in dict.fromkeys(latest):
            sibling = self._statements[place]
            may_host = place > ready and place not in self._open
            if may_host and isinstance(sibling, Kernel) and (both := _merged(sibling, kernel)):
                return place, both
        return None

    def finish(
        self, kept: set[Buffer], commits: dict[Buffer, Node]
    ) -> tuple[list[Statement], list[Statement]]:
        """The statements that commit nothing, and then those that do.

        `kept` is what is read afterwards. `commits` sends each of some temporaries to the place
        that it is to replace; that happens last, and without the temporary where possible.
        """
        statements = [statement for statement in self._statements if statement is not None]
        statements = _without_dead_stores(statements, kept | set(commits))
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


def _sweeps(kernel: Kernel) -> list[Hashable]:
    """A reduction's passes over arrays. Siblings have one in common."""
    arrays = [buffer for buffer in kernel.reads if buffer.shape] if kernel.reduced else []
    return [(buffer, kernel.domain, kernel.reduced) for buffer in arrays]


def _transposes(kernel: Kernel) -> bool:
    """Whether it is a copy whose vectors run across those of the kernel that it copies from."""
    (place, value, *_), *more = kernel.stores
    if more or not isinstance(value.op, Load) or buffer_of(place).panels is None:
        return False
    return buffer_of(place).innermost != buffer_of(value).innermost


def _merged(first: Kernel, second: Kernel) -> Kernel | None:
    if first.domain != second.domain or _transposes(second):
        return None
    if first.reduced and second.collides:
        return None  # threads could no longer share the reduction
    if first.reduced and second.reduced:
        totals = first.totals + second.totals
        has_product = first.is_product or second.is_product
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
