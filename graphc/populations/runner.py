"""Hands parts of the members' work to an `Ensemble`, in blocks of a size that suits it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping

import numpy as np

from graphc.data.checks import Faults
from graphc.data.sampler import NOISE
from graphc.driver.backends import Backend, ExecutionMode
from graphc.driver.cache import Cache
from graphc.driver.compiled import FAULT, Signature
from graphc.driver.runner import STEP_TOO_LARGE
from graphc.driver.team import ALONE, Team
from graphc.errors import BackendError, InputError
from graphc.ir.ensemble import Blocks, Outcome
from graphc.ir.leaves import EXAMPLES
from graphc.ir.node import Array
from graphc.ir.program import Program
from graphc.limits import memory_limit
from graphc.llvm.runtime.threads import get_num_threads
from graphc.populations.members import rows
from graphc.populations.sampler import MemberSampler, Part

BLOCK_SECONDS = 0.25
"""How long a block should last. That is what Ctrl-C undoes, and what the progress bar waits."""
BLOCK_BYTES = 1 << 25
"""The most that a block should hold of copied data and outputs, unless its variables are more."""
_SECONDS_PER_VARIABLE_BYTE = 2e-8
"""Every block copies and checks its variables. One that lasts so long spends a twentieth on it."""
_NATIVE_COHORT_BYTES = 1 << 24
"""Threads take one member at a time, so a larger cohort would only leave the caches."""
_BATCHED_COHORT_BYTES = 1 << 30
"""In the other modes a cohort is one batched graph, and all its members' values exist at once."""


class MemberProgram(Signature):
    """A program for populations. It is compiled when a call shows what differs between members."""

    def __init__(self, program: Program, backend: Backend, faults: Faults) -> None:
        super().__init__(program, backend, faults)
        self.ensembles = Cache(8)


class MemberRunner:
    """One call's use of a program. A *cohort* is the members who take a block together.

    There are `size` members, each with `variables`, and with values of `step_bytes` in a step.
    """

    def __init__(
        self,
        program: MemberProgram,
        variables: Mapping[str, Array],
        size: int,
        step_bytes: int,
        team: Team = ALONE,
    ) -> None:
        self.program, self._team = program, team
        self._bytes = sum(variables[name][:1].nbytes for name in program.updated)
        own = sum(rows(variables[name], np.arange(2))[1:].nbytes for name in program.variables)
        if program.backend.mode is ExecutionMode.LLVM:
            most = max(2 * get_num_threads(), _NATIVE_COHORT_BYTES // max(1, self._bytes, own))
            most -= most % get_num_threads()
        else:
            each = 4 * max(self._bytes, own) + step_bytes
            most = max(1, min(_BATCHED_COHORT_BYTES, memory_limit() // 2) // max(1, each))
            most = math.ceil(size / math.ceil(size / most))  # none is then mostly padding
        self._width = min(size, team.least(most) * team.size)
        self._varying = frozenset(program.updated)

    def cohorts(self, members: Array) -> Iterator[Array]:
        return (members[i : i + self._width] for i in range(0, len(members), self._width))

    def variables(self, stacks: Mapping[str, Array], members: Array) -> dict[str, Array]:
        """What the program reads of some members. It gets once what all share and none changes."""
        found = {name: rows(stacks[name], members) for name in self.program.variables}
        for name in self.program.updated:
            found[name] = np.broadcast_to(found[name], (len(members), *found[name].shape[1:]))
        return found

    def fitting_steps(self, sampler: MemberSampler, members: int) -> int:
        """How many a block of so many members has the time and the memory for."""
        cost, members = self.program.seconds_per_byte, min(members, self._width)
        read, held = self._step_bytes(sampler)
        seconds = max(BLOCK_SECONDS, members * self._bytes * _SECONDS_PER_VARIABLE_BYTE)
        room = max(BLOCK_BYTES, 4 * members * self._bytes)
        steps = 1 if cost is None else min(seconds / (cost * read), room / held) / members
        return self._team.least(max(1, int(steps)))

    def _step_bytes(self, sampler: MemberSampler) -> tuple[float, float]:
        """What one member's step reads on average, and what a block must hold for it."""
        data, program = sampler.data, self.program
        examples = sampler.cuts[:, -1].sum() * sampler.repeats / max(1, sampler.epoch_steps.sum())
        along: dict[str | None, float]
        along = {x: examples * data.rows(x) / max(1, data.count) for x in data.offsets}
        along |= {EXAMPLES: examples, None: 1}
        read = {name: along[x.axis] * x.bytes_each for name, x in program.columns.items()}
        held = sum(along[x.axis] * x.bytes_each for x in program.outputs.values())
        if sampler.is_in_order:
            held += 4 * read.get(NOISE, 0)
        else:  # copies of the rows, and their indices
            held += sum(read.values()) + 16 * sum(along.values())
        return 1 + examples + sum(read.values()), max(1, held)

    def take(
        self,
        variables: Mapping[str, Array],
        sampler: MemberSampler,
        part: Part,
        scalars: Mapping[str, float | Array],
    ) -> tuple[Blocks, Outcome]:
        """Take a part's steps, from its members' `variables`. Nothing changes."""
        given = {name: np.array(x, copy=None, ndmin=3) for name, x in scalars.items()}
        compilations, began = len(self.program.ensembles), time.perf_counter()
        blocks = sampler.blocks(self.program, part, given)
        outcome = self.run(variables, blocks)
        if compilations == len(self.program.ensembles):
            work = max(1, outcome.completed.sum()) * self._step_bytes(sampler)[0]
            self.program.seconds_per_byte = max(1e-6, time.perf_counter() - began) / work
        return blocks, outcome

    def run(self, variables: Mapping[str, Array], blocks: Blocks) -> Outcome:
        program, apart = self.program, [variables, blocks.bounds, blocks.starts, blocks.scalars]
        varying = {name for arrays in apart for name, x in arrays.items() if len(x) > 1}
        varying |= {name for name, x in program.columns.items() if x.axis in varying}
        self._varying |= varying  # so that a cohort that has dwindled compiles nothing
        key = math.ceil(self._width / self._team.size), self._varying
        ensemble = program.ensembles.get(
            key, lambda: program.backend.compile_ensemble(program.program, *key)
        )
        try:
            return self._team.run(ensemble, variables, blocks)
        except MemoryError as error:
            raise BackendError(STEP_TOO_LARGE) from error

    def raise_fault(
        self, sampler: MemberSampler, part: Part, blocks: Blocks, outcome: Outcome, halted: Array
    ) -> None:
        """Raise if it was a failed check that halted any of these, by their place in the part."""
        if FAULT not in outcome.outputs:
            return
        starts = blocks.output_offsets(EXAMPLES)[:-1].reshape(blocks.steps.shape)
        for place in halted.tolist():
            member, bounds = int(part.members[place]), blocks.bounds[EXAMPLES]
            epoch, step = divmod(int(outcome.completed[place]), int(blocks.steps[place, 0]))
            codes = outcome.outputs[FAULT][
                slice(*starts[place, epoch] + bounds[place % len(bounds), 0, step : step + 2])
            ]
            for i in np.flatnonzero(codes)[:1]:
                example = sampler.examples(member, part.epochs[epoch], part.steps[step])[i]
                owner = int(sampler.owners(part.members)[place])
                seen = int(sampler.seen[member % len(sampler.seen)])
                data = sampler.data.member(owner)
                problem = self.program.faults.explain(codes[i], data, int(example), seen)
                raise InputError(f"in member {owner}: {problem}")
