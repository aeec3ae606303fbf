"""The predictions with the highest expected macro F1, for rows that are scored together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from snakeclef.scoring.decisions import PostProcessing
from snakeclef.scoring.formula import prior_scores, softmax
from snakeclef.scoring.label_shift import Candidates, adapt
from snakeclef.scoring.observations import Observations

ARGMAX_ODDS = 1.5  # favours the argmax, so that a small error of calibration does not overrule it
LEAST_PROBABILITY = 0.03  # of any other prediction, under the test's own mix
ROUNDS = 4


def predict_for_macro_f1(
    observations: Observations, by_part: Sequence[PostProcessing], probabilities: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """[rows]: classes. With the class mix in doubt, the argmax stands unless both extremes prefer one other class."""
    candidates, best = Candidates.of(probabilities, rows), []
    is_uncertain = any(by_part[part].mix_uncertainty for part in observations.table["part"].iloc[rows].unique())
    for side in (-1, 1) if is_uncertain else (0,):
        mixes = [replace(one, frequency_power=one.mix_power + side * one.mix_uncertainty) for one in by_part]
        best.append(best_for_macro_f1(candidates, _expected_counts(observations, mixes, rows)))
    return np.where(best[0] == best[-1], best[0], candidates.classes[:, 0])


def _expected_counts(observations: Observations, by_part: Sequence[PostProcessing], rows: np.ndarray) -> np.ndarray:
    """[classes]: how many of these rows of one fold each class would have, going by their metadata alone.

    Without the metadata, a test from one country would look like label shift, and its prior would count twice.
    """
    # Rows with the same metadata are computed once, at the first of them.
    groups = observations.table.iloc[rows].groupby(["part", *observations.fields], sort=False).ngroup()
    first = rows[np.unique(groups, return_index=True)[1]]
    times, expected = np.bincount(first[groups]).astype(np.float32), np.zeros(observations.classes)
    for batch, part, log_priors in observations.batches(first):
        scores = np.zeros((len(batch), observations.classes), np.float32)
        expected += times[batch] @ softmax(sum(prior_scores(log_priors, by_part[part]), scores))
    return expected


def best_for_macro_f1(candidates: Candidates, expected: np.ndarray) -> np.ndarray:
    """[rows]: classes. expected: [classes], as `adapt` takes it."""
    probabilities, alone = adapt(candidates, expected)
    is_first = np.arange(probabilities.shape[1]) == 0
    is_plausible = is_first | (probabilities >= LEAST_PROBABILITY)
    probabilities = probabilities * np.where(is_first, ARGMAX_ODDS, 1) / (1 + (ARGMAX_ODDS - 1) * probabilities[:, :1])

    one_hot = np.eye(len(is_first))
    predicted = one_hot[probabilities.argmax(1)]
    for _ in range(ROUNDS):
        best = np.where(is_plausible, _gains(candidates, probabilities, alone, predicted), -np.inf).argmax(1)
        # Every row moves at once, so each goes half way.
        predicted = (predicted + one_hot[best]) / 2
    return np.asarray(candidates.classes[np.arange(len(best)), best])


def _gains(candidates: Candidates, probabilities: np.ndarray, alone: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """What each prediction adds to the sum of the classes' F1, given the other rows'. [rows, candidates] throughout."""
    counted = probabilities, predicted, probabilities * predicted
    true, said, right = map(candidates.by_class, counted)
    scored_classes = np.maximum(said, -np.expm1(-true)).clip(max=1).sum()
    macro_f1 = (2 * right / (true + said).clip(min=1e-9)).sum() / scored_classes

    true, said, right = map(candidates.in_other_rows, counted)
    both = true + said
    if_right = 2 * (right + 1) / (both + 2) - 2 * right / (both + 1)
    if_wrong = 2 * right / ((both + 1) * both.clip(min=1))
    # A class that is neither true nor predicted elsewhere joins the mean with an F1 of zero.
    if_wrong += macro_f1 * alone * (1 - said).clip(min=0)
    return np.asarray(probabilities * if_right - (1 - probabilities) * if_wrong)
