"""From each member's logits to one row of probabilities, and one answer, for each observation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from snakeclef.scoring.decisions import Decisions, Rule, effective_photos, spans_the_classes
from snakeclef.scoring.observations import TEST, Observations

# exp(-60) is above zero in float32, so no member can veto a class.
LOGIT_RANGE = 60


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
    # The observations' table, with how many `members` saw a photo of it, the `guess` and its `confidence`.
    table: pd.DataFrame
    probabilities: np.ndarray  # [observations, classes]
    # For held-out observations, the answer from the photos and then after each further step: [observations].
    steps: dict[str, np.ndarray]
    # Each member's own answer for each photo, before any prior: [photos], and -1 where it has none.
    photo_guesses: dict[str, np.ndarray]


def combine(observations: Observations, by_part: Sequence[Decisions], rule: Rule) -> Ensemble:
    """Each observation is answered with the decisions of its part."""
    table = observations.table

    def setting(read: Callable[[Decisions], float]) -> np.ndarray:
        """[observations, 1]."""
        return np.array([read(decisions) for decisions in by_part], np.float32)[table["part"].to_numpy(), None]

    as_probabilities = setting(lambda chosen: chosen.pooling == "probabilities")[:, 0] > 0
    total, photos, photo_guesses = _pool(observations, setting, as_probabilities)
    photos = photos.astype(np.float32)[:, None]
    worth = effective_photos(photos, setting(lambda chosen: chosen.correlation))
    worth *= setting(lambda chosen: chosen.sharpness)
    strengths = {name: setting(lambda chosen: chosen.strengths[name]) for name in observations.fields}  # noqa: B023
    # With no photo to weigh, a class is as likely as it is common.
    power = np.where(photos > 0, setting(lambda chosen: chosen.frequency_power), np.float32(1))

    steps = {name: np.full(len(table), -1) for name in ("photos", *(f"+ {field}" for field in strengths))}
    is_held_out = (table["fold"] != TEST).to_numpy()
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

    bar, balance = setting(lambda chosen: chosen.bar), setting(lambda chosen: chosen.balance)
    guess = np.zeros(len(table), int)
    for together in (is_held_out, ~is_held_out):
        expected = together.astype(np.float32) @ total
        balanced = balance * spans_the_classes(expected, observations.priors[TEST].log_sizes)
        for rows in observations.slices():
            if (theirs := together[rows]).any():
                guess[rows][theirs] = rule.answers(total[rows], expected, bar[rows], balanced[rows])[theirs]
    members = sum(np.bincount(observations.of_photo, count) > 0 for count in observations.models.values())
    table = table.assign(members=members, guess=guess, confidence=total[np.arange(len(table)), guess])
    return Ensemble(table, total, steps | {"+ frequency, objective": guess}, photo_guesses)


def _pool(
    observations: Observations, setting: Callable[[Callable[[Decisions], float]], np.ndarray], softened: np.ndarray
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
