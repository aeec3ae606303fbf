"""Scores of predictions against targets, and their bootstrap intervals."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

# By [the target is venomous, the prediction is]: what a wrong species costs in SnakeCLEF 2023 and 2024.
VENOM_COSTS = np.array([[1, 2], [5, 2]])
RESAMPLES = 400


class Tally(NamedTuple):
    """[classes] each. On 32,000 rows its macro F1 takes 0.2 ms, and scikit-learn's 12 ms after 0.5 s to import."""

    right: np.ndarray
    true: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, predicted: np.ndarray, times: np.ndarray | None = None, classes: int = 0) -> Self:
        """targets, predicted: [rows], places in the class map. times: [rows], how often each row counts."""
        times = np.ones(len(targets)) if times is None else times
        classes = classes or int(max(targets.max(), predicted.max())) + 1
        counted = (targets, times * (targets == predicted)), (targets, times), (predicted, times)
        return cls(*(np.bincount(labels, weights, classes) for labels, weights in counted))

    def f1(self) -> np.ndarray:
        """NaN for a class that is neither a target nor predicted."""
        with np.errstate(invalid="ignore"):
            return np.asarray(2 * self.right / (self.true + self.predicted))

    def macro_f1(self) -> float:
        return float(np.nanmean(self.f1()))

    def accuracy(self) -> float:
        return float(self.right.sum() / max(1, self.true.sum()))


def class_scores(targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Macro F1 over the union of true and predicted classes, and accuracy. The labels may be of any type."""
    true, predicted = np.split(pd.factorize(np.concatenate([targets, predictions]))[0], 2)
    tally = Tally.of(true, predicted)
    return {"macro_f1": tally.macro_f1(), "accuracy": tally.accuracy()}


def venom_scores(targets: np.ndarray, predictions: np.ndarray, venomous: np.ndarray) -> dict[str, float]:
    """The two tracks of SnakeCLEF 2023 and 2024, rounded as the organisers do. venomous: [classes]."""
    kinds, wrong = venomous.astype(int), targets != predictions
    mistakes = np.bincount(2 * kinds[targets][wrong] + kinds[predictions][wrong], minlength=4).reshape(2, 2)
    percent = (100 * mistakes / np.bincount(kinds[targets], minlength=2).clip(min=1)[:, None]).round(2)
    f1 = round(100 * Tally.of(targets, predictions).macro_f1(), 2)
    track1 = (f1 + (VENOM_COSTS * (100 - percent)).sum()) / (1 + VENOM_COSTS.sum())
    return {"track1": round(float(track1), 2), "track2": int((VENOM_COSTS * mistakes).sum())}


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


def bootstrap(
    targets: np.ndarray,
    predictions: np.ndarray,
    against: np.ndarray | None = None,
    score: Callable[[Tally], float] = Tally.macro_f1,
) -> Estimate:
    """A score, or its paired gain over the predictions `against`, from resamples of the observations.

    A resample loses rare classes, which biases macro F1, so the interval is moved to where the score itself lies.
    """
    columns = [targets, predictions] if against is None else [targets, predictions, against]
    # Equal rows are tallied once, as a case with a count.
    cases = pd.DataFrame(np.transpose(columns)).value_counts(sort=False).sort_index()
    true, *models = (cases.index.get_level_values(level).to_numpy() for level in range(len(columns)))
    rng, case_of_row = np.random.default_rng(0), np.repeat(np.arange(len(cases)), cases)

    def measure(rows: np.ndarray) -> float:
        times = np.bincount(rows, minlength=len(cases)).astype(float)
        first, *other = (score(Tally.of(true, predicted, times)) for predicted in models)
        return first - sum(other)

    value = measure(case_of_row)
    resampled = np.array([measure(rng.choice(case_of_row, len(targets))) for _ in range(RESAMPLES)])
    low, high = (np.quantile(resampled, [0.025, 0.975]) - resampled.mean() + value).tolist()
    return Estimate(value, low, high)
