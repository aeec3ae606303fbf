"""Score a submission against the targets."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, f1_score

from snakeclef.scoring.metrics import venom_scores
from snakeclef.tables.species import read_venom
from snakeclef.tables.submission import read_pairs


def score(submission: Path, answers: Path, venom: Path | None = None) -> dict[str, float]:
    labels, classes = pd.factorize(pd.concat(read_pairs(submission, answers)))
    targets, predictions = np.split(labels, 2)
    macro_f1, accuracy = f1_score(targets, predictions, average="macro"), accuracy_score(targets, predictions)
    scores = {"macro_f1": float(macro_f1), "accuracy": float(accuracy), "observations": len(targets)}
    return scores | venom_scores(targets, predictions, read_venom(venom, pd.Index(classes))) if venom else scores
