"""Pseudo-labels from a teacher's probabilities, balanced so that rare classes get their share."""

from dataclasses import replace

import numpy as np

from snakeclef.scoring.label_shift import Candidates, adapt

POWERS = np.linspace(0, 1, 11)  # of class size: from an even mix to the training mix
SINKHORN_ROUNDS, MOST_FACTOR = 30, 20
STRICTNESS = 0.7  # At 1 each class would get just what is expected of it, which no real sample has.
# A class seems absent when label shift leaves it this share of its probability. A few starved classes do too.
ABSENT_BELOW, LEAST_ABSENT_SHARE = 0.3, 0.1


def balanced(probabilities: np.ndarray, log_sizes: np.ndarray) -> Candidates:
    """probabilities: [observations, classes], under an even class mix. They are overwritten.

    A teacher favours its common classes, and a student that learnt from that would favour them more. So each class is
    scaled towards the share of the observations that is expected of it (unbalanced Sinkhorn).
    """
    rows = np.arange(len(probabilities))
    mixes = np.exp(POWERS[:, None] * log_sizes, dtype=np.float32)
    mixes /= mixes.sum(1, keepdims=True)
    mix = mixes[np.log(probabilities @ mixes.T).sum(0, dtype=float).argmax()]  # The likeliest is expected.
    probabilities *= mix
    probabilities /= probabilities.sum(1, keepdims=True)
    candidates, expected = Candidates.of(probabilities, rows), len(rows) * mix.astype(float)

    adapted, _ = adapt(candidates, expected)
    kept = candidates.by_class(adapted) / candidates.by_class(candidates.probabilities).clip(min=1e-30)
    if mix[kept < ABSENT_BELOW].sum() > LEAST_ABSENT_SHARE:  # Filling absent classes would take others' photos.
        candidates, expected = replace(candidates, probabilities=adapted), len(rows) * mix * kept / (mix @ kept)

    factors = np.ones(len(mix))
    for _ in range(SINKHORN_ROUNDS):
        shares = candidates.probabilities * factors[candidates.classes]
        shares /= shares.sum(1, keepdims=True)
        factors *= expected / candidates.by_class(shares).clip(min=1e-30)
        factors = (factors**STRICTNESS).clip(1 / MOST_FACTOR, MOST_FACTOR)
    return replace(candidates, probabilities=shares)
