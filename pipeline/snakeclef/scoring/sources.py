"""Stored logits and external predictions, in the form that the ensemble reads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.errors import InputError
from snakeclef.scoring.observations import Source
from snakeclef.tables.columns import places
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.external import CSV_ENDINGS, as_logits, read_csv_scores
from snakeclef.tables.scores import check_columns, read_keys, read_scores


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
