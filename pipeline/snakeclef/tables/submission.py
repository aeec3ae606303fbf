"""Submissions, and the answers that they are scored against."""

from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError, RunError
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.kaggle import LABEL_HEADERS, OBSERVATION_HEADERS, PHOTO_HEADERS
from snakeclef.tables.reading import Columns, as_ids, as_paths, find_headers, read_columns, refuse_empty, refuse_rows
from snakeclef.workspace import atomic

COLUMNS: Columns = {"observation_id": (*OBSERVATION_HEADERS, *PHOTO_HEADERS), "class_id": ("class_id", *LABEL_HEADERS)}


def write_submission(path: Path, dataset: Dataset, answers: pd.DataFrame) -> None:
    """`answers`: by observation id, the cells that follow the id. The file appears only if it fits the test table."""
    wanted, form = pd.Index(dataset.test["observation_id"].unique()), dataset.submission
    if answers.index.has_duplicates or len(answers.index.symmetric_difference(wanted)):
        raise RunError("The ensemble's observations are not those of the test table. Run again with --redo ensemble.")
    with atomic(path) as draft:
        table = answers.loc[form.observation_ids, list(form.header[1:])].set_axis(form.ids)
        table.to_csv(draft, index_label=form.header[0], lineterminator="\n")


def read_labels(path: Path, table: pd.DataFrame, id_header: str, label_header: str) -> pd.Series:
    """A class id for each id. A table with a row for each photo of an observation will do."""
    for header in (id_header, label_header):
        refuse_empty(path, table[header])
    pairs = pd.DataFrame({"id": as_paths(as_ids(path, table[id_header])), "label": as_ids(path, table[label_header])})
    pairs = pairs.drop_duplicates()
    refuse_rows(path, pairs["id"], pairs["id"].duplicated(), "stands twice, with different classes. Keep one")
    return pairs.set_index("id")["label"]


def read_pairs(submission: Path, answers: Path) -> tuple[pd.Series, pd.Series]:
    """The true and the submitted class of each answered observation. The answers may cover only some."""
    submitted = read_columns(submission, COLUMNS)
    headers = [find_headers(submitted, names)[0] for names in COLUMNS.values()]
    guess = read_labels(submission, submitted, *headers)
    # Where the answers have several ids or labels, the submission's own headers decide.
    wanted = {name: (header, *COLUMNS[name]) for name, header in zip(COLUMNS, headers, strict=True)}
    answered = read_columns(answers, wanted)
    truth = read_labels(answers, answered, *(find_headers(answered, names)[0] for names in wanted.values()))
    if len(absent := truth.index.difference(guess.index, sort=False)):
        raise InputError(
            f"{submission} has no row for {len(absent):,} observations in {answers}: {some(absent)}. "
            "Check that both files are for the same test set."
        )
    return truth, guess[truth.index]
