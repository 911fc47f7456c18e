"""Takes learning back to its last good step, after a step has left a weight not finite.

Backends update in place, and to check each update would cost as much as making it. But what is not
finite stays so. The variables are therefore checked only now and then, and the steps since the last
check are kept, to be replayed up to the one at fault.
"""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphc.data.sampler import Steps
from graphc.driver.compiled import Compiled
from graphc.ir.node import Array
from graphc.ir.program import Block, Column, Session

_SHARE_OF_TIME = 0.02
"""That checks may take. The rest of the time between two of them is what a fault can waste."""
_BYTES_A_SECOND = 1e9
"""The pace of a check, until one has been timed."""
_LEAST_ROOM = 1 << 26
"""Bytes of arrays that the kept steps may hold, or as many as the variables have."""
_ENTRY_BYTES = 1 << 11
"""What Python needs to keep a block, apart from its arrays."""
_SMALL_BYTES = 1 << 16
"""Variables up to this size cost little more to check than to read."""


def are_finite(arrays: Mapping[str, Array], names: Sequence[str]) -> bool:
    """For small, contiguous arrays of one dtype, of which NumPy would check each far slower."""
    if not names:
        return True
    joined = np.frombuffer(b"".join([arrays[name].data for name in names]), arrays[names[0]].dtype)
    return 0 not in np.isfinite(joined).tobytes()


def _is_spoiled(new: Array, old: Array) -> bool:
    """An infinity that was there before is meant, as the log of 0 is."""
    finite = np.isfinite(new)
    return not finite.all() and not np.all(finite | (new == old))


class Snapshot(NamedTuple):
    """All of a program's variables, as the step that follows `taken` others finds them."""

    taken: int
    arrays: Mapping[str, Array]
    epochs: int
    """The model's count of epochs at that step."""


class Failure(NamedTuple):
    """The step that follows the last good one."""

    step: Steps
    block: Block
    spoiled: Sequence[str]
    """The variables that it left not finite. There are none if it halted."""


class _Entry(NamedTuple):
    first: int
    """The number of steps before the block."""
    written: Mapping[str, Array]
    """What was assigned to variables just before it."""
    steps: Steps
    block: Block


class Journal:
    """The latest `snapshot` of a session that was found good, and the blocks taken since.

    A check that is interrupted can be made again.
    """

    def __init__(
        self, compiled: Compiled, session: Session, watched: Sequence[str], start: Snapshot
    ) -> None:
        self._compiled, self._session, self._watched = compiled, session, watched
        self.snapshot = start
        self.failure: Failure | None = None
        """Once there is one, `snapshot` is final and the session is of no more use."""
        self._nbytes = sum(start.arrays[name].nbytes for name in compiled.updated)
        self.is_small = self._nbytes <= _SMALL_BYTES
        self._entries: list[_Entry] = []
        self._detached = self._held_bytes = 0
        self._is_replaying = False
        self._put_off(self._nbytes / _BYTES_A_SECOND)

    def _put_off(self, check_seconds: float) -> None:
        self._due = time.perf_counter() + check_seconds / _SHARE_OF_TIME

    @property
    def is_due(self) -> bool:
        return time.perf_counter() > self._due or self._held_bytes > max(_LEAST_ROOM, self._nbytes)

    def record(self, taken: int, written: Mapping[str, Array], steps: Steps, block: Block) -> None:
        """Call it before the session, which has taken `taken` steps, is given a block."""
        if written and taken == self.snapshot.taken:
            self.snapshot = self.snapshot._replace(arrays={**self.snapshot.arrays, **written})
        elif written:
            self._held_bytes += sum(array.nbytes for array in written.values())
        self._held_bytes += _ENTRY_BYTES
        self._entries.append(_Entry(taken, written, steps, block))

    def detach(self, taken: int) -> None:
        """Let go of the caller's data: copy what was read of it, or check if that is less."""
        columns, entries = self._compiled.columns, self._entries
        size = sum(
            entry.block.bounds[rows.axis].item(-1) * rows.bytes_each
            for entry in entries[self._detached :]
            for rows in columns.values()
        )
        if size >= self._nbytes:
            return self.check(taken)
        for i in range(self._detached, len(entries)):
            first, written, steps, block = entries[i]
            data = {
                name: Column(x.take(columns[name].dtype).copy()) for name, x in block.data.items()
            }
            entries[i] = _Entry(first, written, steps, block._replace(data=data))
        self._detached, self._held_bytes = len(entries), self._held_bytes + size

    def check(self, taken: int, *, halted: bool = False) -> None:
        """Move the snapshot on to step number `taken`, or to an earlier `failure`."""
        if self.failure or not self._entries:
            return
        began = time.perf_counter()
        if self._is_replaying:
            self._replay(taken)
        spoiled = self._advance(taken)
        if spoiled:
            spoiled = self._bisect(taken, spoiled)
        if spoiled or halted:
            entry = self._entry_of(self.snapshot.taken)
            number = self.snapshot.taken - entry.first
            step = entry.steps.sampler.steps(*(entry.steps.start + number + i for i in (0, 1)))
            self.failure = Failure(
                step, part_of(self._compiled, entry.block, number, number + 1), spoiled
            )
        self._entries, self._detached, self._held_bytes = [], 0, 0
        self._put_off(time.perf_counter() - began)

    def _advance(self, taken: int) -> list[str]:
        """Make the session's variables the snapshot, or else return those that are spoiled."""
        if taken == self.snapshot.taken:
            return []
        given = dict(self.snapshot.arrays)
        for entry in self._entries:
            if entry.written and self.snapshot.taken < entry.first <= taken:
                given.update(entry.written)
        found = self._session.read(self._compiled.updated)
        spoiled = []
        if not (self.is_small and are_finite(found, self._watched)):
            spoiled = [name for name in self._watched if _is_spoiled(found[name], given[name])]
        if not spoiled:
            entry = self._entry_of(taken - 1)
            epochs = entry.steps.sampler.epochs_begun(entry.steps.start + taken - entry.first)
            self.snapshot = Snapshot(taken, given | found, epochs)
        return spoiled

    def _bisect(self, bad: int, spoiled: list[str]) -> list[str]:
        """Move the snapshot up to the first step that spoils variables, and return those."""
        self._is_replaying = True
        while bad - self.snapshot.taken > 1:
            middle = (self.snapshot.taken + bad) // 2
            self._replay(middle)
            if found := self._advance(middle):
                bad, spoiled = middle, found
        return spoiled

    def _replay(self, stop: int) -> None:
        """Bring the session from the snapshot to step number `stop`."""
        start, session = self.snapshot.taken, self._session
        session.write(self.snapshot.arrays)
        for first, written, _, block in self._entries:
            if start < first <= stop:
                session.write(written)
            span = max(start - first, 0), min(stop - first, block.steps)
            if span[0] < span[1]:
                part = part_of(self._compiled, block, *span)
                session.run(part, self._compiled.allocate(part))

    def _entry_of(self, step: int) -> _Entry:
        return self._entries[bisect_right(self._entries, step, key=lambda x: x.first) - 1]


def part_of(compiled: Compiled, block: Block, first: int, stop: int) -> Block:
    """Some of a block's steps."""
    bounds = {axis: ends[first : stop + 1] for axis, ends in block.bounds.items()}
    data = {
        name: block.data[name].part(bounds[axis].item(0), bounds[axis].item(-1))
        for name, (axis, *_) in compiled.columns.items()
    }
    scalars = {name: values[first:stop] for name, values in block.scalars.items()}
    return Block(stop - first, {axis: x - x[0] for axis, x in bounds.items()}, data, scalars)
