"""The validation scores of the ensemble, of each member, and of each step from the photos to a prediction."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.scoring.decisions import Rule
from snakeclef.scoring.ensemble import Ensemble
from snakeclef.scoring.metrics import Costs, bootstrap, class_scores, measure, venom_scores
from snakeclef.scoring.observations import TEST, Observations


def objective_scores(result: Ensemble, rows: pd.Index, targets: np.ndarray, rule: Rule) -> dict[str, float | None]:
    """On these rows of the result. Macro F1 and accuracy are given anyway, and so are left out."""
    metrics = [] if rule.objective in ("macro-f1", "accuracy") else [rule.objective]
    probabilities = result.probabilities[rows] if metrics else None
    predictions = result.table["prediction"].to_numpy()[rows, None]
    return measure(metrics, targets, predictions, probabilities, Costs(rule.costs, rule.venomous)) if len(rows) else {}


def validation_scores(
    observations: Observations, result: Ensemble, names: Collection[str], rule: Rule
) -> dict[str, Any]:
    """The ensemble is scored only where every member has an out-of-fold prediction."""
    labels, is_validation = observations.photos["label"].to_numpy(), observations.photos["fold"].to_numpy() != TEST
    members: dict[str, dict[str, float] | None] = dict.fromkeys(names)
    for member, predicted in result.photo_predictions.items():
        if (rows := (predicted >= 0) & is_validation).any():
            members[member] = {"photos": int(rows.sum()), **class_scores(labels[rows], predicted[rows])}
    common = result.table[(result.table["fold"] != TEST) & (result.table["members"] == len(members))]
    if common.empty:
        return {"ensemble": None, "steps": [], "members_by_photo_without_priors": members}
    targets, predicted = common["label"].to_numpy(), common["prediction"].to_numpy()
    whole: dict[str, Any] = {"observations": len(common), "folds": sorted(common["fold"].unique().tolist())}
    whole |= class_scores(targets, predicted) | {"metrics": objective_scores(result, common.index, targets, rule)}
    whole |= {} if rule.venomous is None else venom_scores(targets, predicted, rule.venomous)
    # Resamples of faultless rows are all faultless, so the lower end is at most the exact binomial one.
    highest = 0.025 ** (1 / len(targets)), 1
    whole["macro_f1_interval"] = np.clip(bootstrap(targets, predicted)[1:], 0, highest).tolist()
    steps, before = list[dict[str, Any]](), None
    for name, predictions in result.steps.items():
        after = predictions[common.index]
        gain = None if before is None else bootstrap(targets, after, before)._asdict()
        steps.append({"step": name, **class_scores(targets, after), "gain": gain})
        before = after
    return {"ensemble": whole, "steps": steps, "members_by_photo_without_priors": members}


def describe_scores(scores: dict[str, Any]) -> str:
    if whole := scores["ensemble"]:
        line = "Validation: macro F1 {macro_f1:.3f} (95% interval {0:.3f} to {1:.3f}), accuracy {accuracy:.3f}"
        lines = [(line + ", on {observations:,} observations").format(*whole["macro_f1_interval"], **whole)]
        lines += describe_metrics(whole["metrics"])
        if "track1" in whole:
            lines.append(describe_tracks(whole))
    else:
        lines = ["Validation: no score for the ensemble, since no photo is in a validation fold of every member"]
    if unscored := scores["unscored_photos"]:
        lines.append(
            f"  {unscored:,} photos are not scored, since a near-duplicate or their burst is in another fold. "
            "A new split keeps them together, and retrains: --redo folds, without folds.file."
        )
    for member, alone in scores["members_by_photo_without_priors"].items():
        if alone:
            lines.append(f"  {member} alone, by photo, without priors: macro F1 {alone['macro_f1']:.3f}")
    return "\n".join(lines)


def describe_metrics(metrics: dict[str, float | None]) -> list[str]:
    lines = []
    for name, value in metrics.items():
        better = "lower" if name.endswith(("loss", "cost")) else "higher"
        lines.append(
            f"  {name} " + ("is undefined for these labels" if value is None else f"{value:.4f} ({better} is better)")
        )
    return lines


def describe_tracks(scores: dict[str, Any]) -> str:
    text = "  Venom metrics: Track 1 is {track1} of 100 (higher is better), and Track 2 {track2:,} (lower is better)"
    return text.format(**scores)
