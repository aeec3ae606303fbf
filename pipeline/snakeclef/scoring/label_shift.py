"""Label shift: a test's class mix, estimated from its own probabilities.

Each class is some multiple of as common as expected, where 0 is absent. As in the EM of Saerens et al. (2002), the
multiples reweight the probabilities. Three things differ, since most classes have a few rows or none: a multiple has a
posterior and not one value, its prior is fitted over all classes, and no row counts as evidence for itself.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from snakeclef.scoring.observations import in_batches

CANDIDATES = 20
MULTIPLES = np.r_[0, 2.0 ** np.arange(-2, 11)].astype(np.float32)
# The prior starts with these shares of the classes absent and as expected, and that start counts as a few classes.
ABSENT, AS_EXPECTED, START_CLASSES = 0.3, 0.4, 3
NEARNESS = np.minimum(MULTIPLES[1:], 1 / MULTIPLES[1:])  # Multiples far from 1 get the least of the rest.
START_PRIOR = np.r_[ABSENT, (1 - ABSENT - AS_EXPECTED) * NEARNESS / NEARNESS.sum()] + AS_EXPECTED * (MULTIPLES == 1)
ROUNDS, PRIOR_ROUNDS = 5, 20
LEAST_REST = 1e-6
# A model that gives a rare class a little too much in every row looks like a test that is full of it. So a class is
# more common than expected only up to this many rows for each row whose argmax it is, and for one more.
SUPPORT = 4


@dataclass(frozen=True)
class Candidates:
    """Each row's likeliest classes, the likeliest first."""

    classes: np.ndarray  # [rows, candidates]
    probabilities: np.ndarray  # [rows, candidates]
    class_count: int

    @classmethod
    def of(cls, probabilities: np.ndarray, rows: np.ndarray) -> Self:
        """probabilities: [observations, classes], of which only `rows` are read."""
        count = min(CANDIDATES, probabilities.shape[1])
        tops = (np.argpartition(probabilities[batch], -count, axis=1)[:, -count:].copy() for batch in in_batches(rows))
        classes = np.concatenate(list(tops))
        listed = probabilities[rows[:, None], classes].astype(float)
        order = np.lexsort((classes, -listed))
        return cls(np.take_along_axis(classes, order, 1), np.take_along_axis(listed, order, 1), probabilities.shape[1])

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """The sum of values: [rows, candidates] -> [classes]."""
        return np.bincount(self.classes.ravel(), values.ravel(), self.class_count)

    def in_other_rows(self, values: np.ndarray) -> np.ndarray:
        """The sum of values over the candidate's class, without its own row: [rows, candidates]."""
        return np.asarray(self.by_class(values)[self.classes] - values).clip(min=0)


def adapt(candidates: Candidates, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities under the test's own mix, and the chance that no other row has the class: [rows, candidates].

    expected: [classes], how many of the rows each class has under the mix that the probabilities assume.
    """
    classes, given = candidates.classes, candidates.probabilities
    rest = (1 - given.sum(1, keepdims=True)).clip(min=LEAST_REST)
    log_empty = -MULTIPLES[:, None] * expected  # [multiples, classes]: a class's rows are a Poisson process
    supported = np.maximum(expected, SUPPORT * (np.bincount(classes[:, 0], minlength=len(expected)) + 1))
    log_empty[MULTIPLES[:, None] * expected > supported] = -np.inf
    prior, damped = START_PRIOR, np.ones_like(given)
    for _ in range(ROUNDS):
        weighted = given * damped
        odds = (given / (weighted.sum(1, keepdims=True) - weighted + rest)).astype(np.float32)
        factors = 1 + MULTIPLES[:, None, None] * odds  # [multiples, rows, candidates]: each row's likelihood
        log_evidence = np.stack([candidates.by_class(np.log(factor)) for factor in factors])
        prior, posterior = _fit_prior(log_evidence + log_empty, prior)
        without_row = posterior.astype(np.float32).take(classes, axis=1)
        without_row /= factors
        mass = without_row.sum(0)
        multiples = np.tensordot(MULTIPLES, without_row, 1) / mass
        # Classes that look alike would otherwise take turns to claim the same rows.
        damped = (damped + multiples) / 2

    empty = (posterior * np.exp(-log_evidence)).sum(0)
    hurdle = _hurdle(empty, prior @ np.exp(log_empty))
    alone = (empty[classes] / mass).clip(max=1)
    left_empty = hurdle * alone + 1 - alone
    adapted = given * multiples / left_empty
    return adapted / (adapted.sum(1, keepdims=True) + rest), hurdle * alone / left_empty


def _fit_prior(log_likelihood: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Empirical Bayes, by EM: the prior [multiples], and the posterior. log_likelihood: [multiples, classes]."""
    likelihood, start = np.exp(log_likelihood - log_likelihood.max(0)), START_CLASSES * START_PRIOR
    for _ in range(PRIOR_ROUNDS):
        posterior = likelihood * prior[:, None]
        posterior /= posterior.sum(0)
        prior = (posterior.sum(1) + start) / (posterior.shape[1] + START_CLASSES)
    return prior, posterior


def _hurdle(empty: np.ndarray, empty_by_chance: np.ndarray) -> float:
    """The likeliest factor on the odds that a class has no row. It is small where a test was made to hold them all.

    [classes] each: the chance of no row, after and before seeing the probabilities.
    """
    factors = 2.0 ** -np.arange(0, 5, 0.5)
    after, before = (np.log1p((factors[:, None] - 1) * chance).sum(1) for chance in (empty, empty_by_chance))
    # The last term is the log prior, which favours a factor of 1.
    return float(factors[(after - before + np.log(factors)).argmax()])
