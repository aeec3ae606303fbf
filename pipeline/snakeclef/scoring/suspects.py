"""Suspect labels: the photos that the models which did not train on them take for another class."""

import numpy as np
import pandas as pd

from snakeclef.scoring.decisions import PostProcessing
from snakeclef.scoring.ensemble import Ensemble
from snakeclef.scoring.observations import TEST


def suspects(photos: pd.DataFrame, result: Ensemble, settings: PostProcessing, train: pd.DataFrame) -> pd.DataFrame:
    """For each checked photo: file_path, margin and `suggested`, a place in the class map, or -1 if the label stands.

    photos: the observations'. No prior counts, since it would accuse the rare finds.
    """
    # Each is [members, photos]. A member with nothing to predict is absent from the result.
    members, labels, none = settings.weights, photos["label"].to_numpy(), np.full(len(photos), -1)
    predicted = np.array([result.photo_predictions.get(member, none) for member in members])
    weights = np.array(list(members.values()))[:, None] * (predicted >= 0)
    margins = np.array([result.photo_margins.get(member, none) / settings.temperatures[member] for member in members])
    margins *= settings.inverse_temperature * weights
    # Each class gets the margins of the members that chose it.
    votes = np.array([(margins * (predicted == theirs)).sum(0) for theirs in predicted])
    suggested = np.take_along_axis(predicted, votes.argmax(0)[None], 0)[0]
    is_doubted = (weights * (predicted != labels)).sum(0) >= weights.sum(0) / 2

    # A model cannot confirm a class that it never saw.
    is_learnt = photos["class_id"].map(train.groupby("class_id")["fold"].nunique()) > 1
    is_checked: np.ndarray = ((photos["fold"] != TEST) & is_learnt).to_numpy() & (weights.sum(0) > 0)
    return photos.loc[is_checked, ["file_path"]].assign(
        suggested=np.where(is_doubted & (margins.sum(0) > 0), suggested, -1)[is_checked],
        margin=margins.sum(0)[is_checked] / weights.sum(0)[is_checked],
    )
