"""Derivatives inside the loss, beside JAX."""

import pytest
from contenders import isolated, speed_over_jax
from jobs.pinn import Work

AIMS = {(20, 20, 20): 3, (8, 8): 1.8, (32, 32, 32): 1.8, (50, 50, 50, 50): 1.8, (128, 128): 1.8}
"""Speed over JAX's, by the widths of the hidden layers."""


@pytest.mark.parametrize("hidden", AIMS, ids=str)
def test_physics_informed_net(claim, hidden):
    speed = isolated(speed_over_jax, Work(hidden=hidden))
    widths = ", ".join(map(str, hidden))
    bar = ("pinn", "JAX") if hidden == Work.hidden else None
    claim(f"`pinn` at widths {widths}: speed over JAX's", speed, at_least=AIMS[hidden], bar=bar)
