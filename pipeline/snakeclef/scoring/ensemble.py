"""From each member's logits to one row of probabilities, and one answer, for each observation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from snakeclef.scoring.class_mix import Candidates
from snakeclef.scoring.decisions import PostProcessing, Rule, effective_photos
from snakeclef.scoring.macro_f1 import best_for_macro_f1
from snakeclef.scoring.observations import ROWS_IN_CACHE, TEST, Observations

# exp(-60) is above zero in float32, so no member can veto a class.
LOGIT_RANGE = 60
# Reads one value of the decisions for each observation: [observations, 1].
Setting = Callable[[Callable[[PostProcessing], float]], np.ndarray]


def below_top(logits: np.ndarray) -> np.ndarray:
    """In place. logits: [photos, classes]."""
    logits -= logits.max(1, keepdims=True)
    return np.asarray(np.maximum(logits, -LOGIT_RANGE, out=logits))


def softmax(logits: np.ndarray) -> np.ndarray:
    probabilities: np.ndarray = np.exp(below_top(logits.copy()))
    probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities


@dataclass(frozen=True)
class Ensemble:
    # The observations' table, with how many `members` saw a photo of it, the `prediction` and its `confidence`.
    table: pd.DataFrame
    probabilities: np.ndarray  # [observations, classes]
    # For held-out observations, the answer from the photos and then after each further step: [observations].
    steps: dict[str, np.ndarray]
    # Each member's own answer for each photo, before any prior: [photos], and -1 where it has none.
    photo_predictions: dict[str, np.ndarray]


def combine(observations: Observations, by_part: Sequence[PostProcessing], rule: Rule) -> Ensemble:
    """Each observation is answered with the decisions of its part."""
    table = observations.table

    def setting(read: Callable[[PostProcessing], float]) -> np.ndarray:
        """[observations, 1]."""
        return np.array([read(decisions) for decisions in by_part], np.float32)[table["part"].to_numpy(), None]

    as_probabilities = setting(lambda chosen: chosen.pooling == "probabilities")[:, 0] > 0
    total, photos, photo_predictions = _pool(observations, setting, as_probabilities)
    photos = photos.astype(np.float32)[:, None]
    worth = effective_photos(photos, setting(lambda chosen: chosen.correlation))
    worth *= setting(lambda chosen: chosen.sharpness)
    strengths = {name: setting(lambda chosen: chosen.strengths[name]) for name in observations.fields}  # noqa: B023
    # With no photo to weigh, a class is as likely as it is common.
    power = np.where(photos > 0, setting(lambda chosen: chosen.frequency_power), np.float32(1))

    steps = {name: np.full(len(table), -1) for name in ("photos", *(f"+ {field}" for field in strengths))}
    is_held_out, guess = (table["fold"] != TEST).to_numpy(), np.zeros(len(table), int)
    for rows in observations.slices():
        scores = total[rows]
        scores /= np.maximum(photos[rows], 1)
        np.log(scores, out=scores, where=(as_probabilities[rows, None] & (photos[rows] > 0)))
        scores *= worth[rows]
        for step, field in zip(steps.values(), (None, *strengths), strict=True):
            if field:
                scores += strengths[field][rows] * observations.log_prior(field, rows)
            if is_held_out[rows].any():
                step[rows] = scores.argmax(1)
        total[rows] = softmax(scores + power[rows] * observations.log_sizes(rows))
        guess[rows] = rule.row_by_row(total[rows])

    if rule.objective == "macro-f1":
        uses_rule = setting(lambda chosen: chosen.balance)[:, 0] > 0
        # Each fold is a test of its own, so the mix that is expected of it has not counted its labels.
        for fold in table["fold"][uses_rule].unique():
            together = np.flatnonzero(uses_rule & (table["fold"] == fold))
            guess[together] = _for_macro_f1(observations, setting, total, together)
    members = sum(np.bincount(observations.of_photo, count) > 0 for count in observations.models.values())
    table = table.assign(members=members, prediction=guess, confidence=total[np.arange(len(table)), guess])
    return Ensemble(table, total, steps | {"+ frequency, objective": guess}, photo_predictions)


def _for_macro_f1(
    observations: Observations, setting: Setting, probabilities: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Where the assumed mix is in doubt, the argmax stands unless both ends of the doubt prefer one other class."""
    candidates = Candidates.of(probabilities, rows)
    power, doubt = setting(lambda chosen: chosen.mix_power), setting(lambda chosen: chosen.mix_doubt)
    ends = [power - doubt, power + doubt] if doubt[rows].any() else [power]
    best = [best_for_macro_f1(candidates, _expected_counts(observations, setting, rows, end)) for end in ends]
    return np.where(best[0] == best[-1], best[0], candidates.classes[:, 0])


def _expected_counts(observations: Observations, setting: Setting, rows: np.ndarray, power: np.ndarray) -> np.ndarray:
    """[classes]: how many of these rows of one fold each class would have, going by their metadata alone.

    Without the metadata, a test from one country would look like a shift, and its prior would count twice.
    """
    alike = observations.table.iloc[rows].groupby(["part", *observations.fields], sort=False).ngroup()
    _, first, counts = np.unique(alike, return_index=True, return_counts=True)
    strengths = {name: setting(lambda chosen: chosen.strengths[name]) for name in observations.fields}  # noqa: B023
    expected = np.zeros(observations.classes)
    for start in range(0, len(first), ROWS_IN_CACHE):
        block = rows[first[start : start + ROWS_IN_CACHE]]
        scores = power[block] * observations.log_sizes(block)
        for field, strength in strengths.items():
            scores += strength[block] * observations.log_prior(field, block)
        expected += counts[start : start + ROWS_IN_CACHE].astype(np.float32) @ softmax(scores)
    return expected


def _pool(
    observations: Observations, setting: Setting, softened: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The sum over each observation's photos of the members' weighted mean, and the count of those photos.

    The sum is linear, so each block of logits is added to its observations as it is read, and none is kept.
    """
    of_photo = observations.of_photo
    total = np.zeros((len(observations.table), observations.classes), np.float32)
    weights = {
        member: setting(lambda chosen: chosen.weights[member])[of_photo, 0] * (models > 0)  # noqa: B023
        for member, models in observations.models.items()
    }
    present = sum(weights.values(), np.zeros(len(of_photo), np.float32))
    guesses = {member: np.full(len(of_photo), -1) for member in weights}
    for member in weights:
        temperature = setting(lambda chosen: chosen.temperatures[member])  # noqa: B023
        for rows, logits in observations.logits(member):
            places = of_photo[rows]
            guesses[member][rows] = logits.argmax(1)
            if (temperature[places] != 1).any():
                logits /= temperature[places]
            shares = weights[member][rows] / present[rows]
            below_top(logits)
            if (soft := softened[places]).any():
                np.exp(logits, out=logits, where=soft.all() or soft[:, None])
                shares = np.where(soft, shares / logits.sum(1), shares)
            _add_rows(total, places, logits, shares)
    return total, np.bincount(of_photo, present > 0), guesses


def _add_rows(total: np.ndarray, places: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
    """total[places] += weights * rows, where places repeat. BLAS adds in place, with no copy of the rows."""
    if len(total) == 1:  # One observation is answered sooner than SciPy is imported.
        total += weights @ rows
        return
    from scipy.linalg.blas import saxpy

    for place, row, weight in zip(places.tolist(), rows, weights.tolist(), strict=True):
        saxpy(row, total[place], len(row), weight)
