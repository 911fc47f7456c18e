"""The character-level transformer learns from real text, and writes some."""

import numpy as np

from examples import char_transformer


def test_it_beats_the_frequencies_of_letters_and_samples():
    shares = np.bincount(np.concatenate(char_transformer.paragraphs()))
    shares = shares[shares > 0] / shares.sum()
    bits, samples = char_transformer.main(epochs=1)
    assert bits < -(shares * np.log2(shares)).sum() - 0.3
    assert samples[0].startswith("The") and sum(map(len, samples)) > 50
