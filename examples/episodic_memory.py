"""Naming strangers: a task that weights cannot learn, and episodic memory can.

Each person is met a few times in one short spell, and looks a little different each time. The name
is told after the model has guessed it. Nobody comes back, so the model can only learn which
features tell people apart, and must look the name up in memory.
"""

import numpy as np

import graphc as gx

STABLE, FLEETING, NAMES = 8, 8, 10
PEOPLE, MEETINGS = 4, 4


def build(with_memory=True):
    net = gx.Composition()
    face, told = net.input("face", STABLE + FLEETING), net.input("told", NAMES)
    clue = net.node("key", net.add("encode", gx.nn.Linear(STABLE + FLEETING, NAMES))(face))
    if with_memory:
        fields = {"key": NAMES, "name": NAMES}
        memory = gx.nn.EpisodicMemory(PEOPLE * MEETINGS, fields, {"key": 1}, gain=10, decay=0.1)
        # It retrieves before it stores, so `told` cannot give this example's answer away.
        clue = net.node("recalled", net.add("memory", memory)(key=clue, name=told)["name"])
    net.node("name", net.add("decode", gx.nn.Linear(NAMES, NAMES))(clue))
    return net


def make_data(spells, seed):
    """The inputs, the names, and whether each person has been met before."""
    rng = np.random.default_rng(seed)
    spell = np.repeat(np.arange(PEOPLE), MEETINGS)
    who = np.concatenate([rng.permutation(spell) + PEOPLE * i for i in range(spells)])
    looks = rng.standard_normal((PEOPLE * spells, STABLE))[who]
    faces = np.hstack([looks, 2 * rng.standard_normal((len(who), FLEETING))])
    names = rng.integers(NAMES, size=PEOPLE * spells)[who]
    is_known = np.ones(len(who), bool)
    is_known[np.unique(who, return_index=True)[1]] = False
    return {"face": faces, "told": np.eye(NAMES)[names]}, names, is_known


def main(mode="llvm"):
    inputs, names, _ = make_data(1000, seed=0)
    strangers, answers, is_known = make_data(100, seed=1)
    accuracies = {}
    for label, net in {"without memory": build(False), "with memory": build()}.items():
        net.learn(inputs, names, loss="cross_entropy", optimizer=gx.Adam(2e-3), execution_mode=mode)
        net.reset_state()
        guesses = net.run(strangers, execution_mode=mode)["name"].argmax(axis=1)
        accuracies[label] = np.mean((guesses == answers)[is_known])
        print(f"{label}: {accuracies[label]:.0%} of people met before are named right")
    return accuracies


if __name__ == "__main__":
    main()
