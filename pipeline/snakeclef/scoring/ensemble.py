"""From each member's logits to one row of probabilities, and one prediction, for each observation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.formula import LOGIT_RANGE, photo_scores, prior_scores, softmax, temperature_scale
from snakeclef.scoring.macro_f1 import predict_for_macro_f1
from snakeclef.scoring.observations import Observations

LAST_STEP = "+ how common each species is, and the final choice"


@dataclass(frozen=True)
class Ensemble:
    table: pd.DataFrame  # of the observations, with how many `members` saw each, its `prediction` and `confidence`
    probabilities: np.ndarray  # [observations, classes]
    steps: dict[str, np.ndarray]  # [observations]: the predictions after each step, by its name in the report
    photo_predictions: dict[str, np.ndarray]  # by member, [photos]: before any prior, and -1 where it has none
    photo_margins: dict[str, np.ndarray]  # by member, [photos]: the lead of that class's logit over the label's


def combine(observations: Observations, by_part: Sequence[PostProcessing], rule: Rule) -> Ensemble:
    """Each observation is predicted with the settings of its part of the cross-validation."""
    table = observations.table
    pooled, photos, photo_predictions, photo_margins = pool(observations, by_part)
    probabilities = pooled  # They overwrite it batch by batch, to save memory.
    names = ["the photos alone", *(f"+ the prior for {field}" for field in observations.fields)]
    steps, predictions = {name: np.zeros(len(table), int) for name in names}, np.zeros(len(table), int)

    for rows, part, log_priors in observations.batches(table.index):
        scores = photo_scores(pooled[rows], photos[rows], by_part[part])
        for step, term in zip(steps.values(), prior_scores(log_priors, by_part[part]), strict=True):
            step[rows] = scores.argmax(1)
            scores += term
        # With no photo to weigh, a class is as likely as it is common, so the power on its size is 1.
        scores[photos[rows] == 0] += (1 - by_part[part].frequency_power) * log_priors[-1]
        probabilities[rows] = softmax(scores)
        predictions[rows] = rule.predict(probabilities[rows], by_part[part].mix_power * log_priors[-1])

    if rule.objective == "macro-f1" and by_part[-1].macro_f1_rule:
        # Each fold is a test of its own, so the mix that is expected of it has not counted its labels.
        for fold in table.groupby("fold").indices.values():
            predictions[fold] = predict_for_macro_f1(observations, by_part, probabilities, np.asarray(fold))

    members = sum(np.bincount(observations.of_photo, count) > 0 for count in observations.models.values())
    table = table.assign(members=members, prediction=predictions, confidence=probabilities[table.index, predictions])
    return Ensemble(table, probabilities, steps | {LAST_STEP: predictions}, photo_predictions, photo_margins)


def pool(
    observations: Observations, by_part: Sequence[PostProcessing]
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The mean over members and photos [observations, classes], their count, and the last two of `Ensemble`."""
    of_photo = observations.of_photo
    parts = observations.table["part"].to_numpy()[of_photo]
    weights = {
        member: np.array([settings.weights[member] for settings in by_part])[parts] * (models > 0)
        for member, models in observations.models.items()
    }
    total_weight = sum(weights.values(), np.zeros(len(of_photo)))
    photos = np.bincount(of_photo, total_weight > 0)
    pooled = np.zeros((len(photos), observations.classes), np.float32)
    pooled[photos == 0] = 1  # The row counts for nothing, but its log must be finite.
    predictions = {member: np.full(len(of_photo), -1) for member in weights}
    labels, margins = observations.photos["label"].to_numpy(), {member: np.zeros(len(of_photo)) for member in weights}
    # A mean is linear, so each batch of logits is added as it is read, and none is kept.
    for member in weights:
        for rows, logits in observations.logits(member):
            predictions[member][rows] = best = logits.argmax(1)
            leading, labelled = logits[np.arange(len(rows)), [best, labels[rows]]]
            margins[member][rows] = np.minimum(leading - labelled, LOGIT_RANGE)
            shares = weights[member][rows] / total_weight[rows] / photos[of_photo[rows]]
            for part in np.unique(parts[rows]):
                in_part = parts[rows] == part
                scaled = temperature_scale(logits[in_part], member, by_part[part])
                _add_rows(pooled, of_photo[rows[in_part]], scaled, shares[in_part])
    return pooled, photos, predictions, margins


def _add_rows(total: np.ndarray, places: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
    """total[places] += weights * rows, where places repeat. `np.add.at` is many times slower."""
    for place, row in zip(places.tolist(), rows * weights[:, None].astype(np.float32), strict=True):
        np.add(total[place], row, out=total[place])
