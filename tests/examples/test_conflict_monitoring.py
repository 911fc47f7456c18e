"""The example that imports a model from PsyNeuLink finds the published effect."""

import pytest


@pytest.mark.filterwarnings("ignore")
def test_an_incongruent_word_raises_conflict_and_attention_lowers_it(tmp_path):
    example = pytest.importorskip("examples.conflict_monitoring")
    curves, swept = example.main(members=4, figure=tmp_path / "conflict.png")
    congruent, neutral, incongruent = (curves[kind].mean() for kind in example.WORDS)
    assert incongruent > 1.3 * max(congruent, neutral)
    assert swept["incongruent"][-1].mean() < swept["incongruent"][0].mean()
    assert (tmp_path / "conflict.png").stat().st_size
