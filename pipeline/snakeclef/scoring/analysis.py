"""Where the answers go wrong. `answers` has a row for each observation: class_id (true), answer and confidence."""

import numpy as np
import pandas as pd

from snakeclef.scoring.metrics import Tally, share

SIZE_EDGES = [0, *(2**power for power in range(2, 24))]
BINS = 10
LISTED = 10


def by_species(answers: pd.DataFrame, sizes: pd.Series) -> pd.DataFrame:
    """sizes: training photos, by class id. A score that nothing defines is NaN."""
    classes = sizes.index.append(pd.Index(answers["class_id"].unique()).difference(sizes.index))
    truth, guess = (classes.get_indexer(pd.Index(answers[column])) for column in ("class_id", "answer"))
    tally = Tally.of(truth, guess, classes=len(classes))
    columns = {"training_photos": sizes.reindex(classes, fill_value=0), "observations": tally.true.astype(int)}
    scores = {"precision": share(tally.right, tally.guessed), "recall": share(tally.right, tally.true)}
    return pd.DataFrame(columns | scores | {"f1": tally.f1()}, classes.rename("class_id"))


def by_class_size(species: pd.DataFrame) -> pd.DataFrame:
    scored = species[species["f1"].notna()]
    bands = scored.groupby(np.digitize(scored["training_photos"], SIZE_EDGES))
    sizes = "training_photos"
    return bands.agg(least=(sizes, "min"), most=(sizes, "max"), classes=(sizes, "size"), f1=("f1", "mean"))


def calibration(answers: pd.DataFrame) -> pd.DataFrame:
    bins = answers.assign(right=answers["answer"] == answers["class_id"]).groupby(
        (BINS * answers["confidence"]).astype(int).clip(upper=BINS - 1).to_numpy()
    )
    return bins.agg(observations=("right", "size"), confidence=("confidence", "mean"), accuracy=("right", "mean"))


def surest_mistakes(answers: pd.DataFrame) -> pd.DataFrame:
    return _mistakes(answers)[:LISTED]


def confused_pairs(answers: pd.DataFrame) -> pd.DataFrame:
    """Each with its surest example."""
    pairs = _mistakes(answers).groupby(["class_id", "answer"], as_index=False)
    return pairs.agg(times=("answer", "size"), observation_id=("observation_id", "first")).nlargest(LISTED, "times")


def least_sure_confidence(confidence: np.ndarray, right: np.ndarray, precision: float) -> float | None:
    """The lowest confidence from which the answers are right this often, or None if there is none.

    The share is counted with one more right and one more wrong answer, so that a lucky few do not pass.
    """
    order = np.argsort(-confidence, kind="stable")
    shares = (right[order].cumsum() + 1) / (np.arange(len(order)) + 3)
    # Where nearly all are right, the easy ones would otherwise vouch for answers that are more likely wrong than not.
    passing = confidence[order][(shares >= precision) & (confidence[order] >= min(0.5, precision))]
    return float(passing[-1]) if len(passing) else None


def _mistakes(answers: pd.DataFrame) -> pd.DataFrame:
    return answers[answers["answer"] != answers["class_id"]].sort_values("confidence", ascending=False, kind="stable")
