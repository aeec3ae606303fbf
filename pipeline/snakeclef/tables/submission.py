"""Submissions, and the targets that they are scored against."""

from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError, RunError
from snakeclef.tables.columns import as_ids, as_paths, as_spreadsheet_text, refuse_empty, refuse_rows
from snakeclef.tables.csv_reader import find_headers, read_columns
from snakeclef.tables.dataset import Dataset, Submission, refuse_near_twins
from snakeclef.tables.photo_rows import LABEL_HEADERS, OBSERVATION_HEADERS, PHOTO_HEADERS
from snakeclef.workspace import atomic

IDS = (*OBSERVATION_HEADERS, *PHOTO_HEADERS)
LABELS = ("class_id", *LABEL_HEADERS)


def write_submission(path: Path, dataset: Dataset, predictions: pd.DataFrame) -> None:
    """`predictions`: the cells after the id, by observation id. The file appears only if it fits the test table."""
    wanted = pd.Index(dataset.test["observation_id"].unique())
    if predictions.index.has_duplicates or len(predictions.index.symmetric_difference(wanted)):
        raise RunError("The ensemble's observations are not those of the test table. Run again with --redo ensemble.")
    write_answers(path, dataset.submission, predictions)


def write_answers(path: Path, form: Submission, predictions: pd.DataFrame) -> None:
    with atomic(path) as draft:
        table = predictions.loc[form.observation_ids, list(form.header[1:])].set_axis(form.ids)
        table.to_csv(draft, index_label=form.header[0], lineterminator="\n")


def write_for_people(path: Path, table: pd.DataFrame) -> None:
    """A CSV to open in a spreadsheet, where text must stay text."""
    text = {
        name: as_spreadsheet_text(table[name]) for name in table.columns if pd.api.types.is_string_dtype(table[name])
    }
    with atomic(path) as draft:
        table.assign(**text).to_csv(draft, index=False, float_format="%.4f")


def read_labels(path: Path, table: pd.DataFrame, id_header: str, label_header: str) -> pd.Series:
    """A class id for each id. A table with a row for each photo of an observation will do."""
    for header in (id_header, label_header):
        refuse_empty(path, table[header])
    pairs = pd.DataFrame({"id": as_paths(as_ids(path, table[id_header])), "label": as_ids(path, table[label_header])})
    pairs = pairs.drop_duplicates()
    refuse_rows(path, pairs["id"], pairs["id"].duplicated(), "stands twice, with different classes. Keep one")
    return pairs.set_index("id")["label"]


def read_pairs(submission: Path, solution: Path) -> tuple[pd.Series, pd.Series]:
    """The target and the predicted class of each observation in the solution, which may cover only some."""
    submitted = read_columns(submission, {"observation_id": IDS})
    id_header = find_headers(submitted, IDS)[0]
    others = submitted.drop(columns=id_header)
    if named := find_headers(others, LABELS):
        label_header = named[0]
    elif others.shape[1] == 1:
        label_header = others.columns[0]
    else:
        label_header = "class_id"
        submitted[label_header] = _likeliest(submission, others)
    predictions = read_labels(submission, submitted, id_header, label_header)
    # Where the solution has several ids or labels, the submission's own headers decide.
    wanted = {"observation_id": (id_header, *IDS), "class_id": (label_header, *LABELS)}
    table = read_columns(solution, wanted)
    targets = read_labels(solution, table, *(find_headers(table, names)[0] for names in wanted.values()))
    refuse_near_twins([*targets.unique(), *predictions.unique()], f"{submission} and {solution}")
    if len(absent := targets.index.difference(predictions.index, sort=False)):
        raise InputError(
            f"{submission} has no row for {len(absent):,} observations in {solution}: {some(absent)}. "
            "Check that both files are for the same test set."
        )
    return targets, predictions[targets.index]


def _likeliest(path: Path, columns: pd.DataFrame) -> pd.Series:
    probabilities = columns.apply(pd.to_numeric, errors="coerce")
    if columns.empty or probabilities.isna().any(axis=None):
        raise InputError(f"{path} has no column class_id or label, nor a column of probabilities for each class.")
    return pd.Series(probabilities.idxmax(axis=1), dtype=str)
