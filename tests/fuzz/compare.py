"""Checks one case: every way of computing it must agree with the interpreter."""

import contextlib
import re
import warnings
from collections import Counter
from dataclasses import replace
from functools import cached_property
from unittest import mock

import numpy as np

import graphc as gx
from graphc.driver.query import QUERIES
from graphc.llvm.plan.machine import INSTRUCTION_SETS
from tests.fuzz import plain
from tests.fuzz.rounding import other_rounding
from tests.fuzz.slopes import checked_slopes, slopes
from tests.llvm.eager import eager_to_combine, eager_to_skip
from tests.llvm.emulated import instruction_set
from tests.llvm.hostile import hostile_memory

CLOSE_ULPS = 32
"""Of an array's largest element. A larger difference must be explained by measured rounding."""
TRIALS, MARGIN = 12, 4
STEP = 1e-6
FUTILE = "needs two rows|nothing to learn"
"""Random programs may earn these refusals, and then every mode must give the same one."""


def _flat(examples):
    """The rows of a result in one array, whether it is ragged or not."""
    if isinstance(examples, gx.Ragged):
        examples = examples.to_list()
    return np.concatenate([np.ravel(x) for x in examples])


def _columns(data, described):
    return {
        name: gx.Ragged.from_list(xs) if str in map(type, described[name].shape) else np.stack(xs)
        for name, xs in data.items()
    }


def _distance(a, b):
    """The largest difference. NaN equals NaN, and is infinitely far from anything else."""
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(a, b, dtype=np.float64))
    gaps = np.where((a == b) | (a != a) & (b != b), 0, np.where(gaps > 0, gaps, np.inf))
    return gaps.max(initial=0)


def _observe(case, net, inputs, targets, options):
    if case.call == "run":
        return {name: _flat(x) for name, x in net.run(inputs, outputs=net.nodes, **options).items()}
    if case.call == "gradients":
        loss, gradients = net.gradients(inputs, targets, **options)
        seen = {"loss": np.asarray(loss, case.dtype)}
        return seen | {f"gradient of {name}": x for name, x in gradients.items()}
    history = net.learn(inputs, targets, **options)
    seen = {"losses": np.asarray(history.losses, case.dtype)}
    seen |= {f"metric {name}": x.astype(case.dtype) for name, x in history.metrics.items()}
    return seen | {name: _flat(x) for name, x in history.outputs.items()}


class _Member:
    """Calls a population, and gives one member's results."""

    def __init__(self, population, place):
        self.population, self.place, self.nodes = population, place, population.nodes

    def _own(self, arrays):
        return {name: x[self.place] for name, x in arrays.items()}

    def run(self, *data, **options):
        return self._own(self.population.run(*data, **options))

    def gradients(self, *data, **options):
        losses, gradients = self.population.gradients(*data, **options)
        return losses[self.place], self._own(gradients)

    def learn(self, *data, **options):
        return self.population.learn(*data, **options)[self.place]


class Check:
    def __init__(self, case):
        QUERIES.clear()  # an earlier case may have compiled this graph under another plan
        self.case = case
        self.examples, targets = case.data()
        self.inputs = _columns(self.examples, case.inputs)
        self.targets = _columns(targets, case.targets)
        self.verdicts = Counter()
        self.net = case.compose()
        self.start = self.net.state_dict()
        self.expected = self.observe("numpy")

    def observe(self, mode, **changes):
        """Everything that the call gives or changes, as arrays by name."""
        net, options = self.net, self.case.arguments() | changes | {"execution_mode": mode}
        # One composition serves all modes, which saves tracing it again. So rewind it.
        net.load_state_dict(self.start)
        net._model.epochs = net._model.runs = 0
        try:
            seen = _observe(self.case, net, self.inputs, self.targets, options)
        except (gx.InputError, gx.DivergenceError) as error:
            may_fail = "may fail" in self.case.traits or re.search(FUTILE, str(error))
            if isinstance(error, gx.InputError) and not may_fail:
                raise
            seen = {repr(error): np.zeros(0)}
        return seen | net.state_dict()

    @cached_property
    def spread(self):
        """How far each result moves when the interpreter rounds differently."""
        spread = dict.fromkeys(self.expected, 0)
        for salt in range(TRIALS):
            with other_rounding(salt):
                seen = self.observe("numpy")
            for name, x in self.expected.items():
                spread[name] = max(spread[name], _distance(x, seen.get(name, np.inf)))
        return spread

    def compare(self, label, seen):
        assert seen.keys() == self.expected.keys(), f"{label}: {[*seen]}, not {[*self.expected]}"
        verdict = "close"
        for name, x in self.expected.items():
            assert (seen[name].shape, seen[name].dtype) == (x.shape, x.dtype), f"{label}: {name}"
            precision = np.finfo(self.case.dtype)
            scale = np.abs(x[np.isfinite(x)]).max(initial=0) if x.dtype.kind == "f" else 0
            gap, close = _distance(x, seen[name]), CLOSE_ULPS * precision.eps * scale
            if gap <= close + precision.tiny:
                continue
            assert gap <= close + MARGIN * self.spread[name], (
                f"{label}: {name} is off by {gap:.3g} at a scale of {scale:.3g}, "
                f"where rounding moves it by {self.spread[name]:.3g}"
            )
            if gap > 1e-3 * max(scale, 1e-2):
                verdict = "ill-conditioned"
            elif verdict == "close":
                verdict = "within measured rounding"
        self.verdicts[label, verdict] += 1

    def native(self):
        usable = list(filter(None, map(instruction_set, ["", *INSTRUCTION_SETS])))
        with (
            usable[self.case.instruction_set % len(usable)],
            mock.patch("graphc.llvm.runtime.cache.keep"),  # not to crowd out the user's code
            hostile_memory(at_end=self.case.seed % 4 > 0),
            [contextlib.nullcontext, eager_to_skip, eager_to_combine][self.case.seed % 3](),
        ):
            self.compare("llvm", self.observe("llvm"))

    def by_example(self):
        if self.case.traits & {*plain.UNSUPPORTED, "derivative"}:
            if not self.case.traits & {"state", "may fail"}:
                self.compare("minibatches of 1", self.observe("numpy", minibatch_size=1))
            return
        nodes, variables = plain.run(self.case, self.examples, self.start)
        seen = {name: _flat(xs) for name, xs in nodes.items()} | variables
        floats = {n: x.astype(self.case.dtype) for n, x in seen.items() if x.dtype.kind == "f"}
        self.compare("plain NumPy", seen | floats)

    def repeated(self):
        """The first of several repeats is the plain run, and none of them moves the state."""
        net = self.net
        if "may fail" in self.case.traits or not self.expected.keys() >= set(net.nodes):
            return
        net.load_state_dict(self.start)
        options = self.case.arguments() | {"execution_mode": "numpy", "seed": net.seed}
        results = net.run(self.inputs, outputs=net.nodes, repeats=3, **options)
        np.testing.assert_equal(net.state_dict(), self.start)
        self.compare("repeats", self.expected | {name: _flat(x[0]) for name, x in results.items()})

    def in_population(self):
        """Among members with other weights, seeds and data, it gives what it gave alone."""
        case, place = self.case, self.case.seed % 3
        if "may fail" in case.traits or any("Error(" in name for name in self.expected):
            return
        others = [replace(case, seed=case.seed + 1 + n, examples=1 + n) for n in (1, 4)]
        others.insert(place, case)
        population = gx.Population([x.compose() for x in others])
        scales = np.where(np.arange(3) == place, 1, 0.9)
        population.load_state_dict(
            {
                name: np.stack([x * scale if x.dtype.kind == "f" else x for scale in scales])
                for name, x in self.start.items()
            }
        )
        data = [
            [_columns(xs, kind) for xs, kind in zip(x.data(), (x.inputs, x.targets), strict=True)]
            for x in others
        ]
        inputs, targets = map(gx.each, zip(*data, strict=True))
        if case.seed % 5 < 2:
            inputs, targets = self.inputs, self.targets
        mode = ("llvm", "llvm", "numpy", "torch-eager")[case.seed % 4]
        options = case.arguments() | {"execution_mode": mode}
        try:
            with (
                mock.patch("graphc.llvm.runtime.cache.keep"),
                warnings.catch_warnings(action="ignore"),
            ):
                seen = _observe(case, _Member(population, place), inputs, targets, options)
        except gx.InputError as error:
            if re.search(f"member [^{place}].*({FUTILE})", str(error)):
                return
            raise
        self.compare("population", seen | population[place].state_dict())

    def finite_differences(self):
        """Along one random direction. Where the slopes on the two sides differ there is a kink."""
        rng, net = np.random.default_rng(0), self.net
        names = [name for name in self.start if f"gradient of {name}" in self.expected]
        direction = {name: rng.standard_normal(self.start[name].shape) for name in names}
        slope = sum(np.sum(self.expected[f"gradient of {n}"] * x) for n, x in direction.items())

        def one_sided(step):
            moved = {name: self.start[name] + step * x for name, x in direction.items()}
            net.load_state_dict(self.start | moved)
            options = self.case.arguments() | {"execution_mode": "numpy"}
            loss, _ = net.gradients(self.inputs, self.targets, **options)
            return (loss - self.expected["loss"]) / step

        left, right = one_sided(-STEP), one_sided(STEP)
        gap, bend = abs((left + right) / 2 - slope), abs(left - right)
        if gap > 1e-7 * max(abs(slope), abs(self.expected["loss"]), 1):
            noise = MARGIN * self.spread["loss"] / STEP
            assert gap <= bend + noise, f"differences: {left} and {right}, but the slope is {slope}"
            self.verdicts["finite differences", "ill-conditioned"] += 1
        else:
            self.verdicts["finite differences", "close"] += 1

    def inner_derivatives(self):
        """Each against finite differences, in a twin that gives NaN where they disagree."""
        nets = [self.case.compose(slopes=x) for x in (slopes, checked_slopes)]
        runs = [net.run(self.inputs, outputs=net.nodes, execution_mode="numpy") for net in nets]
        for name in self.net.nodes:
            nans = [np.isnan(_flat(results[name])).sum() for results in runs]
            assert nans[1] <= nans[0], f"a derivative behind {name} is not the slope"
        self.verdicts["inner derivatives", "close"] += 1

    def per_example_gradients(self):
        """Their sum is the gradient that torch's autograd finds for the minibatch."""
        net = self.case.compose()
        total = sum(gx.sum(gx.sin(gx.Value(x, net._model))) for x in net._model.nodes.values())
        net.node("total", total)
        options = {"minimize": "total", "reduction": "sum", "execution_mode": "torch-eager"}
        _, expected = net.gradients(self.inputs, **options)
        found = net.jacobian(self.inputs, "total", list(expected), execution_mode="numpy")
        for name, x in expected.items():
            scale = max(1, np.abs(found[name]).max(initial=0))
            assert _distance(found[name].sum(0), x) <= 1e-7 * scale, f"the Jacobian by {name}"
        self.verdicts["per-example gradients", "close"] += 1


def check(case, compiled_torch=False):
    """Raises unless all agree. Returns how well each did, as a count by (what, verdict)."""
    check = Check(case)
    check.native()
    for mode in ["torch-eager", "torch"][: 1 + compiled_torch]:
        check.compare(mode, check.observe(mode))
    if case.call == "run":
        check.by_example()
        check.repeated()
    if case.seed % 7 < 3:
        check.in_population()
    is_smooth = case.dtype == "float64" and not case.traits & {"detached", "mixed"}
    if is_smooth and "loss" in check.expected:
        check.finite_differences()
    if is_smooth and "derivative" in case.traits and not case.traits & {"noise", "may fail"}:
        check.inner_derivatives()
    if is_smooth and "loss" in check.expected and case.traits <= {"derivative"}:
        check.per_example_gradients()
    return check.verdicts
