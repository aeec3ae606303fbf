"""Scores of predicted classes against true ones."""

import warnings

import numpy as np
import pandas as pd


def class_scores(truth: np.ndarray, guess: np.ndarray) -> dict[str, float]:
    """Macro F1 over the union of true and predicted classes, and accuracy. truth, guess: [observations]."""
    from sklearn.metrics import f1_score  # a second that a rerun with nothing to do is spared

    true, guessed = np.split(pd.factorize(np.concatenate([truth, guess]))[0], 2)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that so many classes look like regression
        macro_f1 = f1_score(true, guessed, average="macro")
    return {"macro_f1": float(macro_f1), "accuracy": float(np.mean(true == guessed))}
