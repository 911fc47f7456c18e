"""A bidirectional RNN that tags sequences of different lengths, with no padding or packing.

A word's tag says whether it is larger than the word before it, and than the word after it.
"""

import numpy as np

import graphc as gx

WORDS, TAGS = 10, 4


def build(hidden=32, dtype="float32"):
    net = gx.Composition(dtype=dtype)
    words = net.input("words", ("time",), dtype="int64")
    vectors = net.node("vectors", net.add("embed", gx.nn.Embedding(WORDS, 8))(words))

    def read(name, reverse):
        cell = net.add(f"{name}_cell", gx.nn.RNNCell(8, hidden))

        def advance(state, vector):
            state = cell(vector, state)
            return state, state

        _, states = gx.scan(advance, gx.zeros(hidden), vectors, reverse=reverse)
        return net.node(name, states)

    both = gx.concat([read("forward", reverse=False), read("backward", reverse=True)], axis=1)
    net.node("tags", net.add("out", gx.nn.Linear(2 * hidden, TAGS))(both))
    return net


def make_data(count, seed):
    rng = np.random.default_rng(seed)
    sentences = [rng.integers(WORDS, size=length) for length in rng.integers(1, 30, count)]
    tags = [(x > np.append(0, x[:-1])) + 2 * (x > np.append(x[1:], 0)) for x in sentences]
    return sentences, tags


def main(mode="llvm"):
    net = build()
    net.learn(
        *make_data(2000, seed=0),
        loss="cross_entropy",
        optimizer=gx.Adam(0.01),
        epochs=5,
        minibatch_size=32,
        execution_mode=mode,
    )
    sentences, tags = make_data(500, seed=1)
    scores = net.run(sentences, execution_mode=mode)["tags"]  # a gx.Ragged: all the rows, flat
    accuracy = np.mean(scores.values.argmax(axis=1) == np.concatenate(tags))
    print(f"{accuracy:.1%} of {len(scores.values)} unseen words tagged right")
    return accuracy


if __name__ == "__main__":
    main()
