"""Checks one case as many members: in lanes, each must get what the interpreter gives it alone."""

import contextlib
import warnings
from dataclasses import replace
from functools import cached_property
from unittest import mock

import numpy as np

import graphc as gx
from graphc.driver.backends import Backend, ExecutionMode
from graphc.driver.ensembles import InTurn
from graphc.driver.lanes import InLanes
from graphc.driver.query import QUERIES
from graphc.ir.ensemble import Blocks
from graphc.ir.program import Column
from graphc.llvm.backend import ensemble_of
from graphc.llvm.plan.step import StepPlan
from graphc.llvm.runtime import jit
from graphc.passes.vectorize import Lanes, vectorize
from tests.fuzz.compare import CLOSE_ULPS, MARGIN, TRIALS, _columns, _distance
from tests.fuzz.rounding import other_rounding
from tests.llvm.hostile import hostile_memory

NUMPY = Backend(ExecutionMode.NUMPY)
MOST_STEPS = 5


class Recording:
    """Stands for an executable and its session, and keeps what a call feeds them."""

    program, completed = None, 0

    def __init__(self, call):
        self.variables, self.steps = {}, []
        QUERIES.clear()
        with (
            mock.patch.object(Backend, "compile", lambda _, program: self._compile(program)),
            contextlib.suppress(gx.InputError, gx.DivergenceError),
            warnings.catch_warnings(action="ignore"),
        ):
            call()
        QUERIES.clear()

    def _compile(self, program):
        self.program = self.program or program
        return self

    def start(self):
        return self

    def rewind(self):
        self.completed = 0

    def write(self, variables):
        self.variables = {name: np.array(x) for name, x in variables.items()} | self.variables

    def read(self, names):
        return {name: np.array(self.variables[name]) for name in names}

    def run(self, block, outputs):
        columns = self.program.placeholders("data")
        data = {name: block.data[name].take(x.dtype) for name, x in columns.items()}
        for i in range(block.steps):
            rows = {axis: slice(*ends[i : i + 2]) for axis, ends in block.bounds.items()}
            step = {("size", axis): x.stop - x.start for axis, x in rows.items()}
            step |= {("data", name): x[rows[columns[name].op.axis]] for name, x in data.items()}
            self.steps.append(step | {("step", name): x[i] for name, x in block.scalars.items()})
        for array in outputs.values():
            array[...] = 0
        self.completed = block.steps


def _differ(values):
    return any(not np.array_equal(x, values[0], equal_nan=True) for x in values)


def joined(members, longest):
    """The names that vary, the variables and the blocks of some recordings, the longest first."""
    program, lead = members[0].program, members[0].steps
    passes = -(-len(lead) // longest)
    varying = {
        key[1]
        for key in lead[0]
        for i in range(len(lead))
        if _differ([x.steps[i][key] for x in members if i < len(x.steps)])
    }
    variables = {}
    for name, node in program.placeholders("variable").items():
        values = [x.variables.get(name, members[0].variables[name]) for x in members]
        varying |= {name} if _differ(values) or node in program.updates else set()
        variables[name] = np.stack(values if name in varying else values[:1])

    def by_step(key, owners):
        found = np.zeros((len(owners), passes * longest), np.asarray(lead[0][key]).dtype)
        for row, member in zip(found, owners, strict=True):
            row[: len(member.steps)] = [step[key] for step in member.steps]
        return found.reshape(len(owners), passes, longest)

    bounds, data, starts, scalars = {}, {}, {}, {}
    for role, name in lead[0]:
        axis = program.placeholders("data")[name].op.axis if role == "data" else name
        varying |= {name} if axis in varying else set()
        owners = members if name in varying else members[:1]
        if role == "size":
            bounds[name] = np.pad(by_step((role, name), owners).cumsum(2), [(0, 0), (0, 0), (1, 0)])
        elif role == "step":
            scalars[name] = by_step((role, name), owners)
        else:
            rows = by_step(("size", axis), owners).sum(2)
            starts[name] = rows.cumsum().reshape(rows.shape) - rows
            data[name] = Column(np.concatenate([s[role, name] for x in owners for s in x.steps]))
    counts = np.array([len(x.steps) for x in members])
    steps = np.clip(counts[:, None] - longest * np.arange(passes), 0, longest)
    return frozenset(varying), variables, Blocks(steps, bounds, data, starts, scalars)


def promised(program, blocks, outcome):
    """By member and name, all that an outcome promises."""
    found, passes = {}, blocks.steps.shape[1]
    before = np.cumsum(blocks.steps, 1) - blocks.steps
    given = np.clip(outcome.completed[:, None] + 1 - before, 0, blocks.steps)
    for member, completed in enumerate(outcome.completed):
        found[member, "completed"] = completed
        found |= {(member, name): x[member] for name, x in outcome.variables.items()}
        for name, (_, axis) in program.outputs.items():
            x, parts = outcome.outputs[name], []
            for number, steps in enumerate(given[member]):
                if axis is None:
                    parts.append(x[member, number, :steps])
                else:
                    ends = np.broadcast_to(blocks.bounds[axis], (*given.shape, blocks.longest + 1))
                    start = blocks.output_offsets(axis)[member * passes + number]
                    parts.append(x[start : start + ends[member, number, steps]])
            found[member, name] = np.concatenate(parts)
        if "fault" in program.outputs and found[member, "fault"].any():  # the rest is discarded
            for name in program.outputs:
                found[member, name] = found[member, name] != 0 if name == "fault" else np.zeros(0)
    return found


class Members:
    """Recordings of one program, and what the interpreter makes of each."""

    def __init__(self, recordings, longest=2):
        self.program, self.count = recordings[0].program, len(recordings)
        self.varying, self.variables, self.blocks = joined(recordings, longest)
        self._alone = InTurn(self.program, NUMPY.compile(self.program))
        self.expected = self.observe(self._alone)

    def observe(self, ensemble):
        return promised(self.program, self.blocks, ensemble.run(self.variables, self.blocks))

    @cached_property
    def spread(self):
        spread = dict.fromkeys(self.expected, 0)
        for salt in range(TRIALS):
            with other_rounding(salt):
                seen = self.observe(self._alone)
            for key, x in self.expected.items():
                gap = _distance(x, seen[key]) if x.shape == seen[key].shape else np.inf
                spread[key] = max(spread[key], gap)
        return spread

    def compare(self, label, ensemble):
        seen = self.observe(ensemble)
        assert seen.keys() == self.expected.keys()
        for key, x in self.expected.items():
            gap = _distance(x, seen[key]) if x.shape == seen[key].shape else np.inf
            close = 0
            if x.dtype.kind == "f":
                close = (
                    CLOSE_ULPS * np.finfo(x.dtype).eps * np.abs(x[np.isfinite(x)]).max(initial=0)
                )
                close += np.finfo(x.dtype).tiny
            assert x.dtype == seen[key].dtype, f"{label}: {key}"
            assert gap <= close or gap <= close + MARGIN * self.spread[key], (
                f"{label}: {key} is off by {gap:.3g}, and by rounding {self.spread[key]:.3g}"
            )

    def in_mode(self, mode):
        backend = Backend(ExecutionMode(mode))
        self.compare(mode, backend.compile_ensemble(self.program, self.count, self.varying))

    def in_lanes(self, lanes):
        """LLVM mode's, whether or not they pay."""
        program = vectorize(self.program, lanes, self.varying)
        with mock.patch("graphc.llvm.runtime.cache.keep"), hostile_memory(self.count % 2 == 0):
            groups = ensemble_of(StepPlan(program, jit.target(), lanes))
            self.compare(f"llvm in {lanes}", InLanes(program, lanes, self.varying, groups))


def _record(case, differences, member):
    """The first member has the most examples, so that its program suits the others."""
    rng = np.random.default_rng([case.seed, member])
    own = replace(case, seed=case.seed + member) if "lengths" in differences else case
    if "examples" in differences and member:
        own = replace(own, examples=int(rng.integers(min(2, case.examples), case.examples + 1)))
    inputs, targets = own.data()
    for examples in (*inputs.values(), *targets.values()):
        for x in (x for x in examples if x.dtype.kind == "f" and x.size):
            x += rng.standard_normal(x.shape) * ("data" in differences)
            if "NaN" in differences and member == 1 and rng.random() < 0.3:
                x.flat[0] = np.nan
    net = replace(case, seed=case.seed + member * ("noise" in differences)).compose()
    data = [_columns(inputs, case.inputs), _columns(targets, case.targets)]
    options = case.arguments() | {"execution_mode": "numpy"}
    if case.call == "run":
        data, options = data[:1], options | {"outputs": net.nodes}
    recording = Recording(lambda: getattr(net, case.call)(*data, **options))
    del recording.steps[MOST_STEPS:]
    if "steps" in differences and member:
        del recording.steps[rng.integers(MOST_STEPS) :]
    for name, x in recording.variables.items():
        if "weights" in differences and x.dtype.kind == "f" and rng.random() < 0.8:
            recording.variables[name] = np.asarray(x * rng.uniform(0.5, 1.5, x.shape), x.dtype)
    for step in recording.steps if "rates" in differences else []:
        step |= {key: x / (1 + member) for key, x in step.items() if key[1].startswith("lr")}
    return recording


def members_of(case):
    """None if the case is refused before its first step."""
    rng = np.random.default_rng(case.seed)
    kinds = "lengths", "examples", "data", "NaN", "noise", "steps", "weights", "rates"
    differences = {kind for kind in kinds if rng.random() < 0.55}
    recordings = [_record(case, differences, member) for member in range(rng.integers(2, 6))]
    if not recordings[0].steps:
        return None
    for recording in recordings:
        del recording.steps[len(recordings[0].steps) :]
    return Members(recordings, longest=int(rng.integers(1, 4)))


def check(case, compiled_torch=False):
    """Raises unless all agree."""
    if members := members_of(case):
        members.in_mode("numpy")
        members.in_mode("llvm")
        members.in_lanes(Lanes((3, 4, 8, 16)[case.instruction_set]))
        for mode in ["torch-eager", "torch"][: 1 + compiled_torch]:
            members.in_mode(mode)
