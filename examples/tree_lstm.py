"""A child-sum Tree-LSTM that learns to evaluate Boolean formulas of different shapes.

A tree is a list of nodes, children first, and a table of each node's children, filled up with -1.
"""

import numpy as np

import graphc as gx

FALSE, TRUE, NOT, AND, OR = SYMBOLS = range(5)


class TreeLSTMCell(gx.nn.Layer):
    def __init__(self, size):
        self.size = size

    def build(self):
        size = self.size
        self.from_input = self.add("from_input", gx.nn.Linear(size, 4 * size))
        self.from_children = self.add("from_children", gx.nn.Linear(size, 3 * size, bias=False))
        self.from_child = self.add("from_child", gx.nn.Linear(size, size, bias=False))

    def forward(self, x, children):
        h, c = children  # each [children, size]
        own = gx.reshape(self.from_input(x), (4, self.size))
        gates = own[:3] + gx.reshape(self.from_children(gx.sum(h, axis=0)), (3, self.size))
        kept = gx.sigmoid(own[3] + self.from_child(h)) * c
        c = gx.sigmoid(gates[0]) * gx.tanh(gates[1]) + gx.sum(kept, axis=0)
        return gx.sigmoid(gates[2]) * gx.tanh(c), c


def build(size=16, dtype="float32"):
    net = gx.Composition(dtype=dtype)
    symbols = net.input("symbols", ("node",), dtype="int64")
    children = net.input("children", ("node", 2), dtype="int64")
    embed = net.add("embed", gx.nn.Embedding(len(SYMBOLS), size))
    cell = net.add("cell", TreeLSTMCell(size))
    h, _ = gx.fold(cell, embed(symbols), children, empty=(gx.zeros(size), gx.zeros(size)))
    net.node("truth", net.add("out", gx.nn.Linear(size, 2))(h[-1]))  # the root comes last
    return net


def grow(symbols, children, depth, rng):
    """Append a random formula to a tree. Returns the row of its root, and its truth."""
    symbol = rng.choice([NOT, AND, OR] if depth and rng.random() < 0.8 else [FALSE, TRUE])
    arity = {NOT: 1, AND: 2, OR: 2}.get(symbol, 0)
    below = [grow(symbols, children, depth - 1, rng) for _ in range(arity)]
    truths = [truth for _, truth in below]
    symbols.append(symbol)
    children.append([row for row, _ in below] + [-1] * (2 - arity))
    truth = {NOT: not any(truths), AND: all(truths), OR: any(truths)}.get(symbol, symbol == TRUE)
    return len(symbols) - 1, int(truth)


def make_data(count, depth, seed):
    rng = np.random.default_rng(seed)
    symbols, children = [[] for _ in range(count)], [[] for _ in range(count)]
    truths = [grow(*tree, depth, rng)[1] for tree in zip(symbols, children, strict=True)]
    return {"symbols": symbols, "children": children}, truths


def main(mode="llvm"):
    net = build()
    net.learn(
        *make_data(1000, depth=3, seed=0),
        loss="cross_entropy",
        optimizer=gx.Adam(0.02),
        epochs=10,
        minibatch_size=32,
        execution_mode=mode,
    )
    trees, truths = make_data(300, depth=6, seed=1)
    accuracy = np.mean(net.run(trees, execution_mode=mode)["truth"].argmax(axis=1) == truths)
    print(f"{accuracy:.1%} right on formulas up to twice as deep as those it learned from")
    return accuracy


if __name__ == "__main__":
    main()
