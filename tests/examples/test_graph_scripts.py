"""The graph network learns what it says that it does."""

from examples import karate_club


def test_two_labels_predict_how_the_club_split():
    assert karate_club.main() >= 0.9
