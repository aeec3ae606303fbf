"""From each member's logits to one row of probabilities for each observation."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from snakeclef.scoring.priors import Prior

TEST = -1  # in place of a fold, for test photos
# exp(-60) times a prior is still above zero in float32, so a class that the masks allow can always win.
LOGIT_RANGE = 60
ROWS_IN_CACHE = 512


def softmax(logits: np.ndarray) -> np.ndarray:
    """logits: [photos, classes]."""
    shifted = np.subtract(logits, logits.max(1, keepdims=True), order="C")
    probabilities: np.ndarray = np.exp(np.maximum(shifted, -LOGIT_RANGE, out=shifted), out=shifted)
    probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities


@dataclass(frozen=True)
class Source:
    """One model's logits, or one outside file's."""

    member: str
    file_paths: pd.Index
    blocks: Iterable[np.ndarray]  # [photos, classes], in the order of `file_paths`


@dataclass(frozen=True)
class Ensemble:
    observations: pd.DataFrame  # observation_id, fold, label, and how many `members` saw a photo of it
    probabilities: np.ndarray  # [observations, classes]
    # Each member's own answer for each photo, before any prior: [photos], and -1 where it has none.
    photo_guesses: dict[str, np.ndarray]


def combine(
    photos: pd.DataFrame, sources: list[Source], weights: Mapping[str, float], priors: Mapping[int, Prior]
) -> Ensemble:
    """The mean, over an observation's photos, of the members' weighted mean of probabilities times priors.

    photos: file_path, observation_id, label, the prior's fields, and fold (TEST for test photos).
    priors: for each fold, the prior that has not counted it.
    The mean is linear, so each block of logits is added to its observations as it is read, and none is kept.
    """
    photos = photos.reset_index(drop=True)
    observation = photos.groupby(["fold", "observation_id"], sort=False).ngroup().to_numpy()
    first_photo = np.unique(observation, return_index=True)[1]
    total = np.zeros((len(first_photo), len(priors[TEST].class_sizes)), np.float32)
    places = [source.file_paths.get_indexer(pd.Index(photos["file_path"])) for source in sources]
    shares = _shares(sources, places, weights)
    factors = _Factors(photos, priors)
    guesses = {member: np.full(len(photos), -1) for member in weights}

    for source, place in zip(sources, places, strict=True):
        for rows, logits in _joined(source.blocks, place):
            probabilities = softmax(logits)
            guesses[source.member][rows] = probabilities.argmax(1)
            probabilities *= factors.of(rows)
            # The paper adds masked probabilities as they are. A smoothed prior gives a posterior, which sums to 1.
            mass = 1 if priors[TEST].settings.kind == "masks" else probabilities.sum(1)
            _add_rows(total, observation[rows], probabilities, shares[source.member][rows] / mass)

    members = sum(np.bincount(observation, guess >= 0) > 0 for guess in guesses.values())
    for row in np.flatnonzero(members == 0):
        sizes = priors[photos["fold"].iloc[first_photo[row]]].class_sizes
        total[row] = factors.of(first_photo[row : row + 1])[0] * np.maximum(sizes, 1)
    total /= total.sum(1, keepdims=True)
    observations = photos.loc[first_photo, ["observation_id", "fold", "label"]].assign(members=members)
    return Ensemble(observations.reset_index(drop=True), total, guesses)


def _shares(sources: list[Source], places: list[np.ndarray], weights: Mapping[str, float]) -> dict[str, np.ndarray]:
    """What one of a member's models weighs for each photo: the member's share, over its models that saw the photo."""
    models = {member: np.zeros(len(places[0])) for member in weights}
    for source, place in zip(sources, places, strict=True):
        models[source.member] += place >= 0
    present = sum(weights[member] * (count > 0) for member, count in models.items())
    return {member: weights[member] / np.maximum(count * present, 1e-30) for member, count in models.items()}


def _joined(blocks: Iterable[np.ndarray], place: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of the photo table with their logits. place: [photos], each one's row in the blocks, or -1."""
    rows = np.argsort(place, kind="stable")
    ordered, first = place[rows], 0
    for block in blocks:
        begin, end = np.searchsorted(ordered, [first, first + len(block)])
        for start in range(begin, end, ROWS_IN_CACHE):
            part = slice(start, min(start + ROWS_IN_CACHE, end))
            yield rows[part], block[ordered[part] - first]
        first += len(block)


def _add_rows(total: np.ndarray, places: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
    """total[places] += weights * rows, where places repeat. BLAS adds in place, with no copy of the rows."""
    from scipy.linalg.blas import saxpy

    for place, row, weight in zip(places.tolist(), rows.astype(np.float32, copy=False), weights.tolist(), strict=True):
        saxpy(row, total[place], len(row), weight)


class _Factors:
    """The priors' factors, worked out once for each combination of fold and metadata that occurs."""

    def __init__(self, photos: pd.DataFrame, priors: Mapping[int, Prior]) -> None:
        columns = list(dict.fromkeys(["fold", *priors[TEST].matrices]))
        self.case = photos.groupby(columns, sort=False).ngroup().to_numpy()
        cases = photos.iloc[np.unique(self.case, return_index=True)[1]]
        self.table = np.empty((len(cases), len(priors[TEST].class_sizes)), np.float32)
        for fold, prior in priors.items():
            in_fold = (cases["fold"] == fold).to_numpy()
            self.table[in_fold] = prior.factors(cases[in_fold])

    def of(self, rows: np.ndarray) -> np.ndarray:
        factors: np.ndarray = self.table[self.case[rows]]
        return factors
