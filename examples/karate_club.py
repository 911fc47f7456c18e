"""A graph convolution that predicts how a karate club split, from who met whom outside it.

Only the sides of the two leaders are given. The data is Zachary's (1977), and comes with networkx.
"""

from functools import partial

import networkx as nx
import numpy as np

import graphc as gx

UNKNOWN = -1


def build(members, width=16):
    net = gx.Composition()
    ids = net.input("ids", ("vertex",), "int64")
    edges = net.input("edges", ("edge", 2), "int64")
    source, target, size = edges[:, 0], edges[:, 1], ids.shape[0]
    degree = gx.segment_sum(gx.ones(target.shape), target, size)
    share = 1 / gx.sqrt(degree[source] * degree[target])

    def convolve(h):
        return gx.segment_sum(h[source] * share[:, None], target, size)

    layers = gx.nn.Sequential(
        gx.nn.Embedding.from_pretrained(np.eye(members)),
        gx.nn.Linear(members, width),
        convolve,
        gx.tanh,
        gx.nn.Linear(width, 2),
        convolve,
    )
    net.node("side", net.add("gcn", layers)(ids))
    return net


def main(mode="llvm"):
    club = nx.karate_club_graph()
    sides = np.array([club.nodes[member]["club"] == "Officer" for member in club], int)
    ids, pairs = np.arange(len(club)), np.array(club.edges)
    edges = np.concatenate([pairs, pairs[:, ::-1], np.stack([ids, ids], axis=1)])
    is_leader = np.isin(ids, [0, 33])

    net = build(len(club))
    net.learn(
        {"ids": [ids], "edges": [edges]},  # one example: the whole graph
        [np.where(is_leader, sides, UNKNOWN)],
        loss=partial(gx.nn.losses.cross_entropy, ignore_index=UNKNOWN),
        optimizer=gx.Adam(0.01),
        epochs=200,
        execution_mode=mode,
    )
    scores = net.run_one({"ids": ids, "edges": edges}, execution_mode=mode)["side"]
    is_right = (scores.argmax(axis=1) == sides)[~is_leader]
    print(f"the sides of {is_right.sum()} of the other {len(is_right)} members are predicted right")
    return is_right.mean()


if __name__ == "__main__":
    main()
