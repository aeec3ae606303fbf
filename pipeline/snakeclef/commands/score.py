"""Score a submission against answers."""

from pathlib import Path

import pandas as pd

from snakeclef.scoring.metrics import class_scores, venom_scores
from snakeclef.tables.species import read_venom
from snakeclef.tables.submission import read_pairs


def score(submission: Path, answers: Path, venom: Path | None = None) -> dict[str, float]:
    targets, predicted = read_pairs(submission, answers)
    scores = class_scores(targets.to_numpy(), predicted.to_numpy()) | {"observations": len(targets)}
    if venom is None:
        return scores
    labels, classes = pd.factorize(pd.concat([targets, predicted]))
    return scores | venom_scores(labels[: len(targets)], labels[len(targets) :], read_venom(venom, pd.Index(classes)))
