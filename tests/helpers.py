"""Comparing a function of one example with a reference that loops over examples."""

import numpy as np
import torch

import graphc as gx

LENGTHS = {"t": [3, 0, 1, 9, 2], "s": [2, 3, 0, 4, 1], "full": [2, 1, 5, 3, 4]}
"""By ragged axis. "full" is never empty."""
EXAMPLES = 5


def close(actual, expected, tolerance=1e-9):
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().numpy()
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def rows(result):
    """One array for each example."""
    return result.to_list() if isinstance(result, gx.Ragged) else list(result)


def sample(shape, rng):
    """Normal draws for each example."""
    sizes = [[LENGTHS[d][i] if d in LENGTHS else d for d in shape] for i in range(EXAMPLES)]
    return [np.asarray(rng.standard_normal(size)) for size in sizes]


def as_data(examples, shape):
    is_ragged = bool(shape) and isinstance(shape[0], str)
    return gx.Ragged.from_list(examples) if is_ragged else np.stack(examples)


class Module(torch.nn.Module):
    """Computes `compute(self, *inputs)`, with these parts."""

    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.compute(self, *inputs)


def both(fn):
    """For `check`, where one function serves as ours and as the reference."""
    return fn, fn


def check(mode, fn, reference, *shapes, build=None):
    """Compare shape, dtype, values and gradients in float64 with PyTorch's.

    Each input is scaled by weights of 1, which its gradient reaches. `build(net)` may add layers,
    and returns what `fn` takes first and the torch module that `reference` takes first.
    """
    rng = np.random.default_rng(0)
    net = gx.Composition(dtype="float64")
    data, values, weights = {}, [], {}
    for i, shape in enumerate(shapes):
        ones = np.ones([d for d in shape if isinstance(d, int)])
        data[f"x{i}"] = sample(shape, rng)
        values.append(net.input(f"x{i}", shape) * net.parameter(f"w{i}", ones))
        weights[f"w{i}"] = torch.tensor(ones, requires_grad=True)
    scales, modules = list(weights.values()), []
    if build:
        layer, module = build(net)
        own = {
            k.partition(".")[2]: torch.tensor(v) for k, v in net.state_dict().items() if "." in k
        }
        module.double().load_state_dict(own)
        weights |= {f"layer.{name}": weight for name, weight in module.named_parameters()}
        values, modules = [layer, *values], [module]
    output = net.node("y", fn(*values))

    expected = [
        reference(*modules, *(torch.tensor(x) * w for x, w in zip(example, scales, strict=True)))
        for example in zip(*data.values(), strict=True)
    ]
    inputs = {
        name: as_data(xs, shape) for (name, xs), shape in zip(data.items(), shapes, strict=True)
    }
    actual = rows(net.run(inputs, execution_mode=mode)["y"])
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == output.dtype == theirs.detach().numpy().dtype
        close(ours, theirs)
    if output.dtype.kind != "f":
        return

    targets = [np.asarray(rng.standard_normal(y.shape)) for y in expected]
    loss = sum(((y - torch.tensor(t)) ** 2).sum() for y, t in zip(expected, targets, strict=True))
    if loss.requires_grad:
        (loss / EXAMPLES).backward()
    targets = as_data(targets, output.shape)
    our_loss, gradients = net.gradients(inputs, targets, loss="sse", execution_mode=mode)
    close(our_loss, loss / EXAMPLES)
    for name, weight in weights.items():
        zeros = np.zeros(weight.shape)
        close(gradients.get(name, zeros), zeros if weight.grad is None else weight.grad)


def check_values(mode, cases, dtype="float64", **inputs):
    """Compare many functions with NumPy's in one compilation.

    Each input is `(shape, examples)`. Each case is `fn(module, *inputs)`, called with `gx` and
    with `np`, or a pair of functions of the inputs.
    """
    net = gx.Composition(dtype=dtype)
    values = [
        net.input(name, shape, np.asarray(xs[0]).dtype) for name, (shape, xs) in inputs.items()
    ]
    for i, case in enumerate(cases):
        net.node(f"case {i}", case[0](*values) if isinstance(case, tuple) else case(gx, *values))
    data = {name: as_data(list(map(np.asarray, xs)), shape) for name, (shape, xs) in inputs.items()}
    results = net.run(data, execution_mode=mode)
    for i, case in enumerate(cases):
        examples = zip(*(map(np.asarray, xs) for _, xs in inputs.values()), strict=True)
        for actual, example in zip(rows(results[f"case {i}"]), examples, strict=True):
            with np.errstate(all="ignore"):
                expected = np.asarray(
                    case[1](*example) if isinstance(case, tuple) else case(np, *example)
                )
            label = f"case {i} on {example}"
            assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind), label
            if expected.dtype.kind == "f":
                tolerance = 1e-9 if dtype == "float64" else 1e-5
                np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=label)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=label)


def value_and_slope(mode, fn, x, upstream=1.0):
    """`fn` of one array, and the gradient of its sum times `upstream`."""
    net = gx.Composition(dtype="float64")
    net.node("y", fn(net.input("zero", ()) + net.parameter("x", x)))
    value = net.run([0.0], execution_mode=mode)["y"]

    def loss(output, target):
        return gx.sum(output) * upstream

    _, gradients = net.gradients([0.0], np.zeros_like(value), loss=loss, execution_mode=mode)
    return value[0], gradients["x"]


def eager_while(cond, body, carry, max_steps):
    """`gx.while_loop` for one example in plain PyTorch."""
    steps = 0
    while steps < max_steps and cond(carry):
        carry, steps = body(carry), steps + 1
    return carry, steps


def eager_fold(fn, xs, children, empty):
    """`gx.fold` for one example in plain PyTorch."""
    states = []
    for x, row in zip(xs, children, strict=True):
        states.append(fn(x, torch.stack([states[i] if i >= 0 else empty for i in row])))
    return torch.stack(states) if states else empty[None][:0]
