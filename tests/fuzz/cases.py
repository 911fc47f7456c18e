"""A random composition, with its data and the call to make on it."""

import copy
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
from hypothesis import strategies as st

import graphc as gx
from tests.fuzz.operands import AXES, as_float
from tests.fuzz.regions import write_program
from tests.fuzz.slopes import slopes
from tests.fuzz.writer import Input, Writer, weights
from tests.learning.optimizers import Anchored, MyAdam

WIDTHS = (2, 3, 1, 5, 4, 7, 8, 9, 15, 16, 17, 24, 31, 33, 65)
WIDE = (3, 16, 33, 64, 65, 97, 130, 260)
"""With these, or with many examples, operands are packed and sums are shared among threads."""
LENGTHS = (0, 0, 1, 1, 2, 3, 4, 5, 7, 9, 17)
OPTIMIZERS = (
    gx.SGD(0.05),
    gx.SGD(0.05, momentum=0.9, weight_decay=0.1),
    gx.Adam(0.05, eps=1e-3),
    gx.AdamW(0.05, eps=1e-3),
)
WRITTEN = (
    MyAdam(gx.schedules.cosine(0.05, 3), eps=1e-3),
    Anchored(0.05),
    gx.RMSprop(gx.schedules.warmup(1, 0.01), eps=1e-2, momentum=0.5, weight_decay=0.1),
    gx.Adagrad(gx.schedules.exponential(0.05, 0.5), lr_decay=0.1, eps=1e-2),
)
"""Those whose steps are traced from ops, most with a schedule."""
WITH_OPTIONS = {
    "cross_entropy": partial(gx.nn.losses.cross_entropy, ignore_index=0, label_smoothing=0.1),
    "mse": partial(gx.nn.losses.huber, delta=0.5, ignore_nan=True),
}


def wave(output, target):
    """A loss for any shape, whose slope differs from element to element."""
    return gx.sum(gx.sin(output + target)) / 4


def size(output, target):
    """A metric for any shapes."""
    return gx.mean(abs(output)) + gx.mean(abs(target))


@dataclass(frozen=True)
class Case:
    source: str
    dtype: str
    call: str
    """`run`, `gradients` or `learn`."""
    options: dict
    examples: int
    seed: int
    inputs: dict
    targets: dict
    losses: dict
    traits: frozenset
    instruction_set: int
    """Which of those that this CPU runs to compile for, counting round from its own."""

    def __repr__(self):
        facts = {name: value for name, value in vars(self).items() if name != "source"}
        return "\n".join([*(f"# {name}: {value}" for name, value in facts.items()), self.source])

    def compose(self, module=gx, net=None, slopes=slopes):
        net = net or gx.Composition(dtype=self.dtype, seed=self.seed)
        names = {"gx": module, "np": np, "weights": weights, "slopes": slopes, "net": net}
        exec(self.source, names)
        return net

    def arguments(self):
        return copy.deepcopy(self.options) | ({"loss": self.losses} if self.losses else {})

    def data(self):
        """The inputs and the targets, as lists of examples."""
        rng = np.random.default_rng(self.seed)
        lengths = {axis: rng.choice(LENGTHS, self.examples) for axis in AXES}
        lengths["full"] += 1
        lengths["s"] *= rng.random() < 0.85  # sometimes no example has a row

        def example(number, shape, contents):
            shape = [lengths[dim][number] if dim in lengths else dim for dim in shape]
            if contents == "floats":
                return rng.standard_normal(shape).astype(self.dtype)
            if contents == "flags":
                return rng.random(shape) < 0.5
            if contents == "children":
                return rng.integers(-1, np.arange(shape[0])[:, None], shape)
            return rng.integers(contents.start, contents.stop, shape)

        return [
            {name: [example(i, *x) for i in range(self.examples)] for name, x in columns.items()}
            for columns in (self.inputs, self.targets)
        ]


def _as_result(w, x):
    """A result has at most one ragged axis, and has it first."""
    if len(x.ragged) > 1:
        x = w.let(f"gx.{w.choose('sum', 'max')}({x}, {w.choose(*x.ragged)})")
    if x.ragged and x.ragged[0] > 0:
        x = w.let(f"gx.transpose({x}, {x.ragged + x.fixed})")
    return x


def _objective(w, x):
    if x.ragged or not x.elements or w.one_in(2):
        return wave, Input((), "floats")
    if x.rank and x.shape[-1] > 1 and w.one_in(2):
        return "cross_entropy", Input(x.shape[:-1], range(x.shape[-1]))
    return w.choose("mse", "l1"), Input(x.shape, "floats")


def _options(w, call, examples):
    if call == "gradients":
        return {}
    # A minibatch that is larger than the data gets the schedule of a large one, and runs quickly.
    options = {"minibatch_size": w.choose(examples, 1, 2, 3, 8, 70, 1100, 16384)}
    if w.has_small_bodies:
        options["minibatch_size"] = w.choose(1, examples)
    if examples > 20 and options["minibatch_size"] < 8:
        options["minibatch_size"] = examples // 2 + 1
    if call == "learn":
        options["optimizer"] = w.choose(*OPTIMIZERS)
        options["max_grad_norm"] = w.choose(None, None, 0.3)
        options["epochs"] = 1 if 2 * options["minibatch_size"] < examples else 2
        options["optimizations_per_minibatch"] = 1 + w.one_in(6)
        options["shuffle"] = w.one_in(4)
        options["retain"] = {"losses": "optimization_step", "outputs": w.choose(None, "run")}
    return options


@st.composite
def cases(draw, nested=False, small_loops=False):
    """If `nested`, each is small, and has loops and branches inside one another.

    With `small_loops`, each has a loop of the kind that LLVM mode keeps in registers.
    """

    def choose(*options):
        return options[draw(st.integers(0, len(options) - 1))]

    call, dtype = (
        choose("run", "run", "gradients", "gradients", "learn"),
        choose("float64", "float32"),
    )
    examples = choose(*(3, 2, 1, 4, 5, 7, 9) * 4, 17, 33, 70, 300)
    widths = choose(*[WIDTHS[:5], WIDTHS[:8], WIDTHS] * 5, WIDE)
    if nested:
        examples, widths = min(examples, 5), WIDTHS[:8]
    if small_loops:
        examples, widths = choose(2, 1, 1, 3, 3, 70), choose((2, 3, 1), (2, 1, 4, 5), (8,), (4,))
    w = Writer(
        draw, dtype, widths, most_elements=(300_000 if widths is WIDE else 60_000) // examples
    )
    w.least_depth = choose(2, 2, 3) if nested else 0
    w.has_small_bodies = small_loops
    if call != "run":
        w.traits.add("finite")
    targets, losses = {}, {}

    def finish(w, x):
        x, name = _as_result(w, x if call == "run" else as_float(w, x)), w.name("y")
        w.write(f'net.node("{name}", {x})')
        if call != "run":
            losses[name], targets[name] = _objective(w, x)

    results = write_program(w)
    for x in results:
        w.attempt(lambda w, x=x: finish(w, x))
    source = w.source()
    options, traits = _options(w, call, examples), frozenset(w.traits - {"finite"})
    seed, instruction_set = w.below(256), w.below(4)
    if targets and seed % 5 == 4:
        options["minimize"] = {min(targets): -0.01}
    if targets and seed % 11 > 7:
        options["reduction"] = "rows"
        losses = {name: WITH_OPTIONS.get(loss, loss) for name, loss in losses.items()}
    if call == "learn" and seed % 13 > 8:
        options |= {"optimizer": WRITTEN[seed % 13 - 9], "metrics": {"size": size}}
    if call == "learn" and seed % 7 > 4:  # no weight may grow
        bounded = r"\1first := \2, bounds=(-abs(first), abs(first))"
        source = re.sub(r'(net\.parameter\("\w+", )(weights\(.*?\))', bounded, source)
    return Case(
        source,
        dtype,
        call,
        options,
        examples,
        seed,
        w.inputs,
        targets,
        losses,
        traits,
        instruction_set,
    )
