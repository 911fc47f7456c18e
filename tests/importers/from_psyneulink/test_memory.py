import numpy as np
import pytest

import graphc as gx
from tests.helpers import close
from tests.importers.from_psyneulink.models import (
    assert_learns_alike,
    assert_runs_alike,
    compose,
    data,
    for_graphc,
    layer,
    link,
    pnl,
)


def memory(*lengths, **options):
    """Each field takes PsyNeuLink a second or so to build, so there are few."""
    np.random.seed(0)
    defaults = {
        "memory_template": [[0] * length for length in lengths],
        "memory_capacity": 3,
        "memory_fill": (0.0, 0.1),
        "field_names": ["what", "where", "value"][: len(lengths)],
        "softmax_gain": 5.0,
    }
    return pnl.EMComposition(**defaults | options)


def assert_holds_the_same(net, em, context):
    for field in em.fields:
        held = field.memory_node.function.parameters.memory.get(context)
        close(net.state_dict()[f"{em.name}.{field.name}"], held)


def test_cosines_follow_run_and_warn():
    em = memory(3, 2, 4, field_weights=[3, 1, None], memory_decay_rate=0.1)
    with pytest.warns(UserWarning, match=f"'{em.name}'.*cosines"):
        net, _ = gx.from_psyneulink(em)
    assert net.inputs == [node.name for node in em.input_nodes]
    assert net.outputs == [node.name for node in em.retrieved_nodes]
    assert_runs_alike(net, em, data(*em.input_nodes))
    assert_holds_the_same(net, em, em)

    net.reset_state()
    gx.to_psyneulink(net, em)
    assert_runs_alike(net, em, data(*em.input_nodes))


def test_the_best_match_alone_without_storing():
    em = memory(3, softmax_choice=pnl.ARG_MAX, softmax_threshold=None, storage_prob=0.0)
    net, _ = gx.from_psyneulink(em)
    assert_runs_alike(net, em, data(*em.input_nodes))
    assert_holds_the_same(net, em, em)


def test_empty_slots_warn():
    em = memory(3, memory_fill=0)
    with pytest.warns(UserWarning, match="keys of all zeros"):
        gx.from_psyneulink(em)


def test_learning_through_a_nested_memory_and_its_field_weights():
    em = memory(
        3,
        2,
        field_weights=[3, 1],
        learn_field_weights=[0.3, False],
        normalize_field_weights=False,
        normalize_memories=False,
    )
    first, last = layer("first", 3), layer("last", 2, pnl.Logistic())
    what, where = em.input_nodes
    projections = [link(first, what), link(first, where, learnable=False)]
    projections += [link(node, last) for node in em.retrieved_nodes]
    comp = compose([first, em, last], projections)
    projections += [field.weight_projection for field in em.key_fields]
    net = assert_learns_alike(comp, data(first), data(last), projections)
    assert_holds_the_same(net, em, comp)

    net.run(for_graphc(data(first, low=0)))
    gx.to_psyneulink(net, comp)
    assert_holds_the_same(net, em, comp)
    assert_learns_alike(comp, data(first), data(last), projections)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"storage_prob": 0.5}, "storage_prob"),
        ({"softmax_gain": pnl.ADAPTIVE}, "gain"),
        ({"memory_template": [[0]]}, "'what'.*L0"),
        ({"optimizations_per_minibatch": 2}, "store_on_optimization"),
    ],
)
def test_refusals(options, reason):
    em = memory(2, **options)
    with pytest.raises(gx.InputError, match=f"'{em.name}'.*{reason}"):
        gx.from_psyneulink(em)
