"""The examples of populations run, and find what they say that they do."""

import pytest

from examples import cross_validation, many_seeds, recovery_by_simulation


def test_most_seeds_tell_plants_from_animals(tmp_path):
    share = many_seeds.main(seeds=16, figure=tmp_path / "curves.png")
    assert share > 1.75 * 3 / 7  # by chance, three of an item's seven neighbours
    assert (tmp_path / "curves.png").stat().st_size


def test_the_sweep_finds_a_rate_far_better_than_the_least():
    losses = list(cross_validation.main(count=200, epochs=15).values())
    assert min(losses) < 0.5 * losses[0]


def test_simulation_recovers_the_parameters():
    found = recovery_by_simulation.main(trials=600, generations=12)
    assert found == pytest.approx(recovery_by_simulation.TRUE, rel=0.2)
