"""Scores of predicted classes against true ones, and how far chance moves them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

# By [the true class is venomous, the answer is]: what a wrong species costs in SnakeCLEF 2023 and 2024.
VENOM_COSTS = np.array([[1, 2], [5, 2]])
RESAMPLES = 400


class Tally(NamedTuple):
    """[classes] each."""

    right: np.ndarray
    true: np.ndarray
    guessed: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, guess: np.ndarray, times: np.ndarray | None = None, classes: int = 0) -> Self:
        """truth, guess: places in the class map. `times`: how often each row counts."""
        times = np.ones(len(truth)) if times is None else times
        classes = classes or int(max(truth.max(), guess.max())) + 1
        counted = (truth, times * (truth == guess)), (truth, times), (guess, times)
        return cls(*(np.bincount(labels, weights, classes) for labels, weights in counted))

    def f1(self) -> np.ndarray:
        """NaN for a class that is neither true nor guessed."""
        return share(2 * self.right, self.true + self.guessed)

    def macro_f1(self) -> float:
        return float(np.nanmean(self.f1()))

    def accuracy(self) -> float:
        return float(self.right.sum() / max(1, self.true.sum()))


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def class_scores(truth: np.ndarray, guess: np.ndarray) -> dict[str, float]:
    """Macro F1 over the union of true and predicted classes, and accuracy. truth, guess: labels of any kind."""
    true, guessed = np.split(pd.factorize(np.concatenate([truth, guess]))[0], 2)
    tally = Tally.of(true, guessed)
    return {"macro_f1": tally.macro_f1(), "accuracy": tally.accuracy()}


def venom_scores(truth: np.ndarray, guess: np.ndarray, venomous: np.ndarray) -> dict[str, float]:
    """The two tracks of SnakeCLEF 2023 and 2024, rounded as the organisers do. venomous: [classes]."""
    kinds, wrong = venomous.astype(int), truth != guess
    mistakes = np.bincount(2 * kinds[truth][wrong] + kinds[guess][wrong], minlength=4).reshape(2, 2)
    percent = (100 * mistakes / np.bincount(kinds[truth], minlength=2).clip(min=1)[:, None]).round(2)
    f1 = round(100 * Tally.of(truth, guess).macro_f1(), 2)
    track1 = (f1 + (VENOM_COSTS * (100 - percent)).sum()) / (1 + VENOM_COSTS.sum())
    return {"track1": round(float(track1), 2), "track2": int((VENOM_COSTS * mistakes).sum())}


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


def bootstrap(
    truth: np.ndarray,
    guess: np.ndarray,
    against: np.ndarray | None = None,
    score: Callable[[Tally], float] = Tally.macro_f1,
) -> Estimate:
    """A score, or its paired gain over the answers `against`, with observations drawn again with replacement.

    A draw loses rare classes, which biases macro F1, so the interval is moved to where the score itself lies.
    """
    columns = [truth, guess] if against is None else [truth, guess, against]
    cases = pd.DataFrame(np.transpose(columns)).value_counts(sort=False).sort_index()
    true, *answers = (cases.index.get_level_values(level).to_numpy() for level in range(len(columns)))
    classes = int(np.max(columns)) + 1

    def measure(times: np.ndarray) -> float:
        first, *other = (score(Tally.of(true, answer, times.astype(float), classes)) for answer in answers)
        return first - sum(other)

    rng, case_of_row = np.random.default_rng(0), np.repeat(np.arange(len(cases)), cases)
    rows = (case_of_row[rng.integers(len(truth), size=len(truth))] for _ in range(RESAMPLES))
    draws = (np.bincount(drawn, minlength=len(cases)) for drawn in rows)
    value, drawn = measure(cases.to_numpy()), np.array([measure(times) for times in draws])
    low, high = (np.quantile(drawn, [0.025, 0.975]) - drawn.mean() + value).tolist()
    return Estimate(value, low, high)
