"""An optimizer's multiply-adds are found however they are written."""

import numpy as np
import pytest

from graphc.ir.arrays import reduce
from graphc.ir.graph import walk
from graphc.ir.interpreter import InterpretedProgram
from graphc.ir.leaves import EXAMPLES, placeholder
from graphc.ir.program import Block, Fma, Gradient, Program
from graphc.passes import fuse_updates, prepare

WEIGHT, RATE = placeholder("variable", "w", "float64", (3,)), placeholder("step", "lr", "float64")
GRADIENT = Gradient()(reduce(WEIGHT * WEIGHT, "sum"), WEIGHT)
DESCENTS = [
    lambda w, lr, g: w - lr * g,
    lambda w, lr, g: w - g * lr,
    lambda w, lr, g: -lr * g + w,
    lambda w, lr, g: w + -(g * lr),
    lambda w, lr, g: w - 0.5 * g * (lr * lr),
    lambda w, lr, g: w - 0.25 * g,
]


def stepped(program):
    session = InterpretedProgram(prepare(program, differentiate=True)).start()
    session.write({"w": np.array([1.0, 2, 4])})
    session.run(Block(1, {EXAMPLES: np.array([0, 1])}, {}, {"lr": np.array([0.125])}), {})
    return session.read(["w"])["w"].tolist()


@pytest.mark.parametrize("formula", DESCENTS)
def test_plain_descent_has_one_form(formula):
    new = fuse_updates(Program({}, {WEIGHT: formula(WEIGHT, RATE, GRADIENT)})).updates[WEIGHT]
    assert (new.op, new.operands[0].shape, new.operands[1:]) == (Fma(), (), (GRADIENT, WEIGHT))


@pytest.mark.parametrize(
    "formula", [*DESCENTS, lambda w, lr, g: lr * g - w, lambda w, lr, g: 3 * g - lr * (g * g + w)]
)
def test_the_values_stay(formula):
    program = fuse_updates(Program({}, {WEIGHT: formula(WEIGHT, RATE, GRADIENT)}))
    assert stepped(program) == [formula(w, 0.125, 2 * w) for w in (1, 2, 4)]


def test_the_update_of_a_state_keeps_its_rounding():
    program = fuse_updates(Program({}, {WEIGHT: WEIGHT - RATE * WEIGHT}))
    assert Fma() not in [node.op for node in walk(program.roots)]
