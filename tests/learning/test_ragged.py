import pickle

import numpy as np
import pytest
import torch

import graphc as gx


def lists(ragged):
    return [row.tolist() for row in ragged.to_list()]


def test_conversions():
    ragged = gx.Ragged.from_list([[1, 2], [], [4]])
    assert ragged.values.dtype == np.int64
    assert (ragged.offsets.tolist(), ragged.lengths.tolist()) == ([0, 2, 2, 3], [2, 0, 1])
    assert ragged.to_padded().tolist() == [[1, 2], [0, 0], [4, 0]]
    assert ragged.to_padded(fill=0.5).tolist() == [[1, 2], [0.5, 0.5], [4, 0.5]]
    assert lists(gx.Ragged.from_padded([[1, 2], [9, 9], [4, 9]], [2, 0, 1])) == [[1, 2], [], [4]]
    assert lists(pickle.loads(pickle.dumps(ragged))) == [[1, 2], [], [4]]
    assert gx.Ragged.from_list([]).to_padded().shape == (0, 0)
    assert gx.Ragged(np.uint8([7]), [0, 0, 1]).to_padded(-1).tolist() == [[-1], [7]]


def test_indexing():
    ragged = gx.Ragged([1, 2, 4], [0, 2, 2, 3])
    assert (len(ragged), ragged[0].tolist(), ragged[np.int64(-1)].tolist()) == (3, [1, 2], [4])
    assert lists(ragged[1:]) == [[], [4]]
    assert lists(ragged[::-1]) == lists(ragged[[2, 1, 0]]) == [[4], [], [1, 2]]
    assert lists(ragged[ragged.lengths > 0]) == [[1, 2], [4]]
    with pytest.raises(IndexError):
        ragged[3]


def test_indexing_by_a_tensor():
    ragged = gx.Ragged([1, 2, 4], [0, 2, 2, 3])
    assert ragged[torch.tensor(-1)].tolist() == [4]
    assert lists(ragged[torch.tensor([0])]) == [[1, 2]]  # torch would take it for a number
    assert lists(ragged[torch.tensor([2, 1, 0])]) == [[4], [], [1, 2]]
    assert lists(ragged[torch.tensor([True, False, True])]) == [[1, 2], [4]]


def test_checked_offsets_cannot_be_changed():
    offsets = np.array([0, 1])
    ragged = gx.Ragged([1.0], offsets)
    offsets[1] = 99
    assert ragged.offsets.tolist() == [0, 1] and not ragged.offsets.flags.writeable


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gx.Ragged([1, 2, 3], [0]), "example 0"),
        (lambda: gx.Ragged([1, 2, 3], [0, 5]), "example 0"),
        (lambda: gx.Ragged([1, 2, 3], [0, 2, 1, 3]), "example 1"),
        (lambda: gx.Ragged([1, 2, 3], [0, 1, 2]), "example 1"),
        (lambda: gx.Ragged([1, 2, 3], [1, 3]), "example 0"),
        (lambda: gx.Ragged([1, 2, 3], []), "no offsets"),
        (lambda: gx.Ragged([1, 2, 3], [0, 1.5, 3]), "whole numbers"),
        (lambda: gx.Ragged.from_list([np.ones((1, 2)), np.ones((1, 3))]), "example 1"),
        (lambda: gx.Ragged.from_list([[1], 2]), "example 1"),
        (lambda: gx.Ragged.from_list(None), "a list of arrays"),
        (lambda: gx.Ragged.from_padded(np.ones((2, 3)), [1, 4]), "example 1"),
        (lambda: gx.Ragged.from_padded(np.ones((2, 3)), [1]), r"\(2, 3\)"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(gx.InputError, match=message):
        make()
