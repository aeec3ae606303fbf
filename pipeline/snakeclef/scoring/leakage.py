"""Signs that external predictions come from a model that trained on the labelled photos."""

import numpy as np

from snakeclef.scoring.observations import TEST, Observations

LEAST_PHOTOS = 30
SUSPECT_ACCURACY = 0.97
# Out of fold, about LOW_SHARE of the test photos have a smaller lead than that share of the labelled ones.
LOW_SHARE, MOST_LOW_IN_TEST = 0.1, 0.45


def looks_in_sample(observations: Observations, member: str, predicted: np.ndarray) -> bool:
    """Nearly always right on the labelled photos, and far surer of them than of the test's. predicted: [photos]."""
    is_test = (observations.photos["fold"] == TEST).to_numpy()
    labelled, test = (predicted >= 0) & ~is_test, (predicted >= 0) & is_test
    if min(labelled.sum(), test.sum()) < LEAST_PHOTOS:
        return False
    if np.mean(predicted[labelled] == observations.photos["label"].to_numpy()[labelled]) < SUSPECT_ACCURACY:
        return False
    leads = np.zeros(len(predicted))
    for rows, logits in observations.logits(member):
        second, best = np.partition(logits, -2)[:, -2:].T
        leads[rows] = np.minimum(best - second, 1e4)
    return bool(np.mean(leads[test] < np.quantile(leads[labelled], LOW_SHARE)) > MOST_LOW_IN_TEST)
