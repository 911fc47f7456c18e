"""Random programs whose parts coincide: carries that are swapped, repeated, constant or unchanged.

Equal values are one node, which a pass may not expect. `cases` nearly always draws distinct ones.
"""

import random
import sys

import numpy as np

import graphc as gx

WIDTH, LENGTHS, OUTPUTS = 3, (3, 0, 1, 4), ("y0", "y1", "y2")
DEEPEST = 2


class Composer:
    """Every value is a vector of one width, so any can stand for any other."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        net = self.net = gx.Composition(dtype="float64")
        self.x, self.xs = net.input("x", WIDTH), net.input("xs", ("t", WIDTH))
        self.children = net.input("children", ("t", 2), dtype="int64")
        self.linear = net.add("linear", gx.nn.Linear(WIDTH, WIDTH))
        states = [net.state(f"s{i}", np.full(WIDTH, i / 3)) for i in range(self.choose(0, 0, 2))]
        bias = self.linear.bias
        values = [gx.zeros(WIDTH), gx.ones(WIDTH), bias, self.x, *states, self.x * bias]
        values = self.extended(values + self.region(values, 0), 0)
        for name, value in zip(OUTPUTS, self.pick(values, 3), strict=True):
            net.node(name, value)
        net.node("spare", net.parameter("gain", 1.0) * self.x)  # so that something can learn
        if states:
            net.update(tuple(states), lambda old, x: self.body([x, *old], 1, 2), values[-1])

    def choose(self, *options):
        return self.random.choice(options)

    def pick(self, values, count):
        return tuple(self.random.choices(values[-self.choose(2, 3, 5, 9) :], k=count))

    def body(self, values, depth, count):
        return self.pick(self.extended(values, depth), count)

    def extended(self, values, depth):
        for _ in range(self.choose(0, 1, 2)):
            a, b = self.random.choices(values, k=2)
            if depth < DEEPEST and self.choose(False, True):
                values = values + self.region(values, depth)
            else:
                new = gx.tanh(a + b), gx.tanh(self.linear(a)), a * b / 2, gx.maximum(a, b), a + a
                values = [*values, self.choose(*new)]
        return values

    def region(self, values, depth):
        count, outside = self.choose(1, 2, 2, 3), self.pick(values, 2)

        def body(*inside, count=count):
            return self.body([*outside, *inside], depth + 1, count)

        write = self.choose(self.scan, self.while_loop, self.cond, self.fold)
        return list(write(body, self.pick(values, count)))

    def scan(self, body, starts):
        def step(carries, row):
            *news, first, second = body(row, *carries, count=len(starts) + 2)
            return tuple(news), (first, second)

        lasts, ys = gx.scan(step, starts, self.xs, reverse=self.choose(False, True))
        return [*lasts, gx.sum(ys[0], 0), gx.sum(gx.sin(ys[1]), 0)][:: self.choose(1, -1)]

    def while_loop(self, body, starts):
        def is_going(carries):
            return gx.sin(5 * gx.sum(carries[0])) < 0.7

        return gx.while_loop(is_going, lambda carries: body(*carries), starts, max_steps=3)[0]

    def cond(self, body, starts):
        return gx.cond(gx.sum(self.x) > 0, body, body)

    def fold(self, body, starts):
        def step(row, stacks):
            return body(row, *(gx.mean(stack, 0) for stack in stacks), stacks[0][0])

        return [gx.sum(states, 0) for states in gx.fold(step, self.xs, self.children, starts)]


def _learned(seed, mode):
    rng, composer = np.random.default_rng(seed), Composer(seed)
    inputs = {
        "x": rng.normal(size=(len(LENGTHS), WIDTH)),
        "xs": [rng.normal(size=(n, WIDTH)) for n in LENGTHS],
        "children": [rng.integers(-1, np.arange(n)[:, None], (n, 2)) for n in LENGTHS],
    }
    history = composer.net.learn(
        inputs,
        {name: rng.normal(size=(len(LENGTHS), WIDTH)) for name in (*OUTPUTS, "spare")},
        optimizer=gx.SGD(0.01),
        max_grad_norm=10,
        minibatch_size=composer.choose(1, 2, 4),
        retain={"outputs": "run"},
        execution_mode=mode,
    )
    return {"losses": history.losses, **composer.net.state_dict(), **history.outputs}


def check(seed):
    expected = _learned(seed, "numpy")
    for mode in ("llvm", "torch-eager"):
        for name, found in _learned(seed, mode).items():
            where = f"{name} of program {seed} in {mode} mode"
            np.testing.assert_allclose(found, expected[name], 1e-9, 1e-11, err_msg=where)


if __name__ == "__main__":
    for number in range(int(sys.argv[1])):
        check(number)
