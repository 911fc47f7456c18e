"""What the planner chooses for some typical steps, in one snapshot.

A difference is no fault, but should be meant, and timed. To accept it:

    python -m tests.llvm.plan.test_choices
"""

import re
from pathlib import Path
from unittest import mock

import graphc as gx
from graphc.llvm.plan.describe import describe
from tests.llvm.models import CPUS, attention, heads, perceptron, plan_of, pooled_sequences

SNAPSHOT = Path(__file__).with_name("choices.txt")
LAYERS = {
    (2, 10, 1): [1, 24],
    (2, 150, 150, 1): [1],
    (48, 64, 10): [2048],
    (784, 37, 10): [1, 24, 1000],
    (784, 53): [3, 128],
    (784, 256, 10): [32],
    (784, 1024, 1024): [256],
    (1024, 150): [32, 256],
}


def points():
    net = gx.Composition()
    x = net.add("fc", gx.nn.Linear(9, 64))(net.input("x", ("point", 9)))
    net.node("y", gx.max(gx.relu(x), axis=0))
    return net


def steps():
    for widths, sizes in LAYERS.items():
        for size in sizes:
            yield "-".join(map(str, widths)), perceptron(widths, activation=gx.relu), size
    yield "recurrence", pooled_sequences(8, 32), 16
    with mock.patch("graphc.passes.attention.written_out", lambda *_: None):
        yield "attention", attention(64), 8
    for size in 2, 100:
        yield "heads", heads((5,)), size
    for size in 32, 4096:
        yield "points", points(), size


def choices():
    """The kernels on weight matrices and on pairs, without the names of temporaries."""
    for name, net, size in steps():
        for cpu in "haswell", "skylake-avx512", "znver5":
            plan = plan_of(net, CPUS[cpu], loss="mse", minibatch_size=size)
            yield f"{name}, minibatch {size}, {cpu}, {plan.machine.lanes} lanes"
            for line in describe(plan).splitlines():
                loops, _, flow = line.partition(": ")
                weights = sorted(set(re.findall(r"\w+\.weight\w*", flow)))
                if weights or "~32, ~32" in loops:
                    yield f"  {loops}: {' '.join(weights)}".rstrip(": ")


def test_the_choices_are_those_of_the_snapshot():
    assert list(choices()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(choices()) + "\n")
