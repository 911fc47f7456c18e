from types import SimpleNamespace

import numpy as np
import pytest
import torch

import graphc as gx
from tests.conftest import MODES
from tests.helpers import close
from tests.importers.from_psyneulink.models import (
    Chain,
    assert_learns_alike,
    assert_runs_alike,
    by_trial,
    compose,
    data,
    for_graphc,
    import_silently,
    layer,
    learn_in_psyneulink,
    link,
    matrix,
    pnl,
)


def learns_alike(chain, **options):
    return assert_learns_alike(
        chain.comp, chain.inputs, chain.targets, chain.projections, **options
    )


def side_by_side(*functions, **options):
    """A hidden layer for each function. PsyNeuLink is slow to build, so they share a model."""
    first, last = layer("input", 3), layer("output", 2, pnl.Logistic())
    hidden = [layer("hidden", 4, function, pnl.TransferMechanism) for function in functions]
    projections = [x for middle in hidden for x in (link(first, middle), link(middle, last))]
    projections = projections or [link(first, last)]
    comp = compose([first, *hidden, last], projections, **options)
    inputs, targets = data(first), data(last, low=0)
    return SimpleNamespace(
        comp=comp, inputs=inputs, targets=targets, hidden=hidden, projections=projections
    )


def test_a_chain_keeps_its_names_and_learns_alike_in_each_mode():
    chain = Chain()
    net = learns_alike(chain, modes=MODES)
    assert net.dtype == np.float64
    assert (net.inputs, net.outputs) == ([chain.input.name], [chain.output.name])
    assert list(net.state_dict()) == [projection.name for projection in chain.projections]
    assert_runs_alike(net, chain.comp, chain.inputs)


def test_functions_that_psyneulink_trains_as_it_runs():
    model = side_by_side(
        pnl.Linear(slope=0.5, intercept=0.2, scale=-1.5, offset=0.3),
        pnl.Logistic(gain=1.5, bias=-0.4, scale=2.0, offset=-0.5),
        pnl.Tanh(gain=0.7),
        pnl.ReLU(gain=2.0, bias=0.1),
        pnl.ReLU(leak=0.1),
        pnl.SoftMax(gain=2.0),
        pnl.SoftMax(gain=2.0, mask_threshold=0.2),
    )
    assert_runs_alike(learns_alike(model), model.comp, model.inputs)


def test_functions_that_it_trains_otherwise_follow_run_and_warn():
    model = side_by_side(
        pnl.Logistic(gain=1.5, bias=-0.4, x_0=0.3, scale=2.0, offset=-0.5),
        pnl.Tanh(gain=1.5, bias=-0.4, x_0=0.3, scale=2.0, offset=-0.5),
        pnl.Tanh(scale=2.0),
        pnl.ReLU(bias=0.1, scale=2.0, offset=-0.5),
        pnl.ReLU(gain=2.0, leak=0.1),
    )
    with pytest.warns(UserWarning, match="another formula") as caught:
        net, _ = gx.from_psyneulink(model.comp)
    for mechanism, warning in zip(model.hidden, caught, strict=True):
        assert warning.filename == __file__
        assert warning.message.args[0].count(repr(mechanism.name)) == 1
        assert type(mechanism.function).__name__ in warning.message.args[0]
    assert_runs_alike(net, model.comp, model.inputs)


def test_softmax_choices_with_ties():
    choices = pnl.ARG_MAX, pnl.ARG_MAX_INDICATOR, pnl.MAX_VAL, pnl.MAX_INDICATOR
    mechanisms = [layer("chooser", 4, pnl.SoftMax(output=choice)) for choice in choices]
    comp, inputs = compose(mechanisms, []), data(*mechanisms)
    for (examples,) in inputs.values():
        examples[0] = [0, 1, 1, 0]
    assert_runs_alike(import_silently(comp)[0], comp, inputs)


def test_parameters_by_unit_and_changed_after_a_run():
    function = pnl.Linear(default_variable=np.zeros(4), slope=[1.0, 2.0, 3.0, 4.0])
    chain = Chain(layer("hidden", 4, function))
    chain.comp.run(by_trial(chain.inputs))
    chain.output.function.parameters.gain.set(3.0, chain.comp)
    assert_runs_alike(import_silently(chain.comp)[0], chain.comp, chain.inputs)


def test_an_input_that_computes_and_one_that_is_an_output():
    first, last = layer("first", 3, pnl.Logistic()), layer("last", 2)
    alone = layer("alone", 2, pnl.Tanh())
    comp = compose([first, last, alone], [link(first, last)])
    net, _ = import_silently(comp)
    assert set(net.outputs) == {last.name, f"{alone.name} [OUTPUT]"}
    assert_runs_alike(net, comp, data(first, alone))


def test_ports_of_different_lengths_and_a_bias():
    a, b = layer("a", 3), layer("b", 2)
    bias = pnl.ProcessingMechanism(name="bias", default_variable=[0.5])
    hidden, output = (
        layer("hidden", [4, 2], pnl.Logistic()),
        layer("output", [2, 3], pnl.Logistic()),
    )
    into, out, last = hidden.input_ports, hidden.output_ports, output.input_ports
    pairs = [(a, into[0]), (b, into[1]), (out[0], last[0]), (out[1], last[1]), (out[0], last[1])]
    projections = [link(*pair) for pair in [*pairs, (bias, last[0])]]
    comp = compose([a, b, (bias, pnl.NodeRole.BIAS), hidden, output], projections)
    net = assert_learns_alike(comp, data(a, b), data(output), projections, minibatch_size=2)
    assert net.outputs == [f"{output.name}:0", f"{output.name}:1"]
    assert_runs_alike(net, comp, data(a, b))


def test_an_input_with_two_ports():
    first, last = layer("first", [3, 2]), layer("last", 2)
    comp = compose([first, last], [link(port, last) for port in first.output_ports])
    assert_runs_alike(import_silently(comp)[0], comp, data(first))


class LogitsCrossEntropy(torch.nn.CrossEntropyLoss):
    def forward(self, output, target):
        return super().forward(output.flatten(0, -2), target.flatten(0, -2))


@pytest.mark.parametrize(
    "loss",
    [
        *(pnl.Loss[x] for x in ("SSE", "L1", "BINARY_CROSS_ENTROPY", "KL_DIV", "POISSON_NLL")),
        torch.nn.BCELoss(reduction="sum"),
        LogitsCrossEntropy(),
    ],
    ids=str,
)
def test_losses(loss):
    learns_alike(side_by_side(loss_spec=loss), minibatch_size=2)


@pytest.mark.parametrize("loss", [pnl.Loss.CROSS_ENTROPY, torch.nn.CrossEntropyLoss()], ids=str)
def test_the_cross_entropy_that_is_always_zero_warns(loss):
    chain = side_by_side(loss_spec=loss)
    with pytest.warns(UserWarning, match="always 0"):
        _, options = gx.from_psyneulink(chain.comp)
    assert (options["loss"], options["reduction"]) == ("cross_entropy", "mean")
    assert not learn_in_psyneulink(chain.comp, chain.inputs, chain.targets).any()


@pytest.mark.parametrize("first", [{"learning_rate": 0.7}, {"learning_rate": False}], ids=str)
def test_adam_with_decay_and_a_projection_of_its_own_mind(first):
    learns_alike(Chain(first=first, optimizer_type="adam", weight_decay=0.05))


def test_rates_in_a_dict():
    rates = {"by name": 0.7, pnl.DEFAULT_LEARNING_RATE: 0.2}
    learns_alike(Chain(first={"name": "by name"}, learning_rate=rates, weight_decay=0.05))


@pytest.mark.parametrize("option", ["minibatch_size", "optimizations_per_minibatch"])
def test_the_constructors_minibatches_are_kept(option):
    learns_alike(side_by_side(**{option: 2}))


@pytest.mark.parametrize("trained_in", ["PyTorch", "Python", "LLVMRun"])
def test_a_trained_model_comes_without_its_teachers_or_one_calls_rate(trained_in):
    chain = Chain()
    chain.comp.learn(
        by_trial(chain.inputs),
        targets=by_trial(chain.targets),
        learning_rate=0.9,
        optimizations_per_minibatch=2,
        execution_mode=pnl.ExecutionMode[trained_in],
    )
    net, options = import_silently(chain.comp)
    assert (net.inputs, net.outputs) == ([chain.input.name], [chain.output.name])
    assert options["optimizations_per_minibatch"] == 2  # PsyNeuLink keeps this one for later calls
    assert (options["optimizer"].lr, options["optimizer"].rates) == (0.1, {})
    if trained_in == "Python":  # which holds its last update back until the next trial
        assert_runs_alike(net, chain.comp, chain.inputs)
    for projection in chain.projections:
        close(net.state_dict()[projection.name], matrix(projection, chain.comp), 0)
        assert not np.allclose(net.state_dict()[projection.name], projection.defaults.matrix)


def test_projections_of_another_composition_are_left_out():
    chain, extra = Chain(), layer("extra", 2)
    compose([extra, chain.hidden], [link(extra, chain.hidden)])
    assert_runs_alike(import_silently(chain.comp)[0], chain.comp, chain.inputs)


class Nest:
    def __init__(self):
        a, d = layer("a", 3), layer("d", 2, pnl.Logistic())
        b, c = layer("b", 4, pnl.Tanh()), layer("c", 5, pnl.Logistic())
        inside, crossing = link(b, c), [link(a, b, learning_rate=0.5), link(c, d), link(a, d)]
        inner = compose([b, c], [inside], learning_rate=0.3)
        self.comp, self.projections = compose([a, inner, d], crossing), [inside, *crossing]
        self.inputs, self.targets = data(a), data(d)


def test_a_nested_composition():
    nest = Nest()
    assert_runs_alike(learns_alike(nest), nest.comp, nest.inputs)
    assert_runs_alike(import_silently(nest.comp)[0], nest.comp, nest.inputs)


def test_inputs_and_outputs_two_levels_down():
    a, b, c, d = layer("a", 3), layer("b", 4, pnl.Tanh()), layer("c", 5, pnl.Tanh()), layer("d", 2)
    first = compose([compose([a, b], [link(a, b)])], [])
    last = compose([compose([c, d], [link(c, d)])], [])
    comp = compose([first, last], [link(b, c)])
    net, _ = import_silently(comp)
    assert (net.inputs, net.outputs) == ([a.name], [d.name])
    assert_runs_alike(net, comp, data(a))


@pytest.mark.parametrize(("model", "has_learned"), [(Chain, True), (Nest, False)])
def test_weights_go_back_for_running_and_for_learning(model, has_learned):
    model = model()
    comp, inputs, targets = model.comp, for_graphc(model.inputs), for_graphc(model.targets)
    if has_learned:
        learn_in_psyneulink(comp, model.inputs, model.targets)
    net, options = import_silently(comp)
    net.learn(inputs, targets, epochs=20, **options)
    gx.to_psyneulink(net, comp)
    for projection in model.projections:
        close(matrix(projection, comp), net.state_dict()[projection.name], 0)
        close(projection.matrix.base, net.state_dict()[projection.name], 0)
    assert_runs_alike(net, comp, model.inputs)
    expected = learn_in_psyneulink(comp, model.inputs, model.targets)
    close(net.learn(inputs, targets, **options).losses, expected)


def test_weights_that_do_not_fit_change_nothing():
    chain, net = Chain(), gx.Composition()
    first, second = chain.projections
    before = first.matrix.base.copy()
    net.parameter(first.name, np.zeros((3, 4)))
    with pytest.raises(gx.InputError, match=f"no weight '{second.name}'"):
        gx.to_psyneulink(net, chain.comp)
    net.parameter(second.name, np.zeros((2, 4)))
    with pytest.raises(gx.InputError, match=r"\(4, 2\).*\(2, 4\)"):
        gx.to_psyneulink(net, chain.comp)
    close(first.matrix.base, before, 0)
