"""A built-in layer refuses a setting that would have no effect."""

import pytest

import graphc as gx


def test_a_setting_counts_until_the_layer_is_called():
    net, dropout = gx.Composition(), gx.nn.Dropout(1)
    dropout.p = 0
    net.node("y", dropout(net.parameter("w", 1.0) * net.input("x", ())))
    assert net.gradients([2], [0])[0] == 4
    with pytest.raises(gx.InputError, match=r"`p` on this Dropout would have no effect"):
        dropout.p = 0.5


@pytest.mark.parametrize("name", ["trainable", "requires_grad"])
def test_other_libraries_ways_to_freeze(name):
    with pytest.raises(gx.InputError, match="Call `freeze` before `add`"):
        setattr(gx.nn.Linear(2, 2), name, False)


def test_a_users_layer_keeps_what_it_likes():
    class Counting(gx.nn.Dropout):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    layer = Counting()
    layer(layer(gx.ones(2)))
    assert layer.calls == 2
