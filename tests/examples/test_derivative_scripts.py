"""The examples of derivatives find what theory says that they should."""

import pytest

from examples import burgers, fixed_points


def test_burgers_equation_is_solved_without_data():
    assert burgers.main() < 0.03


def test_a_bit_is_held_by_two_attractors_with_a_saddle_between():
    (low, low_growth), (_, saddle_growth), (high, high_growth) = fixed_points.main()
    assert (low, high) == pytest.approx((-1, 1), abs=0.15)
    assert max(low_growth, high_growth) < 1 < saddle_growth
