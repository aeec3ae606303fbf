"""Score a submission against answers."""

from pathlib import Path

import pandas as pd

from snakeclef.scoring.metrics import class_scores, venom_scores
from snakeclef.tables.submission import read_pairs
from snakeclef.tables.venom import read_venom


def score(submission: Path, answers: Path, venom: Path | None = None) -> dict[str, float]:
    truth, guess = read_pairs(submission, answers)
    scores = class_scores(truth.to_numpy(), guess.to_numpy()) | {"observations": len(truth)}
    if venom is None:
        return scores
    labels, classes = pd.factorize(pd.concat([truth, guess]))
    return scores | venom_scores(labels[: len(truth)], labels[len(truth) :], read_venom(venom, pd.Index(classes)))
