"""`assert_equivalent` passes populations that are right, and names a member that is not."""

import numpy as np
import pytest
import torch

import graphc as gx
from graphc.learning.optimizers import descent
from tests.models import data, identical, mlp
from tests.populations.alone import by_member

RATES = gx.each([0.01, 0.05, 0.2])


class Reference(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.fc1, self.fc2, self.activation = (
            torch.nn.Linear(3, 4),
            torch.nn.Linear(4, 2),
            activation,
        )

    def forward(self, x):
        return self.fc2(self.activation(self.fc1(x)))


def check(dtype, **options):
    population = gx.Population([mlp(dtype, seed=seed) for seed in range(3)])
    before, (x, y) = population.state_dict(), by_member(data, [5, 3, 6])
    y.values[1][2] = np.nan
    options |= {"optimizer": gx.Adam(RATES), "minibatch_size": 2, "shuffle": True, "epochs": 2}
    report = gx.testing.assert_equivalent(population, x, y, modes=["numpy", "llvm"], **options)
    identical(population.state_dict(), before)
    return report


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_population_is_compared_with_its_members_alone(dtype, monkeypatch):
    assert "3 members" in check(dtype, validation=data(3), patience=0)
    rows = descent._rows  # member 2 is to get the rate of member 0
    monkeypatch.setattr(descent, "_rows", lambda members, mark: rows(members % 2, mark))
    with pytest.raises(AssertionError, match=r"member 2: .*step [01]"):
        check(dtype)


def test_each_member_is_compared_with_the_reference():
    check("float64", reference=Reference(torch.tanh))
    with pytest.raises(AssertionError, match=r"member 0: step 0.*the reference"):
        check("float64", reference=Reference(torch.sigmoid))
