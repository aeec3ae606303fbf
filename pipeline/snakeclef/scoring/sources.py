"""Stored logits and external predictions, in the form that the ensemble reads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.errors import InputError
from snakeclef.scoring.observations import TEST, Observations, Source
from snakeclef.tables.columns import places
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.external import CSV_ENDINGS, as_logits, read_csv_scores
from snakeclef.tables.scores import check_columns, read_keys, read_scores

LEAST_PHOTOS = 30
SUSPECT_ACCURACY = 0.97
# Out of fold, about LOW_SHARE of the test photos have a smaller lead than that share of the labelled ones.
LOW_SHARE, MOST_LOW_IN_TEST = 0.1, 0.45


def open_external(name: str, path: Path, dataset: Dataset, max_absent: float) -> Source:
    """max_absent: the share of the test photos that may have no row."""
    classes = dataset.classes
    if path.suffix.lower() in CSV_ENDINGS:
        file_paths, scores = read_csv_scores(path, classes)
        source = _source(name, path, file_paths, lambda: as_logits(path, [scores]))
    else:
        check_columns(path, classes)
        source = _source(name, path, read_keys(path)["file_path"], lambda: as_logits(path, _blocks(path, classes)))
    if source.file_paths.has_duplicates:
        twice = source.file_paths[source.file_paths.duplicated()][0]
        raise InputError(f"{path} has several rows for {twice}. Keep their mean.")
    test = dataset.test.loc[dataset.test["usable"], "file_path"]
    absent = test[places(test, source.file_paths) < 0]
    if len(absent) > max_absent * len(test):
        raise InputError(
            f"{path} has no row for {len(absent):,} of the {len(test):,} test photos, such as {absent.iloc[0]}. "
            "Write file_path just so."
        )
    return source


def refuse_in_sample(path: Path, observations: Observations, member: str, predicted: np.ndarray) -> None:
    """Predictions by a model that trained on the labelled photos would take all the weight. predicted: [photos]."""
    is_test, is_right = observations.photos["fold"].to_numpy() == TEST, predicted == observations.photos["label"]
    labelled, test = (predicted >= 0) & ~is_test, (predicted >= 0) & is_test
    if min(labelled.sum(), test.sum()) < LEAST_PHOTOS or is_right[labelled].mean() < SUSPECT_ACCURACY:
        return
    leads = np.zeros(len(predicted))
    for rows, logits in observations.logits(member):
        second, best = np.partition(logits, -2)[:, -2:].T
        leads[rows] = np.minimum(best - second, 1e4)
    if np.mean(leads[test] < np.quantile(leads[labelled], LOW_SHARE)) > MOST_LOW_IN_TEST:
        raise InputError(
            f"{path} is nearly always right on the labelled photos, and far less sure of the test photos, "
            "as a model is that trained on them. Give out-of-fold predictions, or only the test photos' rows."
        )


def open_stored(member: str, path: Path, classes: pd.Index) -> Source:
    return _source(member, path, read_keys(path)["file_path"], lambda: _blocks(path, classes))


def _blocks(path: Path, classes: pd.Index) -> Iterator[np.ndarray]:
    return (scores for _, scores in read_scores(path, classes))


def _source(member: str, path: Path, file_paths: pd.Series, open_blocks: Callable[[], Iterator[np.ndarray]]) -> Source:
    def read(blocks: Iterator[np.ndarray], first: int) -> np.ndarray | None:
        logits = next(blocks, None)
        if logits is not None and not (is_finite := np.isfinite(logits.max(1))).all():
            photo = file_paths.iloc[first + int(is_finite.argmin())]
            raise InputError(f"{path}: the scores of {photo} are empty or not finite.")
        return logits

    def prefetched() -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(1) as reader:
            blocks, done = open_blocks(), 0
            coming = reader.submit(read, blocks, done)
            while (logits := coming.result()) is not None:
                done += len(logits)
                coming = reader.submit(read, blocks, done)
                yield logits

    return Source(member, pd.Index(file_paths), prefetched)
