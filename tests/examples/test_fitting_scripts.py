"""The examples of fitting recover the weights that made their data."""

import numpy as np

from examples import drift_diffusion, hierarchical, q_learning


def test_q_learning_is_recovered_and_wins_by_bic(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    correlations, share = q_learning.main(path=tmp_path / "recovery.png")
    assert min(correlations.values()) > 0.85 and share > 0.85


def test_drifts_are_recovered_within_their_errors():
    by_level, pooled = drift_diffusion.main("numpy")
    truth = {
        "drift": list(drift_diffusion.DRIFTS.values()),
        "separation": drift_diffusion.SEPARATION,
        "delay": drift_diffusion.DELAY,
    }
    for name, true in truth.items():
        assert np.all(abs(by_level.estimates[name] - true) < 4 * by_level.standard_errors[name])
    assert np.all(by_level.bic < pooled.bic)


def test_subjects_share_strength():
    together, alone = hierarchical.main()
    assert together < 0.7 * alone
