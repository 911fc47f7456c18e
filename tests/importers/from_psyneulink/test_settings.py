"""Every setting is carried over or refused, also one that was changed after construction."""

import numpy as np
import pytest

import graphc as gx
from tests.conftest import MODES
from tests.importers.from_psyneulink.models import (
    Chain,
    assert_learns_alike,
    assert_runs_alike,
    by_trial,
    data,
    for_graphc,
    import_silently,
    layer,
    learn_in_psyneulink,
    link,
    pnl,
)
from tests.importers.from_psyneulink.test_memory import memory
from tests.importers.from_psyneulink.test_refusals import refused


def assert_lists(comp, expected):
    """One line for each pair of a component and a word of the reason, and no other."""
    with pytest.raises(gx.InputError) as caught:
        gx.from_psyneulink(comp)
    lines = str(caught.value).split("\n- ")[1:]
    for component, word in expected:
        assert any(repr(component.name) in x and word in x for x in lines), (word, lines)
    assert len(lines) == len(expected), lines


def test_nodes_that_wait_for_each_other_are_refused():
    chain = Chain()
    chain.comp.scheduler.add_condition(chain.hidden, pnl.EveryNCalls(chain.output, 1))
    refused(chain.comp, chain.comp, "forever")


@pytest.mark.parametrize("wait", [pnl.AfterNodes, lambda node: pnl.EveryNCalls(node, 1)])
def test_conditions_that_change_no_value_are_accepted(wait):
    chain, side = Chain(), layer("side", 2)
    chain.comp.add_node(side)
    chain.comp.add_projection(link(chain.input, side))
    chain.comp.scheduler.add_condition(side, wait(chain.output))
    assert_runs_alike(import_silently(chain.comp)[0], chain.comp, chain.inputs)


def test_every_blocker_is_listed_in_one_error():
    odd = layer("odd", 4, lambda x: np.roll(x, 1))
    chain = Chain(odd, optimizer_type="rmsprop")
    first, second = chain.projections
    chooser, kwta = (
        layer("chooser", 2, pnl.SoftMax(output=pnl.ARG_MAX)),
        pnl.KWTAMechanism(input_shapes=2),
    )
    chain.comp.add_nodes([chooser, kwta])
    chooser.function.output = pnl.MAX_INDICATOR
    first.parameter_ports["matrix"].function.parameters.rate.set(0.5)
    second.parameters.weight.set(2)
    chain.comp.scheduler.add_condition(chain.output, pnl.While(lambda: len(chain.comp.results)))
    chain.comp.termination_processing = {pnl.TimeScale.RUN: pnl.AfterNTrials(2)}
    expected = {
        odd: ["`np.roll`"],
        chain.output: ["`results`"],
        chain.comp: ["rmsprop", "ending a run"],
        chooser: ["after construction"],
        kwta: ["kind of mechanism"],
        first: ["`rate`"],
        second: ["`weight`"],
    }
    assert_lists(chain.comp, [(x, word) for x, words in expected.items() for word in words])


def test_ports_that_are_changed_later_are_followed():
    chain = Chain()
    chain.hidden.parameter_ports["gain"].function.parameters.slope.set(2)
    chain.output.output_port.function.parameters.intercept.set(1)
    with pytest.warns(UserWarning, match="another formula"):
        net, _ = gx.from_psyneulink(chain.comp)
    assert_runs_alike(net, chain.comp, chain.inputs)


def test_a_parameter_that_the_importer_does_not_know_is_refused():
    chain = Chain()
    chain.hidden.function.parameters.novelty = pnl.Parameter(1.0, name="novelty")
    chain.hidden.function.parameters.novelty.set(2.0)
    refused(chain.comp, chain.hidden, "`novelty` is 2")


def test_changes_inside_a_memory_are_refused():
    em = memory(3, 2, field_weights=[1, None])
    key, value = em.fields
    value.retrieved_node.function.parameters.slope.set(2)
    value.memory_node.function.parameters.decay_rate.set(0.9)
    key.input_node.efferents[0].parameters.matrix.set(2 * np.eye(3))
    em.scheduler.add_condition(key.retrieved_node, pnl.Always())
    assert_lists(em, [(em, x) for x in ("`slope`", "`decay_rate`", "the matrix", "condition")])


@pytest.mark.parametrize("has_learned", [False, True])
def test_minibatches_and_rates_that_are_set_later_are_followed(has_learned):
    chain = Chain()
    if has_learned:
        learn_in_psyneulink(chain.comp, chain.inputs, chain.targets)
    chain.comp.minibatch_size = 2
    chain.projections[0].learning_rate = 0.5
    modes = MODES if has_learned else (*MODES, "torch")
    assert_learns_alike(chain.comp, chain.inputs, chain.targets, chain.projections, modes)


def test_changes_that_psyneulink_ignores_once_it_has_learned_are_refused():
    chain = Chain()
    comp = chain.comp
    learn_in_psyneulink(comp, chain.inputs, chain.targets)
    comp.loss_spec, comp.optimizer_type, comp.weight_decay = pnl.Loss.SSE, "adam", 0.1
    assert_lists(comp, [(comp, x) for x in ("loss_spec", "optimizer_type", "weight_decay")])


def test_a_node_with_a_role_in_learning_may_not_feed_the_model():
    chain = Chain()
    learn_in_psyneulink(chain.comp, chain.inputs, chain.targets)
    (target,) = chain.comp.get_nodes_by_role(pnl.NodeRole.TARGET_INPUT)
    chain.comp.add_projection(link(target, chain.hidden))
    refused(chain.comp, target, "feeds the model")


def test_weights_go_back_after_learning_in_python_mode():
    chain = Chain()
    python = pnl.ExecutionMode.Python
    chain.comp.learn(by_trial(chain.inputs), targets=by_trial(chain.targets), execution_mode=python)
    net, options = import_silently(chain.comp)
    net.learn(for_graphc(chain.inputs), for_graphc(chain.targets), **options)
    gx.to_psyneulink(net, chain.comp)
    assert_runs_alike(net, chain.comp, data(chain.input))
