"""`assert_equivalent` passes what is right, and names what was planted wrong."""

import numpy as np
import pytest
import torch
from torch import nn

import graphc as gx
from graphc.ir.elementwise import RULES
from graphc.llvm.emit.elementwise import EMITTERS
from tests.equivalence.families import Case, branching, check, classifier
from tests.helpers import Module

DTYPES = ["float32", "float64"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"reference": None, "modes": ["torch-eager", "numpy"]}])
def test_a_wrong_gradient_is_named(monkeypatch, dtype, options):
    slope = RULES["relu"].slopes[0]
    wrong = RULES["relu"]._replace(slopes=(lambda *operands: 1.01 * slope(*operands),))
    monkeypatch.setitem(RULES, "relu", wrong)
    with pytest.raises(AssertionError, match=r"step 0: the gradient of 'fc1.weight' .* 'fc1.bias'"):
        check(classifier(dtype), **{"modes": ["numpy"], "minibatch_size": 4, **options})


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_llvm_kernel_is_named(monkeypatch, tmp_path, dtype):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(EMITTERS, "tanh", EMITTERS["sigmoid"])
    with pytest.raises(
        AssertionError, match="step 0: the node 'code' differs between llvm and numpy"
    ):
        check(branching(dtype), reference=None, modes=["numpy", "llvm"], minibatch_size=5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("error", [1.0, np.nan])
def test_the_first_step_that_differs_is_named(monkeypatch, dtype, error):
    """The kernel is wrong only for the large values that example 9 brings."""
    case = classifier(dtype)
    case.inputs["x"][9] *= 100
    logits = case.net.run(case.inputs, execution_mode="numpy")["logits"]
    case.targets["logits"][9] = logits[9].argmin()  # a sure, right answer would hide the error
    wrong = RULES["relu"]._replace(evaluate=lambda x: np.where(x > 30, x + error, np.maximum(x, 0)))
    monkeypatch.setitem(RULES, "relu", wrong)
    with pytest.raises(AssertionError, match="step 2: the node 'hidden' differs"):
        check(case, modes=["numpy"], minibatch_size=4, shuffle=False)


def test_a_wrong_update_is_named(monkeypatch):
    monkeypatch.setattr(gx.SGD, "_coefficients", lambda self, lr, *_: {"rate": lr * 1.001})
    with pytest.raises(AssertionError, match=r"step 1: the loss differs.*'fc1.weight'.*updates"):
        check(classifier("float64"), modes=["numpy"], minibatch_size=20)
    assert check(classifier("float64"), modes=["numpy"], minibatch_size=20, rtol=1e-2, atol=1e-3)


def test_nothing_that_was_passed_changes_and_moments_carry_over():
    case = branching("float64")
    case.net.learn(case.inputs, case.targets, **case.options, execution_mode="numpy")
    weights, module = case.net.state_dict(), case.reference.mix.weight.clone()
    assert "numpy" in check(case, modes=["numpy"], minibatch_size=8, optimizations_per_minibatch=2)
    assert all((case.net.state_dict()[name] == x).all() for name, x in weights.items())
    assert torch.equal(case.reference.mix.weight, module)
    assert {slot.steps for slot in case.options["optimizer"]._slots.values()} == {37}


def test_the_reference_must_have_the_same_names():
    with pytest.raises(gx.InputError, match=r"lacks \['fc1.bias'"):
        check(classifier("float64"), reference=nn.Linear(13, 5), modes=["numpy"])


def tagger(dtype, loss):
    net, rng = gx.Composition(dtype=dtype), np.random.default_rng(0)
    rows = net.add("fc", gx.nn.Linear(2, 3, bias=False))(net.input("x", ("time", 2)))
    net.node("y", net.add("norm", gx.nn.BatchNorm(3))(rows))

    def forward(self, sequences):
        return self.norm(self.fc(torch.cat(sequences))).split([len(x) for x in sequences])

    lengths = [3, 0, 1, 4, 2, 5]
    return Case(
        net,
        Module(forward, fc=nn.Linear(2, 3, bias=False), norm=nn.BatchNorm1d(3)),
        [rng.standard_normal((length, 2)) for length in lengths],
        [rng.integers(0, 3, length) for length in lengths],
        {"loss": loss, "optimizer": gx.SGD(0.1), "epochs": 2},
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("loss", ["cross_entropy", lambda y, t: gx.sum((y[:, 0] - t) ** 2)])
def test_ragged_data_and_buffers(mode, dtype, loss):
    assert "4 steps" in check(tagger(dtype, loss), modes=[mode], minibatch_size=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_minibatches_from_a_generator_and_early_stopping(dtype):
    case = tagger(dtype, "cross_entropy")
    pairs = ((case.inputs[i : i + 3], case.targets[i : i + 3]) for i in (0, 3))
    options = {"epochs": 9, "patience": 1, "min_delta": 100, "modes": ["numpy"]}
    assert "4 steps" in check(case._replace(inputs=pairs, targets=None), **options)


def test_an_option_that_would_have_no_effect_is_refused():
    case, optimizer = classifier("float64"), gx.SGD(0.1)
    with pytest.raises(gx.InputError, match="`modes`"):
        check(case, modes=["numpy"], execution_mode="llvm")
    with pytest.raises(gx.BackendError, match="cuda"):
        check(case, modes=["numpy"], device="cuda")
    callbacks = {"epoch": lambda event: setattr(optimizer, "lr", 0.01)}
    with pytest.raises(gx.InputError, match="callback changed the optimizer"):
        check(case, modes=["numpy"], optimizer=optimizer, callbacks=callbacks)


def test_a_reference_may_give_a_scalar_node_as_a_column():
    net = gx.Composition()
    net.node("y", net.add("0", gx.nn.Linear(2, 1))(net.input("x", 2))[0])
    options = {"reference": nn.Sequential(nn.Linear(2, 1)), "modes": "numpy", "minibatch_size": 2}
    assert "1 steps" in gx.testing.assert_equivalent(net, np.eye(2), [3, 4], **options)
