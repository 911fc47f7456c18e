"""A character-level transformer that reads Python's language reference, and then writes some more.

Each paragraph is one example, at its own length: nothing is padded, and no mask is built.
"""

import re
from pydoc_data.topics import topics

import numpy as np

import graphc as gx

CONTEXT = 128
TEXT = "\n\n".join(topics.values()).encode("ascii", "ignore").decode()
END = ord("\n")


def paragraphs():
    """As codes, with `END` on either side."""
    found = sorted({" ".join(part.split()) for part in TEXT.split("\n\n")})
    prose = (x for x in found if re.match(r"[A-Z][a-z]* [a-z]", x))
    return [np.array(list(f"\n{x}\n"[: CONTEXT + 1].encode())) for x in prose]


def build(width=64, layers=2):
    net = gx.Composition()
    codes = net.input("codes", ("time",), "int64")
    x = net.add("letter", gx.nn.Embedding(128, width))(codes)
    x += net.add("place", gx.nn.Embedding(CONTEXT, width))(gx.arange(gx.length(codes)))
    for i in range(layers):
        block = gx.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, norm_first=True)
        x = net.add(f"block{i}", block)(x, is_causal=True)
    head = gx.nn.Sequential(gx.nn.LayerNorm(width), gx.nn.Linear(width, 128))
    logits = net.node("logits", net.add("head", head)(x))
    net.node("drawn", gx.random.categorical(logits[-1] / 0.6))
    return net


def sample(net, prompt, mode):
    codes = list(f"\n{prompt}".encode())
    while len(codes) < CONTEXT and codes[-1] != END:
        codes.append(int(net.run_one(codes, outputs=["drawn"], execution_mode=mode)["drawn"]))
    return bytes(codes).decode().strip()


def main(mode="llvm", epochs=20):
    rows = paragraphs()
    data = [x[:-1] for x in rows], [x[1:] for x in rows]
    held_out = [[x for i, x in enumerate(xs) if i % 10 == 0] for xs in data]
    inputs, targets = ([x for i, x in enumerate(xs) if i % 10] for xs in data)

    net, steps = build(), epochs * len(inputs) // 16
    rate = gx.schedules.warmup(1 + steps // 20, gx.schedules.cosine(0.01, steps))
    history = net.learn(
        inputs,
        {"logits": targets},
        loss="cross_entropy",
        reduction="rows",
        optimizer=gx.AdamW(rate, weight_decay=0.1),
        epochs=epochs,
        minibatch_size=16,
        shuffle=True,
        validation=(held_out[0], {"logits": held_out[1]}),
        execution_mode=mode,
    )
    bits = history.validation_losses[-1] / np.log(2)
    print(f"{bits:.2f} bits for each character of unseen paragraphs")
    samples = [sample(net, prompt, mode) for prompt in ("The ", "A class ", "If the ")]
    print(*samples, sep="\n")
    return bits, samples


if __name__ == "__main__":
    main()
