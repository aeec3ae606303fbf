"""Submissions, and the answers that they are scored against."""

from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError, RunError
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.reading import Columns, as_ids, read_table, refuse_rows
from snakeclef.workspace import atomic

COLUMNS: Columns = {"observation_id": ("ObservationId", "file_path"), "class_id": ("class_id", "label")}


def write_submission(path: Path, dataset: Dataset, answers: pd.Series) -> None:
    """`answers`: a class id for each observation id. The file appears only if it fits the test table."""
    wanted = pd.Index(dataset.test["observation_id"].unique())
    if answers.index.has_duplicates or len(answers.index.symmetric_difference(wanted)):
        raise RunError("The ensemble's observations are not those of the test table. Run again with --redo ensemble.")
    if not answers.isin(dataset.classes).all():
        raise RunError("The ensemble names classes that the training table lacks. Run again with --redo ensemble.")
    id_header, class_header = dataset.submission_header
    with atomic(path) as draft:
        table = pd.DataFrame({id_header: wanted, class_header: answers[wanted].to_numpy()})
        table.to_csv(draft, index=False, lineterminator="\n")


def read_labels(path: Path) -> pd.Series:
    """A class id for each observation id. A table with a row for each photo will do."""
    table = read_table(path, COLUMNS)
    table = pd.DataFrame({name: as_ids(path, table[name]) for name in COLUMNS}).drop_duplicates()
    ids = table["observation_id"]
    refuse_rows(path, ids, ids.duplicated(), "stands twice, with different classes. Keep one")
    return table.set_index("observation_id")["class_id"]


def read_pairs(submission: Path, answers: Path) -> tuple[pd.Series, pd.Series]:
    """The true and the submitted class of each answered observation. The answers may cover only some."""
    truth, guess = read_labels(answers), read_labels(submission)
    if len(absent := truth.index.difference(guess.index, sort=False)):
        raise InputError(
            f"{submission} has no row for {len(absent):,} observations in {answers}: {some(absent)}. "
            "Check that both files are for the same test set."
        )
    return truth, guess[truth.index]
