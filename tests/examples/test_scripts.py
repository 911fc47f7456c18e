"""Each example runs, and learns what it says that it does."""

import gzip

import numpy as np
import pytest

from examples import (
    accumulators,
    attention,
    convolutional,
    digits,
    episodic_memory,
    fashion_mnist,
    semantic_network,
    tagger,
    tree_lstm,
    voxels,
)


@pytest.mark.parametrize("example", [tagger, attention, tree_lstm])
def test_models_of_ragged_data_generalize(example):
    assert example.main() > 0.9


def test_voxels():
    assert voxels.main(count=2000) < 0.1


def test_the_strongest_accumulator_wins_most_often():
    first, second, third = accumulators.main(trials=2000)
    assert first > second > third > 0


def test_digits():
    accuracy, difference = digits.main(modes=("llvm", "torch-eager"), epochs=8)
    assert accuracy > 0.93
    assert difference < 1e-9


def test_the_semantic_network_finds_the_kinds():
    kind = {item: facts[0].split()[1] for item, facts in semantic_network.FACTS.items()}
    for item, neighbour in semantic_network.main().items():
        assert item != neighbour
        assert kind[item] == kind[neighbour]


def test_strangers_are_named_only_with_memory():
    accuracies = episodic_memory.main()
    assert accuracies["without memory"] < 0.2
    assert accuracies["with memory"] > 0.9


@pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs dataset-fashion-mnist")
def test_fashion_mnist():
    assert fashion_mnist.main([]) >= 0.86


@pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs dataset-fashion-mnist")
def test_convolutional():
    assert convolutional.main() >= 0.9


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def test_idx_files_in_a_named_folder_gzipped_or_not(tmp_path):
    labels = np.arange(200, dtype=np.uint8) % 10
    images = np.zeros((200, 28, 28), np.uint8)
    images[np.arange(200), labels] = 255
    for name, array in {"images-idx3-ubyte": images, "labels-idx1-ubyte": labels}.items():
        (tmp_path / f"train-{name}").write_bytes(idx(array))
        (tmp_path / f"t10k-{name}.gz").write_bytes(gzip.compress(idx(array)))
    assert fashion_mnist.main([str(tmp_path), "--mode", "numpy"]) == 1


def test_missing_and_foreign_files_are_named(tmp_path):
    with pytest.raises(SystemExit, match="neither train-images-idx3-ubyte nor"):
        fashion_mnist.main([str(tmp_path)])
    (tmp_path / "train-images-idx3-ubyte").write_text("<html>")
    with pytest.raises(SystemExit, match="not an IDX file"):
        fashion_mnist.main([str(tmp_path)])
