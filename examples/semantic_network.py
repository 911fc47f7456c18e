"""Rumelhart's semantic network, with its hidden representations read through `select`.

It learns what eight living things are, can do and have. No input says which things are alike, but
their representations come to.
"""

import numpy as np

import graphc as gx

RELATIONS = ("isa", "is", "can", "has")
FACTS = {
    "pine": ("pine tree plant", "living big green", "grow", "roots bark branches"),
    "oak": ("oak tree plant", "living big", "grow", "roots bark branches leaves"),
    "rose": ("rose flower plant", "living pretty red", "grow", "roots petals leaves"),
    "daisy": ("daisy flower plant", "living pretty yellow", "grow", "roots petals leaves"),
    "robin": ("robin bird animal", "living red", "grow move fly", "skin wings feathers"),
    "canary": ("canary bird animal", "living yellow", "grow move fly sing", "skin wings feathers"),
    "sunfish": ("sunfish fish animal", "living yellow", "grow move swim", "skin scales gills"),
    "salmon": ("salmon fish animal", "living red", "grow move swim", "skin scales gills"),
}
ITEMS = list(FACTS)
ATTRIBUTES = sorted({word for facts in FACTS.values() for fact in facts for word in fact.split()})


def build(seed=0):
    net = gx.Composition(seed=seed)
    item, relation = net.input("item", len(ITEMS)), net.input("relation", len(RELATIONS))

    def layer(name, x, size):
        return net.node(name, gx.sigmoid(net.add(f"to_{name}", gx.nn.Linear(x.shape[0], size))(x)))

    representation = layer("representation", item, 8)
    hidden = layer("hidden", gx.concat([representation, relation]), 15)
    layer("attributes", hidden, len(ATTRIBUTES))
    return net


def make_data():
    items = np.eye(len(ITEMS)).repeat(len(RELATIONS), axis=0)
    relations = np.tile(np.eye(len(RELATIONS)), (len(ITEMS), 1))
    attributes = [np.isin(ATTRIBUTES, fact.split()) for facts in FACTS.values() for fact in facts]
    return {"item": items, "relation": relations}, attributes


def main(mode="llvm"):
    net = build()
    history = net.learn(
        *make_data(),
        loss="binary_cross_entropy",
        optimizer=gx.Adam(0.01),
        epochs=500,
        shuffle=True,
        execution_mode=mode,
    )
    print(f"loss {history.epoch_losses[0]:.3f} at first, {history.epoch_losses[-1]:.4f} at last")

    encoder = net.select(outputs="representation")  # it needs no relation
    vectors = encoder.run(np.eye(len(ITEMS)), execution_mode=mode)["representation"]
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=-1)
    nearest = {item: ITEMS[row.argsort()[1]] for item, row in zip(ITEMS, distances, strict=True)}
    for item, neighbour in nearest.items():
        print(f"{item:8} is most like {neighbour}")

    decoder = net.select(inputs=["representation", "relation"])  # inject a thing it never saw
    bird = vectors[[ITEMS.index("robin"), ITEMS.index("canary")]].mean(axis=0)
    question = {"representation": bird, "relation": np.equal(RELATIONS, "can")}
    answer = decoder.run_one(question, execution_mode=mode)["attributes"]
    print(
        "something between a robin and a canary can", ", ".join(np.array(ATTRIBUTES)[answer > 0.9])
    )
    return nearest


if __name__ == "__main__":
    main()
