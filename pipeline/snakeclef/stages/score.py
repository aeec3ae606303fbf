"""Score a submission against answers."""

from pathlib import Path

from snakeclef.scoring.metrics import class_scores
from snakeclef.tables.submission import read_pairs


def score(submission: Path, answers: Path) -> dict[str, float]:
    truth, guess = read_pairs(submission, answers)
    return class_scores(truth.to_numpy(), guess.to_numpy()) | {"observations": len(truth)}
