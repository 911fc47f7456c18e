"""Encode 12,000 voxels of 1 to 100 points each: a linear layer, batch norm, ReLU and a maximum.

Nothing is padded, so batch norm's statistics and the maximum see real points only. The encoder
learns to give each voxel's extent along 64 directions.
"""

import numpy as np

import graphc as gx

FEATURES, CHANNELS = 9, 64


def build(dtype="float32"):
    net = gx.Composition(dtype=dtype)
    points = net.input("points", ("point", FEATURES))
    fc = net.add("fc", gx.nn.Linear(FEATURES, CHANNELS))
    norm = net.add("norm", gx.nn.BatchNorm(CHANNELS))
    net.node("voxel", gx.max(gx.relu(norm(fc(points))), axis=0))
    return net


def make_data(count):
    rng = np.random.default_rng(0)
    offsets = np.append(0, np.cumsum(rng.integers(1, 101, count)))
    points = rng.standard_normal((offsets[-1], FEATURES), np.float32)
    directions = rng.standard_normal((FEATURES, CHANNELS), np.float32) / 3
    extents = np.maximum.reduceat(points @ directions, offsets[:-1]).clip(min=0)
    return gx.Ragged(points, offsets), extents


def main(mode="llvm", count=12_000):
    net = build()
    voxels, extents = make_data(count)
    history = net.learn(
        voxels, extents, optimizer=gx.Adam(0.02), epochs=5, minibatch_size=100, execution_mode=mode
    )
    error = np.mean((net.run(voxels, execution_mode=mode)["voxel"] - extents) ** 2)
    print(f"{len(voxels):,} voxels, {len(voxels.values):,} points")
    print(f"squared error {history.losses[0]:.3f} at first, {error:.3f} after learning")
    return error / history.losses[0]


if __name__ == "__main__":
    main()
