"""A self-attention block over sentences of different lengths, with no padding or masks.

It learns to say of each word whether its partner (0 and 1, 2 and 3, ...) is in the sentence too.
"""

import numpy as np

import graphc as gx

WORDS = 10


class Block(gx.nn.Layer):
    """One head of attention, then a small network for each word. `[words, width]` in and out."""

    def __init__(self, width):
        self.width = width

    def build(self):
        def linear(name):
            return self.add(name, gx.nn.Linear(self.width, self.width))

        self.query, self.key, self.value = linear("query"), linear("key"), linear("value")
        self.up, self.down = linear("up"), linear("down")
        self.norm = self.add("norm", gx.nn.LayerNorm(self.width))

    def forward(self, x):
        scores = self.query(x) @ self.key(x).T / self.width**0.5  # [words, words]
        x = self.norm(x + gx.softmax(scores) @ self.value(x))
        return x + self.down(gx.gelu(self.up(x)))


def build(width=32, dtype="float32"):
    net = gx.Composition(dtype=dtype)
    words = net.input("words", ("word",), dtype="int64")
    embed = net.add("embed", gx.nn.Embedding(WORDS, width))
    block = net.add("block", Block(width))
    net.node("paired", net.add("out", gx.nn.Linear(width, 2))(block(embed(words))))
    return net


def make_data(count, seed):
    rng = np.random.default_rng(seed)
    sentences = [rng.integers(WORDS, size=length) for length in rng.integers(1, 15, count)]
    return sentences, [np.isin(words ^ 1, words).astype(int) for words in sentences]


def main(mode="llvm"):
    net = build()
    net.learn(
        *make_data(2000, seed=0),
        loss="cross_entropy",
        optimizer=gx.Adam(2e-3),
        epochs=10,
        minibatch_size=32,
        shuffle=True,
        execution_mode=mode,
    )
    sentences, paired = make_data(500, seed=1)
    scores = net.run(sentences, execution_mode=mode)["paired"].values
    accuracy = np.mean(scores.argmax(axis=1) == np.concatenate(paired))
    print(f"{accuracy:.1%} of {len(scores)} unseen words judged right")
    return accuracy


if __name__ == "__main__":
    main()
