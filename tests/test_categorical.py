"""`random.gumbel` and `random.categorical`."""

import numpy as np
import pytest
from scipy import stats

import graphc as gx


def test_draws_have_their_distributions_and_are_the_same_in_every_mode(mode):
    net, chances = gx.Composition(seed=1), np.array([0.1, 0.6, 0, 0.3])
    logits = net.input("logits", ("option",))
    net.node("gumbel", gx.random.gumbel())
    net.node("choice", gx.random.categorical(logits))
    with np.errstate(divide="ignore"):
        data = gx.Ragged.from_list([np.log(chances) + 1000] * 4000)
    found, again = (net.run(data, execution_mode=x, seed=0) for x in (mode, "numpy"))
    assert stats.kstest(found["gumbel"], "gumbel_r").pvalue > 0.001
    counts = np.bincount(found["choice"], minlength=4)
    assert counts[2] == 0
    assert stats.chisquare(counts[chances > 0], 4000 * chances[chances > 0]).pvalue > 0.001
    np.testing.assert_array_equal(found["choice"], again["choice"])


@pytest.mark.parametrize("bad", [[], [-np.inf, -np.inf], [0, np.nan]])
def test_logits_that_allow_no_draw_are_an_error(bad):
    net = gx.Composition()
    net.node("choice", gx.random.categorical(net.input("logits", ("option",))))
    with pytest.raises(gx.InputError, match="example 1: the draw of `categorical`"):
        net.run(gx.Ragged.from_list([np.zeros(2), np.array(bad)]), execution_mode="numpy")
