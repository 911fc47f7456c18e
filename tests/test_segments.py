"""Segment ops and `x.at`, and what all ops that go by index must do in loops, files and lanes."""

import numpy as np
import pytest
import torch

import graphc as gx
from tests.helpers import as_data, both, check, check_values, close, rows, sample


def reduced(values, index, size, kind):
    spread = index.reshape(-1, *[1] * (values.ndim - 1)).expand(values.shape)
    zeros = values.new_zeros(size, *values.shape[1:])
    return zeros.scatter_reduce(0, spread, values, kind, include_self=False)


def softmax(values, index, size):
    return values.exp() / reduced(values.exp(), index, size, "sum")[index]


def nearest(edges, vertices):
    return (edges @ vertices.T).argmax(1)


@pytest.mark.parametrize("sizes", [("t", "full"), (7, 4), ("t", 4), (7, "full")], ids=str)
def test_values_and_gradients_are_torchs(mode, sizes):
    def ours(x, h):
        given = x, nearest(x, h), h.shape[0]
        weighted = gx.segment_sum(gx.segment_softmax(*given) * x, *given[1:])
        added = h.at[given[1]].add(x * x)
        return gx.concat([gx.segment_mean(*given), gx.segment_max(*given), weighted, added], 1)

    def theirs(x, h):
        given = x, nearest(x, h), len(h)
        weighted = reduced(softmax(*given) * x, *given[1:], "sum")
        added = h.index_add(0, given[1], x * x)
        return torch.cat([reduced(*given, "mean"), reduced(*given, "amax"), weighted, added], 1)

    check(mode, ours, theirs, (sizes[0], 3), (sizes[1], 3))


def test_set_sends_the_gradient_to_the_last_value_alone(mode):
    def theirs(x, h):
        new = list(h)
        for row, index in zip(x, nearest(x, h), strict=True):
            new[index] = row
        return torch.stack(new)

    check(mode, lambda x, h: h.at[nearest(x, h)].set(x), theirs, ("t", 3), ("full", 3))


def test_pairs_are_indexed_on_both_axes(mode):
    fn = both(lambda x, h: (h @ h.T)[nearest(x, h), nearest(-x, h)])
    check(mode, *fn, ("t", 3), ("full", 3))


def test_at_indexes_as_numpy_does(mode):
    rng = np.random.default_rng(0)
    xs = [rng.standard_normal((n, 3, 4)) for n in (3, 5, 4)]
    indices = [rng.integers(-3, 3, n) for n in (6, 0, 2)]
    keys = [
        lambda i: -1,
        lambda i: ...,
        lambda i: (i, i),
        lambda i: (slice(1, None), i),
        lambda i: (i, slice(None, None, -2), i),
        lambda i: (None, 0, ..., i),
        lambda i: (i[:, None], slice(None), [0, 0, 3]),
        lambda i: (slice(None, -1), [True, False, True], slice(1, 3)),
    ]

    def changed(key, how):
        def theirs(x, i):
            x, new = x.copy(), np.cumsum(x[key(i)], 0)
            np.add.at(x, key(i), new) if how == "add" else x.__setitem__(key(i), new)
            return x

        return lambda x, i: getattr(x.at[key(i)], how)(gx.cumsum(x[key(i)], 0)), theirs

    cases = [changed(key, how) for key in keys for how in ("add", "set")]
    flags = (
        lambda x, i: (x[:, 0, 0] > 9).at[i].set(True),
        lambda x, i: np.isin(np.arange(len(x)), i % len(x)),
    )
    cases.append(flags)
    check_values(mode, cases, x=(("n", 3, 4), xs), i=(("m",), indices))


@pytest.mark.parametrize(("length", "minibatch"), [("row", 1), ("row", 2), (500_000, 2)])
def test_a_long_segment_keeps_its_digits(mode, length, minibatch):
    net = gx.Composition()
    x = net.input("x", (length,))
    net.node("y", gx.segment_mean(x, gx.astype(x > 1, "int64"), 2))
    data = np.full((2, 500_000), 0.1, np.float32)
    close(net.run(data, minibatch_size=minibatch, execution_mode=mode)["y"], [[0.1, 0]] * 2, 1e-7)


@pytest.mark.parametrize("bad", [2, -1])
def test_a_bad_index_names_the_example_and_the_input(mode, bad):
    net = gx.Composition()
    h, edges = net.input("h", ("vertex", 2)), net.input("edges", ("edge", 2), "int64")
    net.node("y", gx.segment_sum(h[edges[:, 0]], edges[:, 1], h.shape[0]))
    data = {"h": [np.ones((3, 2)), np.ones((2, 2))], "edges": [[[0, 2]], [[0, 1], [1, bad]]]}
    with pytest.raises(gx.InputError, match=f"example 1.*segment_sum.*edges.* {bad} in row 1"):
        net.run(data, execution_mode=mode)


@pytest.mark.parametrize("size", [0, "vertex"])
def test_an_index_into_no_segments_is_an_error(mode, size):
    net = gx.Composition()
    net.input("h", ("vertex",))
    x = net.input("x", ("edge", 2))
    net.node("y", gx.segment_sum(x, gx.argmax(x, 1), size))
    with pytest.raises(gx.InputError, match="example 0"):
        net.run({"h": [np.ones(0)], "x": [np.ones((3, 2))]}, execution_mode=mode)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: gx.segment_sum(x, x[:, 0], 3), "must be integers"),
        (lambda x: gx.segment_sum(x, [0, 1], 3), "an index for each row"),
        (lambda x: gx.segment_sum(x.T, [0, 1, 3], 3), "is 3, out of range"),
        (lambda x: x.at[0].set(x), "must broadcast"),
        (lambda x: x.at[x > 0].set(0), "gx.where"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(gx.ShapeError, match=message):
        fn(gx.Composition().input("x", ("n", 3)))


def mixed(x, h):
    """Every primitive that goes by index or along an axis."""
    pooled = gx.segment_max(x, nearest(x, h), h.shape[0])
    ranked = gx.sort(gx.concat([h, x]), 0).cumsum(0)[gx.arange(h.shape[0])]
    return gx.tanh(ranked + pooled).at[-1].set(gx.sort(h[0]).cumsum())


def mixed_in_torch(x, h):
    ranked = torch.cat([h, x]).sort(0)[0].cumsum(0)[: len(h)]
    y = (ranked + reduced(x, nearest(x, h), len(h), "amax")).tanh()
    return torch.cat([y[:-1], h[0].sort()[0].cumsum(0)[None]])


def in_control_flow(x, h):
    def step(h, row):
        return gx.cond(row[0] > 0, lambda: mixed(x * row, h), lambda: h), None

    return gx.scan(step, h, x[:3])[0]


def test_inside_control_flow(mode):
    def theirs(x, h):
        for row in x[:3]:
            h = mixed_in_torch(x * row, h) if row[0] > 0 else h
        return h

    check(mode, in_control_flow, theirs, ("t", 3), ("full", 3))


def test_derivatives_of_derivatives(mode):
    def theirs(x, h):
        (slope,) = torch.autograd.grad(mixed_in_torch(x, h).sum(), h, create_graph=True)
        return torch.autograd.grad((h * slope * slope).sum(), h, create_graph=True)[0]

    def ours(x, h):
        slope = gx.grad(mixed(x, h).sum(), h)
        return gx.grad((h * slope * slope).sum(), h)

    check(mode, ours, theirs, ("t", 3), ("full", 3))


def model(fn, seed=0):
    net = gx.Composition(dtype="float64", seed=seed)
    layer = net.add("layer", gx.nn.Linear(3, 3))
    net.node("y", fn(layer(net.input("x", ("t", 3))), layer(net.input("h", ("full", 3)))))
    return net


def inputs(seed):
    rng, order = np.random.default_rng(seed), slice(None, 5 - seed)
    shapes = {"x": ("t", 3), "h": ("full", 3)}
    return {name: as_data(sample(shape, rng)[order], shape) for name, shape in shapes.items()}


def test_saved_and_loaded(tmp_path):
    net = model(in_control_flow)
    net.save(tmp_path / "net.safetensors")
    loaded = gx.load(tmp_path / "net.safetensors")
    close(*(x.run(inputs(0), execution_mode="numpy")["y"].values for x in (loaded, net)))


@pytest.mark.parametrize("own_data", [False, True])
def test_members_are_as_they_are_alone(mode, own_data):
    nets = [model(in_control_flow if own_data else mixed, seed) for seed in range(3)]
    data = [inputs(seed * own_data) for seed in range(3)]
    given = gx.each(data) if own_data else data[0]
    together = gx.Population(nets).run(given, execution_mode=mode)["y"]
    for net, own, result in zip(nets, data, together, strict=True):
        alone = net.run(own, execution_mode="numpy")["y"]
        close(np.concatenate(rows(result)), alone.values)
