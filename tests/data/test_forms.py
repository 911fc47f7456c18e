"""Data as people hold it gives the result of a clean array; the rest is refused with its cause."""

import collections
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import graphc as gx
from graphc.coercion import as_array
from tests.models import close, identical, mlp

X = np.random.default_rng(0).integers(0, 2, (6, 3)).astype(np.float32)
LABELS = np.array([0, 1, 1, 0, 1, 0])
START = mlp("float32").state_dict()


def read_only(x, path):
    x = x.copy()
    x.flags.writeable = False
    return x


def memory_map(x, path):
    np.save(path, x)
    return np.load(path, mmap_mode="r")


def object_rows(x, path):
    rows = np.empty(len(x), object)
    rows[:] = list(x)
    return rows


def misaligned(x, path):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def table(x, dtype=None):
    return (pd.DataFrame if x.ndim == 2 else pd.Series)(x, index=range(len(x), 0, -1), dtype=dtype)


FORMS = {
    "fortran": lambda x, path: np.asfortranarray(x),
    "strided": lambda x, path: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x, path: x[::-1].copy()[::-1],
    "big-endian": lambda x, path: x.astype(x.dtype.newbyteorder(">")),
    "bool": lambda x, path: x.astype(bool),
    "uint8": lambda x, path: x.astype(np.uint8),
    "uint64": lambda x, path: x.astype(np.uint64),
    "float16": lambda x, path: x.astype(np.float16),
    "float64": lambda x, path: x.astype(np.float64),
    "lists": lambda x, path: x.tolist(),
    "objects": lambda x, path: x.astype(object),
    "tensor": lambda x, path: torch.tensor(x),
    "tensor with grad": lambda x, path: torch.tensor(x).float().requires_grad_(),
    "list of tensors": lambda x, path: list(torch.tensor(x).float().requires_grad_()),
    "bfloat16": lambda x, path: torch.tensor(x).bfloat16(),
    "pandas": lambda x, path: table(x),
    "nullable pandas": lambda x, path: table(x, "Int64"),
    "read-only": read_only,
    "memory map": memory_map,
    "object rows": object_rows,
    "misaligned": misaligned,
}


@pytest.fixture(scope="module")
def net():
    return mlp("float32")


def everything(net, x, labels, mode):
    net.load_state_dict(START)
    net._model.epochs = 0
    for shuffle in (False, True):
        options = {"loss": "cross_entropy", "minibatch_size": 4, "shuffle": shuffle}
        options |= {"validation": (x, labels), "execution_mode": mode}
        history = net.learn(x, labels, optimizer=gx.SGD(0.5), **options)
    _, gradients = net.gradients(x, labels, loss="cross_entropy", execution_mode=mode)
    found = {"validation": history.validation_losses, "gradient": gradients["fc1.weight"]}
    return net.state_dict() | net.run(x, execution_mode=mode) | found


@pytest.mark.parametrize("form", FORMS)
def test_awkward_forms(net, mode, form, tmp_path):
    held = FORMS[form](X.copy(), tmp_path / "x.npy"), FORMS[form](LABELS.copy(), tmp_path / "y.npy")
    identical(everything(net, *held, mode), everything(net, X, LABELS, mode))
    np.testing.assert_equal([as_array(data, form) for data in held], [X, LABELS])


def test_broadcast_rows(net, mode):
    x = np.broadcast_to(X[1], X.shape)
    identical(everything(net, x, LABELS, mode), everything(net, x.copy(), LABELS, mode))


def test_data_may_change_between_calls(net, mode):
    x = X.copy()
    before = net.run(x, execution_mode=mode)["y"]
    x[:] = X[::-1]
    np.testing.assert_allclose(net.run(x, execution_mode=mode)["y"], before[::-1], rtol=1e-5)


def test_a_data_loader(net, mode):
    pairs = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(LABELS))

    def weights(*data, **options):
        net.load_state_dict(START)
        options |= {"loss": "cross_entropy", "epochs": 2, "execution_mode": mode}
        net.learn(*data, optimizer=gx.SGD(0.5), **options)
        return net.state_dict()

    identical(weights(torch.utils.data.DataLoader(pairs, 4)), weights(X, LABELS, minibatch_size=4))


def test_converting_takes_a_bounded_work_area(mode):
    net = gx.Composition()
    net.node("total", gx.sum(net.input("x", 1000)))
    x = np.ones((30_000, 1000), np.uint8)
    net.run(x[:2], execution_mode=mode)
    tracemalloc.start()
    totals = net.run(x, execution_mode=mode)["total"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (totals == 1000).all()
    assert peak < x.size * 4 / 5


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (X[:, :2], LABELS, r"input 'x' has shape \(6, 2\).*\(6, 3\)"),
        (X[0], LABELS, r"input 'x' has shape \(3,\)"),
        (1.0, LABELS, "one number"),
        (X, LABELS[:5], "target 'y' has 5 examples, but input 'x' has 6"),
        ({"z": X}, LABELS, "unknown input 'z'"),
        ({}, LABELS, "input 'x' is missing"),
        (X, {"why": LABELS}, "unknown target 'why'"),
        (X, {}, "no targets"),
        (X, None, "needs `targets`"),
        (X[:0], LABELS[:0], "no examples"),
        (X, [0, 1, 1, 0, 2, 0], "example 4.*label.*target 'y' holds 2.*0 to 1"),
        (X, [0, 1, 1, 0, 1, -1], "example 5"),
        (X, [0, 1, 0.5, 0, 1, 0], "whole numbers within int64, but example 2 has 0.5"),
        (X, [0, np.nan, 1, 0, 1, 0], "example 1 has nan"),
        (X, LABELS[:, None], r"\(6, 1\)"),
        (X, list("abcdef"), "real numbers"),
        (X * 1j, LABELS, "real numbers, not complex"),
        ([[1, 2, 3], [1, None, 3]], [0, 0], "item 1 of item 1 of input 'x'.*NoneType"),
        ([[1, 2, 3], [1, 2]], [0, 0], r"example 1 of input 'x' has shape \(2,\)"),
        (np.ma.masked_equal(X, 1), LABELS, "masked"),
        ([X[0], np.ma.array(X[1], mask=[0, 1, 0])], [0, 0], "item 1 of input 'x' has masked"),
        ([[1, 2, 3], [1, np.ma.masked, 3]], [0, 0], "item 1 of item 1 .* masked"),
        (collections.deque([X[0], X[1, :2]]), [0, 0], r"example 1 of input 'x' has shape \(2,\)"),
        ([[1, 10**30, 3]], [0], "64 bits cannot hold"),
        (torch.ones(6, 3, device="meta"), LABELS, "meta device"),
        (pd.DataFrame([[1, pd.NA, 3]], dtype="Int64"), [0], "NAType"),
    ],
)
def test_bad_data_changes_nothing(x, labels, message):
    net = mlp("float32")
    with pytest.raises(gx.InputError, match=message):
        net.learn(x, labels, loss="cross_entropy", optimizer=gx.Adam())
    identical(net.state_dict(), START)
    assert isinstance(net.optimizer, gx.SGD) and net._model.epochs == 0


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_is_refused_with_its_remedy(net, kind):
    with pytest.raises(gx.InputError, match=r"input 'x' is a sparse matrix.*toarray"):
        net.run(kind(X))


@pytest.mark.filterwarnings("ignore:.*quantized.*")
def test_a_quantized_tensor_is_refused(net):
    x = torch.quantize_per_tensor(torch.tensor(X), 0.5, 0, torch.qint8)
    with pytest.raises(gx.InputError, match=r"input 'x' must hold real numbers, not torch\.qint8"):
        net.run(x)


def test_a_nested_tensor_must_fit_a_fixed_shape(net):
    def nested(*rows):
        return torch.nested.nested_tensor(list(map(torch.tensor, rows)), layout=torch.jagged)

    identical(net.run(nested(*X)), net.run(X))
    with pytest.raises(gx.InputError, match=r"example 1 of input 'x' has shape \(2,\)"):
        net.run(nested(X[0], X[1, :2]))


ROWS = [np.arange(4.0).reshape(2, 2), np.zeros((0, 2)), np.ones((1, 2))]


def summed():
    net = gx.Composition(dtype="float64")
    net.node("total", gx.sum(net.input("x", ("time", 2)), axis=0))
    return net


@pytest.mark.parametrize(
    "form",
    [
        lambda: ROWS,
        lambda: [row.tolist() for row in ROWS],
        lambda: [torch.tensor(row, requires_grad=True) for row in ROWS],
        lambda: torch.nested.nested_tensor([torch.tensor(x) for x in ROWS], layout=torch.jagged),
        lambda: object_rows(ROWS, None),
        lambda: pd.Series(ROWS, index=[5, 3, 1]),
        lambda: gx.Ragged(np.asfortranarray(np.concatenate(ROWS)), np.uint8([0, 2, 2, 3])),
    ],
)
def test_forms_of_ragged_data(mode, form):
    close(summed().run(form(), execution_mode=mode)["total"], [[2, 4], [0, 0], [1, 1]])


def test_equal_and_empty_lengths(mode):
    net = summed()
    close(net.run(np.ones((2, 3, 2)), execution_mode=mode)["total"], np.full((2, 2), 3))
    close(net.run([[], []], execution_mode=mode)["total"], np.zeros((2, 2)))
    close(net.run([], execution_mode=mode)["total"], np.zeros((0, 2)))


def test_lengths_on_a_shared_axis_must_agree(mode):
    net = gx.Composition()
    a, b = (net.input(name, ("time",)) for name in "ab")
    net.node("sum", a + b)
    net.node("dot", a @ b)
    results = net.run({"a": [[1, 2], [3]], "b": [[4, 5], [6]]}, execution_mode=mode)
    assert [row.tolist() for row in results["sum"]] == [[5, 7], [9]]
    assert results["dot"].tolist() == [14, 18]
    with pytest.raises(
        gx.InputError, match=r"example 0 has 1 rows in input 'b' but 2 in input 'a'"
    ):
        net.run({"a": [[1, 2], [3]], "b": [[4], [5, 6]]}, execution_mode=mode)


def test_results_and_targets_on_a_derived_length(mode):
    net = gx.Composition(dtype="float64")
    x = net.input("x", ("time",))
    net.node("rise", (x[1:] - x[:-1]) * net.parameter("w", 1.0))
    rows = [[1, 3, 7], [], [2], [5, 4]]
    rises = net.run(rows, minibatch_size=3, execution_mode=mode)["rise"]
    assert [row.tolist() for row in rises] == [[2, 4], [], [], [-1]]
    assert net.gradients(rows, [[2, 2], [], [], [1]], execution_mode=mode)[0] == (2 + 4) / 4
    with pytest.raises(gx.InputError, match="example 0 has 3 rows in target 'rise' but 2"):
        net.gradients(rows, rows, execution_mode=mode)
