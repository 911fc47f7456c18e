"""A hundred seeds of the semantic network in one call, and a plot of their curves.

Run it as `python -m examples.many_seeds`.
"""

import numpy as np

import graphc as gx
from examples.semantic_network import ITEMS, build, make_data


def main(mode="llvm", seeds=100, figure="many_seeds.png"):
    population = gx.Population([build(seed) for seed in range(seeds)])
    inputs, targets = make_data()
    histories = population.learn(
        inputs,
        targets,
        loss="binary_cross_entropy",
        optimizer=gx.Adam(0.01),
        epochs=500,
        shuffle=True,
        execution_mode=mode,
    )
    ax = histories.plot()
    ax.set(yscale="log", title=f"{seeds} seeds of the semantic network")
    ax.figure.savefig(figure)
    low, median, high = np.percentile(histories.epoch_losses[:, -1], (5, 50, 95))
    print(f"last loss: median {median:.1e}, and {low:.1e} to {high:.1e} in nine seeds of ten")

    items = {"item": np.eye(len(ITEMS))}
    vectors = population.run(items, outputs="representation", execution_mode=mode)["representation"]
    distances = np.linalg.norm(vectors[:, :, None] - vectors[:, None], axis=-1)
    nearest = distances.argsort()[..., 1]
    share = np.mean(nearest // 4 == np.arange(len(ITEMS)) // 4)  # four plants, then four animals
    print(f"an item's nearest neighbour is of its own kingdom in {share:.1%} of cases")
    return share


if __name__ == "__main__":
    main()
