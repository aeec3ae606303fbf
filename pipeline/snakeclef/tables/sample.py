"""The sample submission rules: its header, its ids and their order, and its kind of cell."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.console import flag, some
from snakeclef.errors import InputError
from snakeclef.tables.columns import FLAGS, as_ids, as_paths, places, refuse_rows
from snakeclef.tables.csv_reader import find_headers, plain
from snakeclef.tables.data_folder import PHOTO_FILE
from snakeclef.tables.dataset import Cells, Dataset, Submission
from snakeclef.tables.locator import Locator
from snakeclef.tables.table_files import Table

CELLS_TRIED = 1000


def follow_sample(sample: Table, test: pd.DataFrame, tables: Sequence[pd.DataFrame], cells: Cells) -> Submission:
    """test: location and observation_id. tables: the test's, as the user wrote them, indexed by observation id."""
    if re.search(rf"^column [12]$|(?i:{PHOTO_FILE})", sample.cells.columns[0]):
        raise InputError(f"{sample.path} has no header. Add a first line, such as id,label.")
    ids, tried = as_ids(sample.path, sample.cells.iloc[:, 0]), []
    for wanted, theirs, observations in _ways_to_match(sample, ids, test, tables):
        if ((rows := places(wanted, theirs)) >= 0).all():
            form = Submission(tuple(sample.cells.columns), ids.to_numpy(), observations.to_numpy()[rows], cells)
            return form._replace(is_fixed=True, id_is_last=sample.id_is_last)
        tried.append(rows < 0)
    row, value = next(iter(ids[min(tried, key=np.sum)].items()))
    raise InputError(
        f"{sample.path}, row {row}: {value!r} is not among the test photos. Unpack them and their table, "
        "or do without the sample: give identify only the photos or their table, or give a run "
        f"{flag('data.ignore', [sample.name])}"
    )


def _ways_to_match(
    sample: Table, ids: pd.Series, test: pd.DataFrame, tables: Sequence[pd.DataFrame]
) -> Iterator[tuple[pd.Series, pd.Series, pd.Series]]:
    """The sample's ids are a column of the test table, or the observations', or name the photos."""
    table = pd.concat(tables).fillna("") if tables else pd.DataFrame()
    if same := find_headers(table, [sample.cells.columns[0]]):
        yield as_paths(ids), as_paths(as_ids(sample.path, table[same[0]])), table.index.to_series()
        if sample.photos is None:
            return
    yield ids, test["observation_id"], test["observation_id"]
    photos = Locator(test["location"].unique().tolist()).find(ids if sample.photos is None else sample.photos)
    yield photos, test["location"], test["observation_id"]
    others = [name for name in table.columns if plain(name).endswith("id") and (places(ids, table[name]) >= 0).all()]
    if len(others) == 1:
        yield ids, table[others[0]], table.index.to_series()


def kind_of_cells(path: Path, columns: pd.DataFrame, names: pd.Series, positive: str | None) -> Cells:
    """What a submission's columns after the id hold. names: by class id."""
    classes = names.index
    if columns.columns.empty:
        raise InputError(f"{path} has ids, and no column after them. Add one for the label.")
    if columns.shape[1] != 1:
        return Cells(classes=_column_classes(path, columns.columns, names))
    cells = as_ids(path, columns.iloc[:, 0]).drop_duplicates()[:CELLS_TRIED]
    if (strangers := cells[~cells.isin(classes) & (cells != "")]).empty:
        return Cells()
    numbers = pd.to_numeric(cells.str.replace(r"^(\d),", r"\1.", regex=True), errors="coerce")
    if numbers.notna().all() and (numbers % 1 != 0).any():
        refuse_rows(path, cells, ~numbers.between(0, 1), "is neither a label nor a probability, from 0 to 1")
        if len(classes) != 2:
            raise InputError(
                f"{path} holds numbers such as {strangers.iloc[0]}, which are not labels. One probability suits "
                f"two classes, and the data has {len(classes):,}. Correct it, or give a run the label's column with "
                "data.label_column."
            )
        return Cells(classes=(positive_class(classes, str(columns.columns[0]), positive),))
    for separator in (", ", ",", "; ", ";", "|", " "):
        ranked = [list(filter(None, cell.split(separator))) for cell in strangers.tolist()]
        words = pd.Series([word for words in ranked for word in words])
        are_ids = words.str.isdecimal().all() or (
            len(words) > 2 * len(ranked) and words.str.contains(r"\d").mean() > 0.5
        )
        # A solution may lack most of the classes that a submission ranks.
        are_classes = words.isin(classes).mean() >= 0.5 or (words.isin(classes).any() and len(strangers) == len(cells))
        is_usable = not classes.str.contains(separator, regex=False).any()
        if len(words) > len(ranked) and (words.str.fullmatch(r"\d*\.\d+|[\[{].*") & ~words.isin(classes)).any():
            raise InputError(
                f"{path} has cells such as {strangers.iloc[0]!r}. We write a label, ranked labels or probabilities, "
                "but not these. Do without the file (for a run, with data.ignore), and make them from probabilities, "
                "such as a run's test.parquet."
            )
        if is_usable and len(words) > len(ranked) and (are_classes or are_ids):
            return Cells(max(map(len, ranked)), separator)
    return Cells()


def refuse_other_labels(sample: Table, cells: Cells, classes: pd.Index) -> None:
    """One value in every row is a placeholder. Several show the labels that are asked for."""
    if cells.classes:
        return
    values = as_ids(sample.path, sample.cells.iloc[:, 1]).drop_duplicates()[:CELLS_TRIED]
    words = values.str.split(cells.separator, regex=False).explode() if cells.ranks > 1 else values
    # A folder may be called 007 for 7, or bufo_bufo for Bufo bufo.
    is_respelt = words.map(_bare).isin(classes.map(_bare)).any()
    if (words.nunique() > 1 or is_respelt) and not words.isin(classes).any():
        raise InputError(
            f"{sample.path} has labels such as {some(words.unique(), 3)}, but the classes are {some(classes, 3)}. "
            "Spell them alike, name the label's column with data.label_column, "
            f"or do without the sample: {flag('data.ignore', [sample.name])}"
        )


def _bare(label: str) -> str:
    return re.sub(r"^0+(?=\d+$)|(?<=.)[\W_]+", "", label.casefold())


def _column_classes(path: Path, headers: pd.Index, names: pd.Series) -> tuple[str, ...]:
    """The class of each column. A column for a class that has no training photo keeps its header."""
    numbers = headers.str.replace(r"(?i)^(?!top|rank)\D+(?=\d+$)", "", regex=True)  # class_0, or c0
    for theirs, ours in (
        (headers, names.index), (headers.map(plain), names.index.map(plain)), (headers.map(plain), names.map(plain)),
        (numbers, names.index),
    ):  # fmt: skip
        if pd.Index(ours).is_unique and theirs.is_unique and pd.Index(ours).isin(theirs).all():
            by_header = dict(zip(ours, names.index, strict=True))
            return tuple(by_header.get(key, header) for key, header in zip(theirs, headers, strict=True))
    raise InputError(
        f"{path} needs an id and a label column, or an id and a column for each class, and has none for "
        f"{some(names.index.difference(headers), 3)}. Correct it, or do without it. A run can name the label's "
        "column with data.label_column, or leave the file out with data.ignore."
    )


def positive_class(classes: pd.Index, header: str, named: str | None) -> str:
    if named is not None:
        if named not in classes:
            raise InputError(f"data.positive_class is {named!r}, but the classes are {some(classes)}.")
        return named
    true = [name for name in classes if FLAGS.get(name.lower()) == "True"]
    are_flags = len(true) == 1 and any(FLAGS.get(name.lower()) == "False" or name == "-1" for name in classes)
    said = plain(re.sub(r"(?i)^(is|has|p|prob|probability)[\W_]|[\W_]prob\w*$", "", header))
    if found := true if are_flags else [name for name in classes if plain(name) == said]:
        return str(found[0])
    raise InputError(
        f"The column {header} holds one probability, which could be that of {classes[0]} or of {classes[1]}. "
        f"Name the column for its class, or give a run {flag('data.positive_class', classes[1])}, "
        "or score --positive-class."
    )


def form_for(dataset: Dataset, objective: str, positive: str | None) -> Submission:
    """Without a sample, the objective picks the kind of cell. A sample of 0s and 1s may be labels or probabilities."""
    form, classes = dataset.submission, dataset.classes
    ranks = re.search(r"(?<=top-)\d+|(?<=map@)\d+", objective)
    if objective in ("log-loss", "roc-auc") and form.cells == Cells():
        if not form.is_fixed:
            form = form._replace(header=(form.header[0], *classes), cells=Cells(classes=tuple(classes)))
        elif len(classes) == 2:
            form = form._replace(cells=Cells(classes=(positive_class(classes, form.header[1], positive),)))
    elif ranks and not form.is_fixed:
        form = form._replace(cells=Cells(int(ranks[0]), "|" if classes.str.contains(" ").any() else " "))
    if positive is not None and len(form.cells.classes) != 1:
        raise InputError(f"data.positive_class is set, but the submission holds {form.cells}. Unset it.")
    return form
